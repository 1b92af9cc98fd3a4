"""Borrow a model for measuring and fitting, and give it back as it was."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn


@contextmanager
def borrowed(model: nn.Module) -> Iterator[None]:
    """In evaluation mode and frozen. On the CPU also in float32, since half precision is very slow on most."""
    modes = [(module, module.training) for module in model.modules()]
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    halves = [
        (tensor, tensor.dtype)
        for tensor in (*model.parameters(), *model.buffers())
        if tensor.is_cpu and tensor.dtype in (torch.float16, torch.bfloat16)
    ]
    try:
        model.eval().requires_grad_(False)
        for tensor, _ in halves:
            tensor.data = tensor.data.float()
        yield
    finally:
        for tensor, dtype in halves:
            tensor.data = tensor.data.to(dtype)
        for parameter in trainable:
            parameter.requires_grad_(True)
        for module, training in modes:
            module.training = training
