"""Fit a structured layer to each target of a plan."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from ..cores import CORES
from ..cores.base import Problem
from ..errors import UserError
from ..fitting.effort import EFFORTS
from ..fitting.projection import project
from ..fitting.statistics import Statistics
from ..layer import StructuredLinear
from ..mixers import MIXERS
from ..progress import progress
from ..recipe import Recipe
from ..surgery.plan import Target

_MOST_ABLATED = 8


class Fit(NamedTuple):
    layers: dict[str, StructuredLinear]
    errors: dict[str, float]  # The weighted squared error, as a fraction of the weight's own.
    contribution: dict[str, Any] | None


@torch.no_grad()
def fit_layers(targets: Sequence[Target], statistics: Statistics, recipe: Recipe) -> Fit:
    """To show what the mixer is worth, the middle block is fitted a second time without it."""
    mixer, core, effort = MIXERS.get(recipe.mixer), CORES[recipe.core], EFFORTS[recipe.effort]
    middle = targets[len(targets) // 2].projection.block
    ablated = [t.projection.name for t in targets if mixer and t.projection.block == middle][:_MOST_ABLATED]
    work = sum(_work(target) * (1 + (target.projection.name in ablated)) for target in targets)
    layers, errors, ratios = {}, {}, []
    with progress("Fitting", work) as bar:
        for target in targets:
            name, weight, bias = target.projection.name, target.projection.weight, target.projection.bias
            moments = statistics.moments(name)
            problem = moments.problem(weight.float().contiguous(), has_bias=bias is not None)
            if not all(matrix.isfinite().all() for matrix in problem):
                raise UserError(f"The weights or the activations of {name} are not finite.")
            whole = float(problem.energy(problem.weight)) or 1.0
            layer = layers[name] = project(problem, mixer, core, target.budget, effort)
            residual = problem.weight - layer.to_dense()
            errors[name] = float(problem.energy(residual)) / whole
            layer.transposed = target.projection.transposed
            if bias is not None:
                layer.bias = nn.Parameter(bias + (0 if moments.mean is None else residual @ moments.mean.to(residual)))
            bar.update(_work(target))
            if name in ablated:
                bare = _error(problem, project(problem, None, core, target.budget, effort)) / whole
                ratios.append(errors[name] / bare if bare > 1e-12 else 1.0)
                bar.update(_work(target))
    return Fit(layers, errors, {"layers": ablated, "error_ratio": sum(ratios) / len(ratios)} if ratios else None)


def _error(problem: Problem, layer: StructuredLinear) -> float:
    return float(problem.energy(problem.weight - layer.to_dense()))


def _work(target: Target) -> int:
    rows, columns = target.projection.weight.shape
    return rows * columns * (rows + columns)
