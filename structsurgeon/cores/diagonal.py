"""The diagonal core, which leaves all mixing to the mixers."""

from typing import Self

import torch
from torch import Tensor, nn

from .base import Core, Mixing, Problem, Solver


class Diagonal(Core):
    """`scales[k]` takes input `k % in_features` to output `k % out_features`: inputs repeat, or outputs sum."""

    kind = "diagonal"
    mixing = Mixing.ALL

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
    def sized(cls, in_features: int, out_features: int, budget: int) -> Self:
        return cls(in_features, out_features)

    @classmethod
    def fit(cls, problem: Problem, budget: int, solver: Solver) -> Self:
        """The error is quadratic in the scales, so one linear solve gives the optimum."""
        weight, output_metric, input_metric = problem
        core = cls(weight.shape[1], weight.shape[0]).to(weight)
        rows, columns = core._positions()
        curvature = output_metric[rows][:, rows].double() * input_metric[columns][:, columns]
        slope = (output_metric @ weight @ input_metric)[rows, columns].double()
        core.load_state_dict({"scales": torch.linalg.solve_ex(curvature, slope).result})
        return core
