"""The core interface, and the problem that a core is fitted to."""

from abc import abstractmethod
from typing import Any, NamedTuple, Self

from torch import Tensor, nn

from ..structure import Structure


class Problem(NamedTuple):
    """Find the M that minimises `|| G^½ (weight - M) H^½ ||²`. Both metrics are positive definite."""

    weight: Tensor  # (out, in)
    output_metric: Tensor  # G: (out, out)
    input_metric: Tensor  # H: (in, in)

    def energy(self, matrix: Tensor) -> Tensor:
        return ((self.output_metric @ matrix) * (matrix @ self.input_metric)).sum()

    def scales(self) -> tuple[Tensor, Tensor]:
        """The factors on rows and on columns that give both metrics a unit diagonal."""
        return self.output_metric.diagonal().sqrt(), self.input_metric.diagonal().sqrt()


class Core(Structure):
    """The thin matrix between two mixers: (..., in_features) -> (..., out_features)."""

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features

    def settings(self) -> dict[str, Any]:
        return {"in_features": self.in_features, "out_features": self.out_features}

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.linear(x, self.to_dense())

    def packed(self) -> tuple[Tensor, Tensor] | None:
        """This core as the (values, mask) that the kernels fuse with mixers, if it has that form."""
        return None

    @classmethod
    @abstractmethod
    def sized(cls, in_features: int, out_features: int, budget: int) -> Self:
        """An unfitted core of the size that `fit` gives for `budget` values."""

    @classmethod
    @abstractmethod
    def fit(cls, problem: Problem, budget: int, iterations: int) -> Self:
        """The core that best solves `problem` with `budget` values."""
