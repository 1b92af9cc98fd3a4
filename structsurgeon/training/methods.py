"""Which parameters each `--method` trains, and how fast."""

from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from ..nn.cores.base import Core
from ..nn.linear import StructuredLinear
from ..recipes.training import LEARNING_RATES, Options
from ..surgery.insertion import Insertion


def make_trainable(model: PreTrainedModel, options: Options) -> Any:
    """The model to train, in float32 and with dropout off: the student should match the teacher, not add noise."""
    model.float().eval().requires_grad_(False)
    trained: nn.Module = model
    if options.method == "lora":
        from .lora import add_adapter  # PEFT takes seconds to import.

        torch.manual_seed(options.seed)
        trained = add_adapter(model, options.lora_rank).eval()
    else:
        for parameter in model.parameters():
            parameter.requires_grad_(parameter.ndim < 2)  # Norms and biases.
        for module in model.modules():  # A layer comes before its core.
            if isinstance(module, StructuredLinear | Insertion):
                module.requires_grad_(True)
            elif isinstance(module, Core):
                module.requires_grad_(options.method == "full")
    return trained


def usual_rate(model: nn.Module, method: str) -> float:
    """The low rate of `full` is for a core's own parameters, and a quantized core has none to train."""
    quantizes = any(hasattr(module, "coded_parameters") for module in model.modules())
    return LEARNING_RATES["mixers" if method == "full" and quantizes else method]


def pace_of(parameter: str) -> float:
    """Times the run's rate. Column scales lie near 1, where biases and weights are many times smaller."""
    return 4.0 if parameter.endswith(".column_scales") else 1.0
