"""The core interface, and the problem that a core is fitted to."""

from abc import abstractmethod
from enum import Enum
from typing import Any, ClassVar, NamedTuple, Self

from torch import Tensor, nn

from ..structure import Structure


class Problem(NamedTuple):
    """Find the M that minimises `|| G^½ (weight - M) H^½ ||²`. Both metrics are positive definite."""

    weight: Tensor  # (out, in)
    output_metric: Tensor  # G: (out, out)
    input_metric: Tensor  # H: (in, in)

    def energy(self, matrix: Tensor) -> Tensor:
        return ((self.output_metric @ matrix) * (matrix @ self.input_metric)).sum()

    def error(self, matrix: Tensor) -> float:
        return float(self.energy(self.weight - matrix))

    def scales(self) -> tuple[Tensor, Tensor]:
        """The factors on rows and on columns that give both metrics a unit diagonal."""
        return self.output_metric.diagonal().sqrt(), self.input_metric.diagonal().sqrt()


class Solver(NamedTuple):
    """What an iterative fit may spend."""

    iterations: int
    rank: int | None = None  # the eigenvectors of a wide metric that are told apart; None for all


class Mixing(Enum):
    """What mixers do for a core."""

    THIN = "they decorrelate the weight, so that the core loses less by dropping entries"
    NOTHING = "the core's error is the same whatever stands beside it, so they stay the identity"
    ALL = "the core mixes no channels, so the specs' own operators are fitted to the whole weight"


class Sharing(Enum):
    """Which layers trade values with each other, along their cores' `error_curve`."""

    NONE = "each layer keeps its own"
    BLOCK = "those of one block, since estimated errors do not compare between blocks; with measured ones, all"
    MODEL = "all"


class Core(Structure):
    """The thin matrix between two mixers: (..., in_features) -> (..., out_features)."""

    mixing: ClassVar[Mixing] = Mixing.THIN
    fixed_keep: ClassVar[float | None] = None
    """The fraction that the core's format dictates, if any. Its mixers then come on top of that."""
    sharing: ClassVar[Sharing] = Sharing.NONE

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features

    def settings(self) -> dict[str, Any]:
        return {"in_features": self.in_features, "out_features": self.out_features}

    @abstractmethod
    def to_dense(self) -> Tensor:
        """The (out_features, in_features) matrix."""

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.linear(x, self.to_dense())

    def kernel_form(self) -> tuple[Tensor, Tensor] | None:
        """This core as the (values, mask) that the kernels fuse with mixers, if it has that form."""
        return None

    @classmethod
    @abstractmethod
    def sized(cls, in_features: int, out_features: int, budget: int) -> Self:
        """An unfitted core of the size that `fit` gives for `budget` values."""

    @classmethod
    @abstractmethod
    def fit(cls, problem: Problem, budget: int, solver: Solver) -> Self:
        """The core that best solves `problem` with `budget` values."""

    @classmethod
    def error_curve(cls, problem: Problem, budget: int) -> tuple[Tensor, Tensor]:
        """Rising budgets that a layer with this one may trade to, and about the error that `fit` leaves at each."""
        raise NotImplementedError(f"{cls.__name__} does not share its budget.")
