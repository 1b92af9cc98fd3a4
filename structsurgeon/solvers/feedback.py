"""Round a matrix to the low-bit form, with the least error in a problem's metrics that a number of bytes allows.

For a table, the problem's `fisher` is the (rows,) diagonal alone.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..formats.grouped import BITS, GROUP, Grouped, pack_codes
from ..kernels.cpu.grouped import estimate_group, round_group
from ..nn.cores.base import Problem
from .pivots import Pivots, column_pivots, row_pivots
from .widths import Upgrades

_SIZE_POWER, _PIVOT_POWER = 0.625, -0.125  # of a column's scale
_THRESHOLDS = (math.inf, 12.0, 7.0, 5.0)  # Each row takes its outliers above one of these times its typical entry.
_PANEL_VALUES = 2**22
_CURVE_POINTS = 1024


class Survey(NamedTuple):
    """All that is known of a problem before its budget."""

    rows: Pivots
    columns: Pivots  # of the weight over its column scales
    column_scales: Tensor  # (columns,)
    typical: Tensor  # (rows,): the size of an entry, over its column's scale
    upgrades: Upgrades  # An option is `threshold * len(allowed) + width`, by their places.


def least_bytes(rows: int, columns: int, itemsize: int) -> int:
    """With the narrowest codes and no outliers. `itemsize` is that of the model's floats."""
    return rows * (BITS[0] * math.ceil(columns / 8) + 1 + math.ceil(columns / GROUP)) + itemsize * columns


@torch.no_grad()
def error_curve(problem: Problem, itemsize: int, allowed: Sequence[int] = BITS) -> tuple[Tensor, Tensor]:
    """Rising bytes, from the least to all rows at the widest codes, and about the error that `round_matrix` leaves."""
    (rows, columns), upgrades = problem.weight.shape, _survey(problem, itemsize, allowed).upgrades
    points = torch.linspace(0, len(upgrades.rows), min(_CURVE_POINTS, len(upgrades.sizes)), dtype=torch.float64)
    sizes, errors = (curve[points.round().long()] for curve in (upgrades.sizes, upgrades.errors))
    return sizes - sizes[0] + least_bytes(rows, columns, itemsize), errors


