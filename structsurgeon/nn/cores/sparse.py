"""The sparse core: the kept weights, and one bit per position."""

from typing import Self

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ...errors import UserError
from ...kernels import cpu, gpu, reference
from ...kernels.linalg import kth_largest
from ...kernels.packing import CoreForm, pack_mask, sparse_form, unpack_mask
from ...mixers.base import Mixer
from ...recipes.effort import Effort
from ...solvers.admm import prune
from ...solvers.allocation import Curve
from ...solvers.budget import Budget
from ...solvers.peeling import TRUSTED_SHARE, peel
from ...solvers.problem import Problem
from .base import WHOLE_MODEL, Core, Factorization

_LEAST_SHARE, _MOST_SHARE = 0.5, 1.6  # of a layer's own budget, after trading


class Sparse(Core):
    """`values` holds the kept entries row by row, and `mask` has a bit set at each of their positions."""

    kind = "sparse"
    mask: Tensor

    def __init__(self, in_features: int, out_features: int, kept: int) -> None:
        super().__init__(in_features, out_features)
        self.kept = kept
        self.values = nn.Parameter(torch.zeros(kept))
        self.register_buffer("mask", torch.zeros(out_features, (in_features + 7) // 8, dtype=torch.uint8))

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[-1] == self.in_features and cpu.supports(x, self.values):
            return cpu.structured_linear(x, core=self.kernel_form())
        if x.shape[-1] == self.in_features and gpu.supports(x, self.values):
            ways = (lambda: gpu.matmul(x, self.kernel_form())), (lambda: Core.forward(self, x))
            return gpu.checked("sparse matmul", x, self.out_features, *ways)
        if self.values.requires_grad and cpu.supports(x, self.values, gradients=True):
            # The backward pass unpacks the weight again, so that no dense copy of the model waits for it.
            return checkpoint(_unpacked_matmul, x, self.values, self.mask, self.in_features, use_reentrant=False)
        return super().forward(x)

    def kernel_form(self) -> CoreForm:
        return sparse_form(self.values, self.mask, self.in_features)

    def to_dense(self) -> Tensor:
        kernels = cpu if cpu.supports(self.values, gradients=True) else reference
        return kernels.sparse_to_dense(self.values, self.mask, self.in_features)

    def check(self) -> None:
        bits = unpack_mask(self.mask, 8 * self.mask.shape[1])
        if bits.count_nonzero() != self.kept or bits[:, self.in_features :].any():
            raise UserError(f"the core's mask does not mark a place for each of its {self.kept} values")

    @classmethod
    def sized(cls, in_features: int, out_features: int, budget: Budget) -> Self:
        return cls(in_features, out_features, min(budget.amount, in_features * out_features))

    @classmethod
    def factorize(cls, problem: Problem, mixer: type[Mixer], budget: Budget, effort: Effort) -> Factorization:
        """The mixers decorrelate the weight, so that the core loses less by dropping entries."""

        def at_depth(depth: int) -> Factorization:
            in_mixer, out_transpose, remainder = peel(problem, mixer.factors, budget.amount, depth)
            return cls.fit_between(problem._replace(weight=remainder), in_mixer, out_transpose, budget, effort)

        best = at_depth(effort.depth)
        # On narrow layers the mixers cost so much that the estimate can mislead. Those are cheap to fit again.
        while budget.cost(*best.mixers) > TRUSTED_SHARE * budget.amount:
            depth = max(each.depth for each in best.mixers) // 2
            if not depth or problem.error((shallower := at_depth(depth)).to_dense()) >= problem.error(best.to_dense()):
                break
            best = shallower
        return best

    @classmethod
    def trading_group(cls, block: str, measured: bool) -> str | None:
        return WHOLE_MODEL if measured else block  # Estimated errors do not compare between blocks.

    @classmethod
    def error_curve(cls, problem: Problem, budget: Budget) -> Curve:
        """The energy of the dropped entries, times the share of it that the kept ones cannot make up for.

        That share is close to the product of the geometric mean eigenvalues of G and H at a unit diagonal.
        """
        rows, columns = problem.scales()
        energies = (problem.weight * rows[:, None] * columns).square_().flatten().cpu().numpy()
        energies.sort()
        dropped = nn.functional.pad(torch.from_numpy(energies).cumsum(0, dtype=torch.float64), (1, 0))
        for curvature, scale in zip((problem.fisher, problem.hessian), (rows, columns), strict=True):
            pivots = torch.linalg.cholesky_ex(curvature).L.diagonal() / scale
            dropped *= float(pivots.nan_to_num(1).clamp(1e-3, 1).log().mean().mul(2).exp())
        budgets = torch.linspace(
            _LEAST_SHARE * budget.amount, _MOST_SHARE * budget.amount, 111, dtype=torch.float64
        ).long()
        budgets = budgets.clamp(1, len(energies))
        return Curve(budgets, dropped[len(energies) - budgets])

    def select(self, sizes: Tensor) -> Tensor:
        """The mask of the largest entries of `sizes` that this core can hold."""
        threshold = kth_largest(sizes, self.kept)
        mask = (sizes >= threshold).contiguous()
        if surplus := int(mask.count_nonzero()) - self.kept:
            mask.view(-1)[(sizes == threshold).flatten().nonzero()[:surplus, 0]] = False
        return mask

    @classmethod
    def fit(cls, problem: Problem, budget: Budget, effort: Effort) -> Self:
        core = cls.sized(problem.weight.shape[1], problem.weight.shape[0], budget)
        values, mask = prune(problem, core.select, effort.iterations, effort.rank)
        core.load_state_dict({"values": values, "mask": pack_mask(mask)}, assign=True)
        return core


def _unpacked_matmul(x: Tensor, values: Tensor, mask: Tensor, columns: int) -> Tensor:
    return nn.functional.linear(x, cpu.sparse_to_dense(values, mask, columns))
