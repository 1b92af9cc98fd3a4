"""Pruning by ADMM (Boža, 2024, "Fast and Effective Weight Update for Pruned Large Language Models"), in G ⊗ H."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from .problem import Problem
from .spectrum import Spectrum

# The penalty rises between these multiples of the problem's geometric mean eigenvalue.
_FIRST_PENALTY, _LAST_PENALTY = 0.15, 3.0


def prune(
    problem: Problem, select: Callable[[Tensor], Tensor], iterations: int, rank: int | None
) -> tuple[Tensor, Tensor]:
    """The kept weights and their mask. In the eigenbases one step is a division, and the other is `select`, a top-k."""
    rows, columns = problem.scales()
    scale = rows[:, None] * columns
    weight = problem.weight * scale
    outputs = Spectrum.of(problem.fisher / rows / rows[:, None], rank)
    inputs = Spectrum.of(problem.hessian / columns / columns[:, None], rank)
    curvature = outputs.values[:, None] * inputs.values

    growth = (_LAST_PENALTY / _FIRST_PENALTY) ** (1 / max(iterations - 1, 1))
    mask = select(weight.abs())
    sparse, dual = weight * mask, torch.zeros_like(weight)
    for step in range(iterations):
        penalty = _FIRST_PENALTY * growth**step
        gains = inputs.gains(outputs.gains((curvature / penalty).add_(1).reciprocal_(), 0), 1)
        pull = inputs.analyse(outputs.analyse((sparse - dual).sub_(weight), 0), 1).mul_(gains)
        moved = outputs.synthesise(inputs.synthesise(pull, 1), 0).add_(weight).add_(dual)
        if step < iterations - math.ceil(iterations / 8):  # The last steps settle the weights on a fixed mask.
            mask = select(moved.abs())
        sparse = moved * mask
        dual = moved.sub_(sparse).div_(growth)
    return (sparse / scale)[mask], mask
