"""c/viterbi.c: the trellis encoder."""

import struct

import torch
from torch import Tensor

from ..trellis_code import RATES, TILE, WINDOWS
from . import library

_SEARCH = struct.Struct("4q10P")  # `Search` in c/viterbi.c


def encode(
    targets: Tensor,
    rates: Tensor,
    levels: Tensor,
    row_costs: Tensor,
    pivots: Tensor,
    feedback: Tensor | None = None,
    gains: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The windows of each tile's stream, and the targets less their levels. Both are on the CPU.

    Args:
        targets: (tiles, columns, TILE).
        rates: (tiles,), in half bits.
        levels: (17, WINDOWS), each window's level at each rate.
        row_costs: (tiles, TILE). A squared error costs its row's entry times its column's pivot. Both are about 1.
        pivots: (columns,).
        feedback: (columns, columns). Row j has what column j takes of the error of each earlier column.
        gains: (tiles,), factors on the targets after feedback.
    """
    tiles, columns, _ = targets.shape
    gains = torch.ones(tiles) if gains is None else gains
    floats = levels, gains, row_costs, pivots, feedback, targets
    shapes = (RATES[-1] + 1, WINDOWS), (tiles,), (tiles, TILE), (columns,), (columns, columns), (tiles, columns, TILE)
    misshapen = any(each is not None and each.shape != shape for each, shape in zip(floats, shapes, strict=True))
    if misshapen or len(rates) != tiles or not {*rates.tolist()} <= {*RATES}:
        raise ValueError(f"The encoder's tensors do not fit {tiles} tiles of {columns} columns.")
    errors = torch.zeros(targets.shape, dtype=torch.float32, device="cpu")
    windows = torch.zeros_like(errors, dtype=torch.int16)
    threads = min(torch.get_num_threads(), tiles)
    scratch = errors.new_empty(threads * library.load().viterbi_scratch(), dtype=torch.uint8)
    inputs = [None if each is None else each.to("cpu", torch.float32).contiguous() for each in floats]
    tensors = rates.to("cpu", torch.uint8).contiguous(), *inputs, errors, windows, scratch
    addresses = (0 if tensor is None else tensor.data_ptr() for tensor in tensors)
    library.load().viterbi(_SEARCH.pack(tiles, columns, library.level(), threads, *addresses))
    return windows, errors
