"""A decoder's attention as ONNX's `Attention` operator.

ONNX Runtime's own `GroupQueryAttention` takes no left padding, and no batch of prompts after a cache.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

OPSET = 23  # the first with Attention, RMSNormalization and RotaryEmbedding


@contextmanager
def fused() -> Iterator[None]:
    """It stands in for the eager function, so that a model builds its masks as it does for that."""
    ALL_ATTENTION_FUNCTIONS["eager"] = _attend
    try:
        yield
    finally:
        del ALL_ATTENTION_FUNCTIONS["eager"]


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor, **options: Any
) -> tuple[Tensor, None]:
    """The mask is additive, and holds the causality, the padding and any window."""
    mask = attention_mask if (bias := options.get("position_bias")) is None else attention_mask + bias
    scale: dict[str, Any] = {"scale": float(options.get("scaling") or query.shape[-1] ** -0.5)}
    shape = [*query.shape[:-1], value.shape[-1]]  # `torch.onnx.ops.attention` gives it the query's head size.
    inputs = [query, key, value, mask]
    attended = torch.onnx.ops.symbolic("Attention", inputs, scale, dtype=query.dtype, shape=shape, version=OPSET)
    return attended.transpose(1, 2).contiguous(), None
