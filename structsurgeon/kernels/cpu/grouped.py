"""Round one group of columns to low-bit codes: c/rounding.c, and the same in plain torch.

A metric is given as `F diag(pivots) F^T`, with a unit upper triangular feedback F. An error E then costs the sum of
`row pivot * column pivot * (F_rows^T E F_columns)²`, in which each entry depends only on those rounded before it.
"""

import struct
from typing import NamedTuple

import torch
from torch import Tensor

from ...formats.grouped import BITS, GROUP, steps
from .. import cpu

_TILE = struct.Struct("4q8Pq")  # `Tile` in c/rounding.c
_TRIALS, _HEADROOM = 16, 1.5  # The steps tried span two octaves, down from this times the least that clips nothing.
_BLOCK = 128  # rows that are rounded between two matrix products


class Rounded(NamedTuple):
    codes: Tensor  # (rows, columns) uint8
    scales: Tensor  # (rows,) uint8
    errors: Tensor  # (rows, columns): the targets less what the codes stand for


def estimate_group(targets: Tensor, pivots: Tensor) -> Tensor:
    """(rows, len(BITS)): the least `sum(pivots * error²)` that a step leaves, when no error is fed on.

    targets: (rows, columns), with at most GROUP columns. pivots: (columns,).
    """
    if not cpu.supports(targets, pivots):
        return estimate_reference(targets, pivots)
    errors = torch.empty(len(targets), len(BITS), dtype=torch.float32)
    widths = torch.tensor(BITS, dtype=torch.uint8)
    _launch("estimate_group", targets, pivots, widths, None, None, None, None, errors)
    return errors


def round_group(
    targets: Tensor, widths: Tensor, pivots: Tensor, column_feedback: Tensor, row_feedback: Tensor | None
) -> Rounded:
    """Nearest-plane rounding, row by row. Each row is rounded with every step on trial, and keeps the cheapest.

    targets: (rows, columns), with at most GROUP columns. widths: (rows,) uint8. pivots: (columns,).
    column_feedback: (columns, columns). row_feedback: (rows, rows), or None where the rows' metric is diagonal.

    One row at a time is too slow for torch. So other devices borrow the CPU's routine, and where nothing was
    compiled errors pass only between blocks of rows, which leaves a somewhat larger error.
    """
    if row_feedback is None:
        if cpu.supports(targets, pivots, column_feedback):
            return _round_compiled(targets, widths, pivots, column_feedback, None)
        return round_reference(targets, widths, pivots, column_feedback)
    parts, errors = [], torch.empty_like(targets)
    for start in range(0, len(targets), _BLOCK):
        rows = slice(start, start + _BLOCK)
        fed = row_feedback[:start, rows].T @ errors[:start]
        # The block's own rows pass on their own errors only, so what was fed to them is taken off in advance.
        within = row_feedback[rows, rows]
        fed = torch.linalg.solve_triangular(within.T, fed, upper=False, unitriangular=True)
        block = targets[rows] + fed, widths[rows], pivots, column_feedback
        parts.append(_round_compiled(*block, within) if cpu.instruction_set() else round_reference(*block))
        torch.sub(parts[-1].errors, fed, out=errors[rows])
    return Rounded(torch.cat([part.codes for part in parts]), torch.cat([part.scales for part in parts]), errors)


def estimate_reference(targets: Tensor, pivots: Tensor) -> Tensor:
    found = []
    for width in BITS:
        half = targets.new_tensor(2 ** (width - 1))
        costs = [
            (targets - step[:, None] * _nearest(targets / step[:, None], half)).square_() @ pivots
            for step in steps(_trial_scales(targets, half)).T
        ]
        found.append(torch.stack(costs).amin(0))
    return torch.stack(found, 1)


def round_reference(targets: Tensor, widths: Tensor, pivots: Tensor, feedback: Tensor) -> Rounded:
    """All rows at once, and so with no feedback between them."""
    halves = 2 ** (widths.to(targets)[:, None] - 1)
    scales = _trial_scales(targets, halves)
    step = steps(scales).to(targets)
    levels, errors = (targets.new_empty(targets.shape[1], *step.shape) for _ in range(2))  # (columns, rows, trials)
    for column, target in enumerate(targets.T[:, :, None]):
        moved = target + torch.tensordot(feedback[:column, column], errors[:column], 1)
        levels[column] = _nearest(moved / step, halves)
        errors[column] = target - step * levels[column]
    best = torch.tensordot(pivots, torch.tensordot(feedback.T, errors, 1).square_(), 1).argmin(1)
    rows = torch.arange(len(targets), device=targets.device)
    codes = levels[:, rows, best].T + halves - 0.5
    return Rounded(codes.to(torch.uint8), scales[rows, best], errors[:, rows, best].T)


def _trial_scales(targets: Tensor, halves: Tensor) -> Tensor:
    """(rows, trials) uint8."""
    every = torch.arange(256, device=targets.device).to(torch.uint8)
    tops = _HEADROOM * targets.abs().amax(1, keepdim=True) / halves
    first = (torch.searchsorted(steps(every).to(tops), tops, right=True) - _TRIALS).clamp_min(0)
    return every[first + torch.arange(_TRIALS, device=targets.device)]


def _nearest(values: Tensor, halves: Tensor) -> Tensor:
    """The nearest half-integers between -halves and halves."""
    return (values.floor() + 0.5).clamp(0.5 - halves, halves - 0.5)


def _round_compiled(
    targets: Tensor, widths: Tensor, pivots: Tensor, column_feedback: Tensor, row_feedback: Tensor | None
) -> Rounded:
    rows, columns = targets.shape
    if widths.shape != (rows,) or column_feedback.shape != (columns, columns):
        raise ValueError(f"The widths or the feedback do not fit {rows} rows of {columns} columns.")
    codes, scales = torch.empty(rows, columns, dtype=torch.uint8), torch.empty(rows, dtype=torch.uint8)
    rounded = Rounded(codes, scales, torch.zeros(rows, columns, dtype=torch.float32))
    _launch("round_group", targets, pivots, widths.byte(), column_feedback, row_feedback, *rounded)
    return Rounded(*(tensor.to(targets.device) for tensor in rounded))


def _launch(routine: str, targets: Tensor, pivots: Tensor, *others: Tensor | None) -> None:
    """The tensors come in the order of `Tile`."""
    if targets.shape[1] > GROUP or pivots.shape != targets.shape[1:]:
        raise ValueError(f"A group has at most {GROUP} columns, and one pivot for each.")
    tensors = [
        None if tensor is None else (tensor.float() if tensor.is_floating_point() else tensor).cpu().contiguous()
        for tensor in (targets, pivots, *others)
    ]
    addresses = (0 if tensor is None else tensor.data_ptr() for tensor in tensors)
    tile = _TILE.pack(*targets.shape, cpu._level(), torch.get_num_threads(), *addresses, len(BITS))
    getattr(cpu._library(), routine)(tile)
