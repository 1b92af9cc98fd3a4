"""Store a graph's constants in the narrowest types that hold them. The runtime widens them when it loads the file.

In a page, transformers.js can cast from float16 and from bytes, but not from bfloat16 or 16-bit integers.
"""

import math

import onnx_ir as ir
import torch
from torch import Tensor

from .nodes import Nodes

_WORTH_NARROWING = 64  # values. Fewer save less than the node that widens them takes.
_TYPES = {ir.DataType.FLOAT: torch.float32, ir.DataType.INT32: torch.int32}


def narrow_constants(op: Nodes) -> None:
    """Loading takes time for each node, so the vectors of one kind are widened together and then split."""
    pools: dict[tuple[torch.dtype, int], list[tuple[ir.Value, Tensor]]] = {}
    for value in [each for each in op.graph.initializers.values() if each.const_value.dtype in _TYPES]:
        tensor = torch.tensor(value.const_value.numpy())
        if tensor.numel() < _WORTH_NARROWING or (kind := _kind(tensor)) is None:
            continue
        if tensor.ndim == 1:
            pools.setdefault((tensor.dtype, kind), []).append((value, tensor))
        else:
            value.replace_all_uses_with(_widened(op, tensor, kind))
    for (_, kind), pool in pools.items():
        values, vectors = zip(*pool, strict=True)
        split = op("Split", _widened(op, torch.cat(vectors), kind), [*map(len, vectors)]).producer()
        split.resize_outputs(len(values))
        for at, (value, part) in enumerate(zip(values, split.outputs, strict=True)):
            part.name = f"{split.name}_{at}"
            value.replace_all_uses_with(part)


def _kind(tensor: Tensor) -> int | None:
    """The bytes that hold an integer, or the power of two by which a float becomes a float16."""
    if not tensor.is_floating_point():
        return next((size for size in (1, 2) if 0 <= tensor.min() <= tensor.max() < 256**size), None)
    if torch.equal(tensor.half().float(), tensor):
        return 0
    if not (torch.equal(tensor.bfloat16().float(), tensor) and 2**-64 < (largest := float(tensor.abs().max())) < 2**64):
        return None
    return 15 - math.frexp(largest)[1]  # Then only what is under 2**-31 of the largest value loses a digit.


def _widened(op: Nodes, tensor: Tensor, kind: int) -> ir.Value:
    if tensor.is_floating_point():
        wide = op("Cast", (tensor * 2.0**kind).half(), to=ir.DataType.FLOAT)
        return op("Mul", wide, 2.0**-kind) if kind else wide
    low, *high = (op("Cast", (tensor >> 8 * at).to(torch.uint8), to=ir.DataType.INT32) for at in range(kind))
    return op("Add", low, op("Mul", *high, torch.tensor(256, dtype=torch.int32))) if high else low
