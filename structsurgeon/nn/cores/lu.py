"""The LU core: a matrix of low rank, in the fewest parameters that can hold one.

The fit is a whitened SVD, as in SVD-LLM (Wang et al., 2024, arXiv:2403.07378), here on both sides.
"""

from typing import Self

import torch
from torch import Tensor, nn

from ...kernels.packing import pack_order, require_permutation, unpack_order
from ...recipes.effort import Effort
from ...solvers.allocation import Curve
from ...solvers.budget import Budget
from ...solvers.problem import Problem
from .base import WHOLE_MODEL, Core


class LU(Core):
    """P [I; lower] upper: a pivoted LU in block form, truncated at `rank`, in r(m + n - r) parameters.

    `upper` (rank, in) gives the pivot rows' outputs, and `lower` (out - rank, rank) gives the other outputs from
    those. Output i is entry `places[i]` of the two together. An invertible mixer leaves the rank as it is,
    so the mixers stay the identity.
    """

    kind = "lu"
    places: Tensor

    def __init__(self, in_features: int, out_features: int, rank: int) -> None:
        super().__init__(in_features, out_features)
        self.rank = rank
        self.upper = nn.Parameter(torch.zeros(rank, in_features))
        self.lower = nn.Parameter(torch.zeros(out_features - rank, rank))
        self.register_buffer("places", pack_order(torch.arange(out_features)))

    def forward(self, x: Tensor) -> Tensor:
        return self._spread(nn.functional.linear(x, self.upper))

    def to_dense(self) -> Tensor:
        return self._spread(self.upper.T).T

    def _spread(self, pivots: Tensor) -> Tensor:
        both = torch.cat([pivots, nn.functional.linear(pivots, self.lower)], -1)
        return both.gather(-1, unpack_order(self.places).expand(both.shape))

    def check(self) -> None:
        require_permutation(self.places)

    @classmethod
    def sized(cls, in_features: int, out_features: int, budget: Budget) -> Self:
        affordable = int((_parameters_by_rank(in_features, out_features) <= budget.amount).sum())
        return cls(in_features, out_features, max(1, affordable))

    @classmethod
    def trading_group(cls, block: str, measured: bool) -> str | None:
        return WHOLE_MODEL

    @classmethod
    def error_curve(cls, problem: Problem, budget: Budget) -> Curve:
        energies = torch.linalg.svdvals(_whitened(problem)[1]).double().square()
        return Curve(_parameters_by_rank(*problem.weight.shape), energies.flip(0).cumsum(0).flip(0) - energies)

    @classmethod
    def fit(cls, problem: Problem, budget: Budget, effort: Effort) -> Self:
        """The truncated SVD of the whitened weight is the exact optimum. LU then drops its r^2 spare parameters."""
        core = cls.sized(problem.weight.shape[1], problem.weight.shape[0], budget)
        rank = core.rank
        root, whitened = _whitened(problem)
        basis = torch.linalg.svd(whitened, full_matrices=False).U[:, :rank]
        left = torch.linalg.solve_triangular(root.T, basis, upper=True).double()
        right = ((root @ basis).T @ problem.weight).double()
        # Pivots are chosen among rows scaled by their importance, so that rounding hurts least.
        _, swaps = torch.linalg.lu_factor(left * problem.scales()[0][:, None])
        order = list(range(len(left)))
        for row, other in enumerate((swaps - 1).tolist()):
            order[row], order[other] = order[other], order[row]
        left = left[order]
        tensors = {"upper": left[:rank] @ right, "lower": torch.linalg.solve(left[:rank], left[rank:], left=False)}
        state = {name: tensor.to(problem.weight).contiguous() for name, tensor in tensors.items()}
        core.load_state_dict({**state, "places": pack_order(swaps.new_tensor(order).argsort())}, assign=True)
        return core


def _parameters_by_rank(rows: int, columns: int) -> Tensor:
    ranks = torch.arange(1, min(rows, columns) + 1, device="cpu")
    return ranks * (rows + columns - ranks)


def _whitened(problem: Problem) -> tuple[Tensor, Tensor]:
    """The Cholesky factor of G, and the weight in coordinates where G and H are the identity."""
    root = torch.linalg.cholesky(problem.fisher)
    return root, root.T @ problem.weight @ torch.linalg.cholesky(problem.hessian)
