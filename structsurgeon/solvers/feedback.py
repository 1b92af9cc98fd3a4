"""Error feedback in G ⊗ H, for any format: each tile's targets make up for the errors of the tiles before it.

This is LDLQ (Chee et al., 2023, "QuIP"), on both sides as in YAQA (Tseng et al., 2025, "Model-Preserving Adaptive
Rounding"). With both factored as `F diag(pivots) F^T`, an error E costs the sum of `row pivot * column pivot *
(F_G^T E F_H)²`, in which each entry depends only on those that were quantized before it.
"""

import itertools

import torch
from torch import Tensor

from ..formats import base
from ..formats.base import Format, Quantizer, Tile
from ..kernels.linalg import matmul
from .allocation import Curve, Frontier
from .budget import Budget
from .problem import Problem

_CURVE_POINTS = 1024


@torch.no_grad()
def error_curve(problem: Problem, format: type[Format], budget: Budget) -> Curve:
    """Bytes from the format's least to its most, and about the error that `quantize` leaves at each.

    A matrix that takes one rate as a whole has only these sizes to choose from.
    """
    quantizer = format.quantizer(*problem, budget.dtype.itemsize, budget.rates)
    _, _, sizes, errors, _ = Frontier.of(quantizer.sizes, quantizer.errors)
    points = torch.linspace(0, len(sizes) - 1, min(_CURVE_POINTS, len(sizes)), dtype=torch.float64).round().long()
    return Curve(sizes[points] + quantizer.fixed_bytes, errors[points], len(quantizer.sizes) > 1)


@torch.no_grad()
def quantize(problem: Problem, format: type[Format], budget: Budget) -> Format:
    quantizer, shape = format.quantizer(*problem, budget.dtype.itemsize, budget.rates), problem.weight.shape
    frontier = Frontier.of(quantizer.sizes, quantizer.errors)
    if budget.amount < (least := int(frontier.sizes[0]) + quantizer.fixed_bytes):
        raise ValueError(f"A {shape[0]} x {shape[1]} matrix needs {least} bytes, not {budget.amount}.")
    quantizer.choose(frontier.within(budget.amount - quantizer.fixed_bytes).to(problem.weight.device))
    order, _, feedback = quantizer.rows
    # Where G is diagonal no row depends on another, and the memory is that of a panel. A GPU needs a large one.
    size = base.PANEL * (1 if problem.weight.is_cpu else 16)
    for panel in base.panels(shape, size, quantizer.unit_height) if feedback is None else [slice(None)]:
        _feed_along_columns(quantizer, order[panel])
    return format.pack(**quantizer.result())


def _feed_along_columns(quantizer: Quantizer, rows: Tensor) -> None:
    """Given the errors of the earlier columns, those of a tile are a problem of the same kind."""
    order, pivots, feedback = quantizer.columns
    assert feedback is not None
    errors = quantizer.targets(rows)[:, order]  # A column holds its targets here until it is quantized.
    for start, stop in itertools.pairwise(itertools.accumulate(quantizer.tile_widths, initial=0)):
        own, earlier = slice(start, stop), slice(start)
        within = feedback[own, own]
        fed = errors[:, earlier] @ _solve(within, feedback[earlier, own], upper=True, left=False)
        tile = Tile(rows, order[own], errors[:, own] + fed, pivots[order[own]], within, None)
        errors[:, own] = _feed_along_rows(quantizer, tile) - fed


def _feed_along_rows(quantizer: Quantizer, whole: Tile) -> Tensor:
    if (feedback := quantizer.rows.feedback) is None:
        return quantizer.quantize_tile(whole)
    errors = torch.empty_like(whole.targets)
    for start in range(0, len(errors), quantizer.tile_height):
        own = slice(start, start + quantizer.tile_height)
        fed = _solve(feedback[own, own].T, matmul(feedback[:start, own].T, errors[:start]), upper=False)
        tile = whole._replace(rows=whole.rows[own], targets=whole.targets[own] + fed, row_feedback=feedback[own, own])
        torch.sub(quantizer.quantize_tile(tile), fed, out=errors[own])
    return errors


def _solve(within: Tensor, fed: Tensor, **side: bool) -> Tensor:
    """A tile's channels pass on only their own errors, so what they would pass on of `fed` is taken off in advance."""
    return torch.linalg.solve_triangular(within, fed, unitriangular=True, **side)
