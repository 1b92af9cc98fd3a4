"""Fit a structured layer to each target of a plan."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any, NamedTuple

import torch
from torch import nn

from ..cores import CORES
from ..cores.base import Core, Mixing, Problem
from ..errors import UserError
from ..fitting.budget import share
from ..fitting.effort import EFFORTS
from ..fitting.projection import project
from ..fitting.statistics import Moments, Statistics
from ..layer import StructuredLinear
from ..mixers import MIXERS
from ..progress import progress
from ..recipe import Recipe
from ..structure import count_values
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
    if core.shares_budget:
        targets = _with_shared_budget(targets, statistics, core)
    middle = targets[len(targets) // 2].projection.block
    ablated = [t.projection.name for t in targets if mixer and t.projection.block == middle][:_MOST_ABLATED]
    work = sum(_work(target) * (1 + (target.projection.name in ablated)) for target in targets)
    layers, errors, ratios = {}, {}, []
    with progress("Fitting", work) as bar:
        for target in targets:
            name, bias = target.projection.name, target.projection.bias
            moments = statistics.moments(name)
            problem = _problem(target, moments)
            whole = float(problem.energy(problem.weight)) or 1.0
            layer = layers[name] = project(problem, mixer, core, target.budget, effort)
            residual = problem.weight - layer.to_dense()
            errors[name] = float(problem.energy(residual)) / whole
            layer.transposed = target.projection.transposed
            if bias is not None:
                layer.bias = nn.Parameter(bias + (0 if moments.mean is None else residual @ moments.mean.to(residual)))
            bar.update(_work(target))
            if name in ablated:
                bare = problem.error(project(problem, None, core, target.budget, effort).to_dense()) / whole
                ratios.append(errors[name] / bare if bare > 1e-12 else 1.0)
                bar.update(_work(target))
    if not ratios:
        return Fit(layers, errors, None)
    equal_values = core.fixed_keep is None and core.mixing is not Mixing.ALL
    return Fit(layers, errors, {"layers": ablated, "error_ratio": fmean(ratios), "equal_values": equal_values})


def _problem(target: Target, moments: Moments) -> Problem:
    projection = target.projection
    problem = moments.problem(projection.weight.float().contiguous(), has_bias=projection.bias is not None)
    if not all(matrix.isfinite().all() for matrix in problem):
        raise UserError(f"The weights or the activations of {projection.name} are not finite.")
    return problem


def _with_shared_budget(targets: Sequence[Target], statistics: Statistics, core: type[Core]) -> list[Target]:
    """Layers that the data did not reach keep their own budget, since their errors have no common unit."""
    curves, total = {}, 0
    with progress("Sharing", sum(map(_work, targets))) as bar:
        for at, target in enumerate(targets):
            moments = statistics.moments(target.projection.name)
            if moments.gradients is not None:
                values, errors = core.error_curve(_problem(target, moments))
                curves[at] = values + count_values(target.outline) - count_values(target.outline.core), errors
                total += target.budget
            bar.update(_work(target))
    budgets = dict(zip(curves, share(list(curves.values()), total), strict=True))
    return [target._replace(budget=budgets.get(at, target.budget)) for at, target in enumerate(targets)]


def _work(target: Target) -> int:
    rows, columns = target.projection.weight.shape
    return rows * columns * (rows + columns)
