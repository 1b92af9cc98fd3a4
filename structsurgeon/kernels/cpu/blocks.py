"""c/blocks.c: quantize one group of columns to a block type."""

import struct
from typing import NamedTuple

import torch
from torch import Tensor

from . import library

_TILE = struct.Struct("10q9P")  # `Tile` in c/blocks.c
_WIDEST, _TABLE = 128, 16


class Grid(NamedTuple):
    """A weight is `step * level - offset`, and a group of columns shares those two."""

    levels: range | tuple[int, ...]  # rising
    least_scale: int = -1  # A scale that is a float has only the sign of this.
    most_scale: int = 0  # Above 0, the step and the offset are an integer scale and min, each times a block's unit.
    most_min: int = 0


def quantize_group(
    grid: Grid,
    targets: Tensor,
    pivots: Tensor,
    units: Tensor | None,
    column_feedback: Tensor | None = None,
    row_feedback: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """The codes, each row's scale and min, and the errors. A row is quantized with 64 on trial, and keeps the cheapest.

    pivots: (columns,) or (rows, columns). units: (rows, 2), for a grid with integer scales.
    """
    (rows, columns), is_uniform = targets.shape, isinstance(grid.levels, range)
    given = units, column_feedback, row_feedback
    shapes = (rows, 2), (columns, columns), (rows, rows)
    if (
        columns > _WIDEST
        or not (is_uniform or len(grid.levels) == _TABLE)
        or pivots.shape not in ((columns,), (rows, columns))
        or (units is None) != (grid.most_scale == grid.most_min == 0)
        or any(each is not None and each.shape != shape for each, shape in zip(given, shapes, strict=True))
    ):
        raise ValueError(
            f"The grid, the pivots, the units or the feedback do not fit {rows} rows of {columns} columns."
        )
    errors = torch.zeros(rows, columns, dtype=torch.float32, device="cpu")
    results = errors.new_empty(rows, columns, dtype=torch.uint8), errors.new_empty(rows, 2), errors
    floats = (errors.new_tensor(grid.levels), targets, pivots, *given)
    tensors = [*(None if each is None else each.float().cpu().contiguous() for each in floats), *results]
    numbers = library.level(), torch.get_num_threads(), columns * (pivots.ndim - 1), len(grid.levels), is_uniform
    addresses = (0 if tensor is None else tensor.data_ptr() for tensor in tensors)
    library.load().round_block(_TILE.pack(rows, columns, *numbers, *grid[1:], *addresses))
    return tuple(tensor.to(targets.device) for tensor in results)
