"""One dense weight into a structured layer."""

import torch
from torch import Tensor, nn

from ..mixers.base import Mixer
from ..recipes.effort import Effort
from ..solvers.budget import Budget
from ..solvers.problem import Problem
from .cores.base import Core
from .linear import StructuredLinear


@torch.no_grad()
def fit_matrix(
    problem: Problem, mixer: type[Mixer] | None, core: type[Core], budget: Budget, effort: Effort
) -> StructuredLinear:
    """The layer, with no bias, that best solves `problem` with `budget` for its mixers and core together."""
    if mixer is None:
        return StructuredLinear(core.fit(problem, budget, effort))
    return StructuredLinear(*core.factorize(problem, mixer, budget, effort))


def corrected_bias(bias: Tensor, residual: Tensor, mean_input: Tensor | None) -> nn.Parameter:
    """The bias that takes up the error on the mean input. `residual` is the weight less its fit."""
    return nn.Parameter(bias.to(residual) + (0 if mean_input is None else residual @ mean_input.to(residual)))


def centred(problem: Problem, dtype: torch.dtype, mean: Tensor | None = None) -> tuple[Problem, Tensor]:
    """An embedding's problem less its mean row, which can be huge, and that row as `dtype` holds it."""
    mean = (problem.weight.mean(0) if mean is None else mean).to(dtype).to(problem.weight)
    return problem._replace(weight=problem.weight - mean), mean
