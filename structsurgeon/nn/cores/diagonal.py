"""The diagonal core, which leaves all mixing to the mixers: their literal operators are fitted to the whole weight."""

import copy
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from ...mixers.base import Mixer
from ...recipes.effort import Effort
from ...solvers.budget import Budget
from ...solvers.problem import Problem
from .base import Core, Factorization

_PROBES, _LEARNING_RATE = 128, 0.05


class Diagonal(Core):
    """`scales[k]` takes input `k % in_features` to output `k % out_features`: inputs repeat, or outputs sum."""

    kind = "diagonal"

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__(in_features, out_features)
        self.scales = nn.Parameter(torch.ones(max(in_features, out_features)))

    def forward(self, x: Tensor) -> Tensor:
        if self.in_features <= self.out_features:
            return x.tile(-(-self.out_features // self.in_features))[..., : self.out_features] * self.scales
        padded = nn.functional.pad(x * self.scales, (0, -self.in_features % self.out_features))
        return padded.unflatten(-1, (-1, self.out_features)).sum(-2)

    def to_dense(self) -> Tensor:
        return self.scales.new_zeros(self.out_features, self.in_features).index_put(self._positions(), self.scales)

    def _positions(self) -> tuple[Tensor, Tensor]:
        k = torch.arange(len(self.scales), device=self.scales.device)
        return k % self.out_features, k % self.in_features

    @classmethod
    def sized(cls, in_features: int, out_features: int, budget: Budget) -> Self:
        return cls(in_features, out_features)

    @classmethod
    def fit(cls, problem: Problem, budget: Budget, effort: Effort) -> Self:
        """The error is quadratic in the scales, so one linear solve gives the optimum."""
        weight, fisher, hessian, _ = problem
        core = cls(weight.shape[1], weight.shape[0]).to(weight)
        rows, columns = core._positions()
        curvature = fisher[rows][:, rows].double() * hessian[columns][:, columns]
        slope = (fisher @ weight @ hessian)[rows, columns].double()
        core.load_state_dict({"scales": torch.linalg.solve_ex(curvature, slope).result})
        return core

    @classmethod
    def least_mixers(cls, shape: Sequence[int], mixer: type[Mixer], budget: Budget, effort: Effort) -> list[Mixer]:
        """Near the identity, at the effort's depth or the most that the budget allows."""
        for depth in range(effort.depth, 0, -1):
            mixers = [mixer.near_identity(width, depth) for width in shape[::-1]]
            if budget.less(cls(*shape[::-1]), *mixers).amount >= 0:
                break
        return mixers

    @classmethod
    def factorize(cls, problem: Problem, mixer: type[Mixer], budget: Budget, effort: Effort) -> Factorization:
        """Start from the identity or from a direct factorisation, whichever is better, and refine by gradient."""
        weight = problem.weight
        out_features, in_features = weight.shape

        def complete(in_mixer: Mixer, out_mixer: Mixer) -> tuple[float, Factorization]:
            inner, outer = in_mixer.to(weight).to_dense(), out_mixer.to(weight).to_dense()
            between = torch.linalg.solve_ex(inner, torch.linalg.solve_ex(outer, weight).result, left=False).result
            curvature = out_mixer.after(out_mixer.after(problem.fisher).T), in_mixer(inner @ problem.hessian)
            whole = Factorization(cls.fit(Problem(between, *curvature), budget, effort), in_mixer, out_mixer)
            error = problem.error(whole.to_dense())
            return (error if error >= 0 else float("inf")), whole  # A wild start can give NaN.

        in_mixer, out_mixer = cls.least_mixers(weight.shape, mixer, budget, effort)
        tried = [complete(in_mixer, out_mixer)]
        if in_features <= out_features:
            if direct := mixer.from_matrix(_unit_diagonal(weight[:in_features]), in_mixer.depth):
                tried.append(complete(direct, out_mixer))
        elif direct := mixer.from_matrix(_unit_diagonal(weight[:, :out_features].T).T, out_mixer.depth):
            tried.append(complete(in_mixer, direct))
        refined = _refined_mixers(min(tried, key=lambda trial: trial[0])[1], problem, 2 * effort.iterations)
        return min([*tried, complete(*refined)], key=lambda trial: trial[0])[1]


def _unit_diagonal(square: Tensor) -> Tensor:
    """Each row over its diagonal entry, whose size and sign the core can hold."""
    diagonal = square.diagonal()
    return square / diagonal.abs().clamp_min(1e-3 * float(square.abs().max()) + 1e-30).copysign(diagonal)[:, None]


def _refined_mixers(start: Factorization, problem: Problem, steps: int) -> list[Mixer]:
    """Adam on random inputs whose covariance is the Hessian, which makes the mean loss the problem's error."""
    core, (in_mixer, out_mixer) = copy.deepcopy((start.core, start.mixers))
    root = torch.linalg.cholesky(problem.hessian)
    core_rate = _LEARNING_RATE * max(float(values.abs().mean()) for values in core.parameters())
    mixers = [*in_mixer.parameters(), *out_mixer.parameters()]
    groups: list[dict[str, Any]] = [{"params": mixers}, {"params": core.parameters(), "lr": core_rate}]
    optimizer = torch.optim.Adam(groups, lr=_LEARNING_RATE, eps=1e-20)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, steps)
    with torch.enable_grad():
        for _ in range(steps):
            x = torch.randn(_PROBES, len(root)).to(root) @ root.T
            y = out_mixer(core(in_mixer(x)))
            y.backward((y.detach() - x @ problem.weight.T) @ problem.fisher)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
    return [in_mixer, out_mixer]