@torch.no_grad()
def round_matrix(problem: Problem, budget_bytes: int, itemsize: int, allowed: Sequence[int] = BITS) -> Grouped:
    """The form's floats are float32, with values that bfloat16 and float16 both hold exactly.

    The `allowed` widths rise, from the narrowest of BITS.
    """
    weight = problem.weight
    height, width = weight.shape
    if (spare := budget_bytes - least_bytes(height, width, itemsize)) < 0:
        raise ValueError(f"A {height} x {width} matrix needs {budget_bytes - spare} bytes, not {budget_bytes}.")
    survey = _survey(problem, itemsize, allowed)
    options = survey.upgrades.within(int(survey.upgrades.sizes[0]) + spare, height).to(weight.device)
    widths = options.new_tensor(allowed)[options % len(allowed)].to(torch.uint8)
    limits = survey.typical * weight.new_tensor(_THRESHOLDS)[options // len(allowed)]
    parts = []
    for panel in _panels(weight) if survey.rows.feedback is None else [slice(0, height)]:
        scaled = weight[panel] / survey.column_scales
        rows, columns = (scaled.abs() > limits[panel, None]).nonzero(as_tuple=True)
        values = in_halves(scaled[rows, columns])
        scaled[rows, columns] -= values
        codes, scales = _round_panel(scaled, widths[panel], survey.rows, survey.columns)
        parts.append((pack_codes(codes, widths[panel]), scales, ((rows + panel.start) * width + columns).int(), values))
    codes, scales, positions, values = (torch.cat(part) for part in zip(*parts, strict=True))
    return Grouped(codes, widths, scales, survey.column_scales, positions, values)


def _round_panel(weight: Tensor, widths: Tensor, rows: Pivots, columns: Pivots) -> tuple[Tensor, Tensor]:
    """The codes and the scales. Given the earlier groups' errors, each group is a problem of the same kind."""
    assert columns.feedback is not None
    order = torch.arange(len(weight), device=weight.device) if rows.feedback is None else rows.order
    errors = weight[order[:, None], columns.order]  # A group holds its weights here until it is rounded.
    codes = torch.empty_like(weight, dtype=torch.uint8)
    scales = codes.new_empty(len(weight), math.ceil(weight.shape[1] / GROUP))
    start = 0
    for group, members in itertools.groupby((columns.order // GROUP).tolist()):
        own = slice(start, start + len(list(members)))
        within = columns.feedback[own, own]
        shares = torch.linalg.solve_triangular(
            within, columns.feedback[:start, own], upper=True, left=False, unitriangular=True
        )
        fed = errors[:, :start] @ shares
        pivots = columns.values[columns.order[own]]
        rounded = round_group(errors[:, own] + fed, widths[order], pivots, within, rows.feedback)
        codes[order[:, None], columns.order[own]], scales[order, group] = rounded.codes, rounded.scales
        errors[:, own] = rounded.errors - fed
        start = own.stop
    return codes, scales


def _survey(problem: Problem, itemsize: int, allowed: Sequence[int] = BITS) -> Survey:
    weight = problem.weight
    sample = weight[:: math.ceil(weight.numel() / _PANEL_VALUES)]
    sizes = typical_sizes((sample / typical_sizes(sample)[:, None]).T).clamp_min(1e-3)
    columns = column_pivots(problem.hessian, sizes)
    logs = _SIZE_POWER * sizes.log() + _PIVOT_POWER * columns.values.log()
    column_scales = in_halves((logs - logs.median()).exp().clamp(2**-8, 2**8))
    assert columns.feedback is not None
    ordered = column_scales[columns.order]
    columns.feedback.mul_(ordered[:, None]).div_(ordered)
    columns = columns._replace(values=columns.values * column_scales.square())

    parts = [_estimate(weight[panel] / column_scales, columns.values) for panel in _panels(weight)]
    typical, outliers, errors = (torch.cat(part) for part in zip(*parts, strict=True))
    rows = row_pivots(problem.fisher, typical)
    errors = errors[:, :, [BITS.index(width) for width in allowed]]
    sizes = outliers.new_tensor(allowed) * math.ceil(weight.shape[1] / 8) + (4 + itemsize) * outliers[:, :, None]
    upgrades = Upgrades.among(sizes.flatten(1).cpu(), errors.flatten(1).cpu().double() * rows.values[:, None].cpu())
    return Survey(rows, columns, column_scales, typical, upgrades)


def _estimate(weight: Tensor, pivots: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For each row its typical entry, (thresholds,) counts of outliers, and (thresholds, widths) errors."""
    typical = typical_sizes(weight)
    limits = typical[:, None] * weight.new_tensor(_THRESHOLDS)
    counts = torch.zeros_like(limits, dtype=torch.int64)
    errors = weight.new_zeros(*limits.shape, len(BITS))
    for group, costs in zip(weight.split(GROUP, 1), pivots.split(GROUP), strict=True):
        group = group.contiguous()
        largest, found = group.abs().amax(1), estimate_group(group, costs)
        errors[:, 0] += found
        for level in range(1, len(_THRESHOLDS)):
            rows = (largest > limits[:, level]).nonzero()[:, 0]
            apart = group[rows].abs() > limits[rows, level, None]
            found[rows] = estimate_group(group[rows] - apart * in_halves(group[rows]), costs)
            counts[rows, level] += apart.sum(1)
            errors[:, level] += found
    return typical, counts, errors


def typical_sizes(matrix: Tensor) -> Tensor:
    """Each row's mean size, with a few huge entries cut down. It is 0.8 of the deviation of a normal row."""
    sizes = matrix.abs()
    for _ in range(2):
        sizes.clamp_max_(5 * sizes.mean(1, keepdim=True))
    return sizes.mean(1).clamp_min(1e-12)


def in_halves(values: Tensor) -> Tensor:
    """Rounded to what both 16-bit formats hold, so that casting a model changes none of them."""
    return values.clamp(-(2**15), 2**15).bfloat16().half().to(values.dtype)


def _panels(weight: Tensor) -> Iterator[slice]:
    step = max(1, _PANEL_VALUES // weight.shape[1])
    return (slice(start, start + step) for start in range(0, len(weight), step))
