"""c/rounding.c: quantize one group of columns. It goes row by row, which is too slow for torch on any device."""

import struct

import torch
from torch import Tensor

from ..packing import BITS, GROUP
from . import library

_TILE = struct.Struct("4q8Pq")  # `Tile` in c/rounding.c


def estimate_group(targets: Tensor, pivots: Tensor) -> Tensor:
    """(rows, len(BITS)): the least `sum(pivots * error²)` that a scale leaves, when no error is fed on."""
    errors = torch.empty(len(targets), len(BITS), dtype=torch.float32, device="cpu")
    _launch("estimate_group", targets, pivots, torch.tensor(BITS, dtype=torch.uint8), None, None, None, None, errors)
    return errors.to(targets.device)


def quantize_group(
    targets: Tensor, bits: Tensor, pivots: Tensor, column_feedback: Tensor, row_feedback: Tensor | None
) -> tuple[Tensor, ...]:
    """The codes, the scales and the errors. Each row is quantized with 16 scales on trial, and keeps the cheapest."""
    rows, columns = targets.shape
    if bits.shape != (rows,) or column_feedback.shape != (columns, columns):
        raise ValueError(f"The bits or the feedback do not fit {rows} rows of {columns} columns.")
    errors = torch.zeros(rows, columns, dtype=torch.float32, device="cpu")  # `_launch` must not copy these three.
    results = errors.new_empty(rows, columns, dtype=torch.uint8), errors.new_empty(rows, dtype=torch.uint8), errors
    _launch("round_group", targets, pivots, bits.byte(), column_feedback, row_feedback, *results)
    return tuple(tensor.to(targets.device) for tensor in results)


def _launch(routine: str, targets: Tensor, pivots: Tensor, *others: Tensor | None) -> None:
    """The tensors come in the order of `Tile`."""
    if targets.shape[1] > GROUP or pivots.shape != targets.shape[1:]:
        raise ValueError(f"A group has at most {GROUP} columns, and one pivot for each.")
    tensors = [
        None if tensor is None else (tensor.float() if tensor.is_floating_point() else tensor).cpu().contiguous()
        for tensor in (targets, pivots, *others)
    ]
    addresses = (0 if tensor is None else tensor.data_ptr() for tensor in tensors)
    tile = _TILE.pack(*targets.shape, library.level(), torch.get_num_threads(), *addresses, len(BITS))
    getattr(library.load(), routine)(tile)
