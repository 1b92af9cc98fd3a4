"""Fit the specs' own operators to a weight, around a core that mixes no channels."""

import copy
from typing import Any

import torch
from torch import Tensor

from ..cores.base import Core, Problem
from ..layer import StructuredLinear
from ..mixers.base import Mixer
from ..structure import count_values
from .effort import Effort

_PROBES, _LEARNING_RATE = 128, 0.05


def literal_mixers(
    in_features: int, out_features: int, mixer: type[Mixer], core: type[Core], budget: int, effort: Effort
) -> list[Mixer]:
    """The two mixers near the identity, at the effort's depth or the most that the budget allows."""
    room = budget - count_values(core.sized(in_features, out_features, budget))
    for depth in range(effort.depth, 0, -1):
        mixers = [mixer.near_identity(width, depth) for width in (in_features, out_features)]
        if sum(map(count_values, mixers)) <= room:
            break
    return mixers


def project_literally(
    problem: Problem, mixer: type[Mixer], core: type[Core], budget: int, effort: Effort
) -> StructuredLinear:
    """Start from the identity or from a direct factorisation, whichever is better, and refine by gradient."""
    weight = problem.weight
    out_features, in_features = weight.shape

    def complete(in_mixer: Mixer, out_mixer: Mixer) -> tuple[float, StructuredLinear]:
        inner, outer = in_mixer.to(weight).to_dense(), out_mixer.to(weight).to_dense()
        between = torch.linalg.solve_ex(inner, torch.linalg.solve_ex(outer, weight).result, left=False).result
        metrics = out_mixer.after(out_mixer.after(problem.output_metric).T), in_mixer(inner @ problem.input_metric)
        layer = StructuredLinear(core.fit(Problem(between, *metrics), budget, effort.solver), in_mixer, out_mixer)
        error = problem.error(layer.to_dense())
        return (error if error >= 0 else float("inf")), layer  # A wild start can give NaN.

    in_mixer, out_mixer = literal_mixers(in_features, out_features, mixer, core, budget, effort)
    tried = [complete(in_mixer, out_mixer)]
    if in_features <= out_features:
        if direct := mixer.from_matrix(_unit_diagonal(weight[:in_features]), in_mixer.depth):
            tried.append(complete(direct, out_mixer))
    elif direct := mixer.from_matrix(_unit_diagonal(weight[:, :out_features].T).T, out_mixer.depth):
        tried.append(complete(in_mixer, direct))
    refined = _refined(min(tried, key=lambda trial: trial[0])[1], problem, 2 * effort.iterations)
    assert refined.in_mixer is not None and refined.out_mixer is not None
    return min([*tried, complete(refined.in_mixer, refined.out_mixer)], key=lambda trial: trial[0])[1]


def _unit_diagonal(square: Tensor) -> Tensor:
    """Each row over its diagonal entry, whose size and sign the core can hold."""
    diagonal = square.diagonal()
    return square / diagonal.abs().clamp_min(1e-3 * float(square.abs().max()) + 1e-30).copysign(diagonal)[:, None]


def _refined(start: StructuredLinear, problem: Problem, steps: int) -> StructuredLinear:
    """Adam on random inputs whose covariance is the input metric, which makes the mean loss the problem's error."""
    layer, weight = copy.deepcopy(start), problem.weight
    root = torch.linalg.cholesky(problem.input_metric)
    core_rate = _LEARNING_RATE * max(float(values.abs().mean()) for values in layer.core.parameters())
    mixers = [values for name, values in layer.named_parameters() if not name.startswith("core.")]
    groups: list[dict[str, Any]] = [{"params": mixers}, {"params": layer.core.parameters(), "lr": core_rate}]
    optimizer = torch.optim.Adam(groups, lr=_LEARNING_RATE, eps=1e-20)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, steps)
    with torch.enable_grad():
        for _ in range(steps):
            x = torch.randn(_PROBES, len(root)).to(root) @ root.T
            y = layer(x)
            y.backward((y.detach() - x @ weight.T) @ problem.output_metric)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
    return layer
