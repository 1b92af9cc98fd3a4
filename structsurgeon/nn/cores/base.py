"""The core interface."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import NamedTuple, Self

from torch import Tensor, nn

from ...kernels.packing import CoreForm
from ...mixers.base import Factors, Mixer
from ...mixers.structure import Structure
from ...recipes.effort import Effort
from ...solvers.allocation import Curve
from ...solvers.budget import Budget
from ...solvers.problem import Problem

WHOLE_MODEL = "*"  # the trading group of layers that trade with any other


class Factorization(NamedTuple):
    """out_mixer @ core @ in_mixer"""

    core: "Core"
    in_mixer: Mixer | None = None
    out_mixer: Mixer | None = None

    @property
    def mixers(self) -> list[Mixer]:
        return [mixer for mixer in (self.in_mixer, self.out_mixer) if mixer is not None]

    def to_dense(self) -> Tensor:
        weight = self.core.to_dense()
        if self.in_mixer is not None:
            weight = self.in_mixer.after(weight)
        return weight if self.out_mixer is None else self.out_mixer(weight.T).T


class Core(Structure):
    """The matrix between two mixers: (..., in_features) -> (..., out_features).

    A new core needs `to_dense`, `sized` and `fit`. It then stands between identity mixers, within a budget of its own.
    """

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features

    @abstractmethod
    def to_dense(self) -> Tensor:
        """The (out_features, in_features) matrix."""

    def rows(self, indices: Tensor) -> Tensor:
        """(len(indices), in_features), for a lookup."""
        return self.to_dense().index_select(0, indices)

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.linear(x, self.to_dense())

    def kernel_form(self) -> CoreForm | None:
        """This core as the kernels fuse it with mixers, if it has such a form."""
        return None

    @classmethod
    def resolve_keep(cls, keep: float | None) -> float | None:
        """The `--keep` that holds when the user gives this one, or none."""
        return keep

    @classmethod
    @abstractmethod
    def sized(cls, in_features: int, out_features: int, budget: Budget) -> Self:
        """An unfitted core of the size that `fit` gives."""

    @classmethod
    def skeleton(
        cls, shape: Sequence[int], mixer: type[Mixer] | None, budget: Budget, effort: Effort
    ) -> Factorization | None:
        """What `factorize` gives for an (out, in) weight at the least depth, unfitted, if the budget allows it."""
        mixers = [] if mixer is None else cls.least_mixers(shape, mixer, budget, effort)
        left = budget.less(*mixers)
        core = cls.sized(shape[1], shape[0], left) if left.amount > 0 else None
        return Factorization(core, *mixers) if core is not None and core.is_within(left) else None

    @classmethod
    def least_mixers(cls, shape: Sequence[int], mixer: type[Mixer], budget: Budget, effort: Effort) -> list[Mixer]:
        return [mixer.factors(shape[1]), mixer.factors(shape[0])]

    def is_within(self, budget: Budget) -> bool:
        return budget.cost(self) <= budget.amount

    @classmethod
    @abstractmethod
    def fit(cls, problem: Problem, budget: Budget, effort: Effort) -> Self:
        """The core that best solves `problem` alone."""

    @classmethod
    def factorize(cls, problem: Problem, mixer: type[Mixer], budget: Budget, effort: Effort) -> Factorization:
        """The core and the mixers that best solve `problem`, with `budget` for all three."""
        out_transpose, in_mixer = (mixer.factors(width).to(problem.weight) for width in problem.weight.shape)
        return cls.fit_between(problem, in_mixer, out_transpose, budget, effort)

    @classmethod
    def fit_between(
        cls, problem: Problem, in_mixer: Factors, out_transpose: Factors, budget: Budget, effort: Effort
    ) -> Factorization:
        """`problem` has the whole layer's G and H, and as its weight what remains once these mixers are taken out."""
        curvature = out_transpose(out_transpose(problem.fisher).T), in_mixer(in_mixer(problem.hessian).T)
        core = cls.fit(Problem(problem.weight, *curvature), budget.less(in_mixer, out_transpose), effort)
        return Factorization(core, in_mixer, out_transpose.transposed())

    @classmethod
    def trading_group(cls, block: str, measured: bool) -> str | None:
        """Layers of one group trade their budgets along their `error_curve`, and with None a layer keeps its own.

        `measured` says that the layer's cost to the whole model is known, so that its error compares with any other's.
        """
        return None

    @classmethod
    def error_curve(cls, problem: Problem, budget: Budget) -> Curve:
        """Rising budgets that a core with this one may trade to, and about the error that `fit` leaves at each."""
        raise NotImplementedError(f"{cls.__name__} does not trade its budget.")
