"""The 2:4 core: the pattern that sparse tensor cores take (Mishra et al., 2021, arXiv:2104.08378)."""

from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...errors import UserError
from ...kernels import gpu
from ...kernels.packing import unpack_mask
from ...solvers.budget import Budget
from .sparse import Sparse


class TwoFour(Sparse):
    """A sparse core that keeps two of every four neighbouring values in a row. Its mixers come on top of that."""

    kind = "2:4"

    def forward(self, x: Tensor) -> Tensor:
        if gpu.supports(x, self.values) and gpu.fits_tensor_cores(x, self.values, self.out_features):
            ways = (lambda: gpu.two_four_matmul(x, self.values, self.to_dense)), (lambda: Sparse.forward(self, x))
            return gpu.checked("2:4 matmul", x, self.out_features, *ways)
        return super().forward(x)

    @classmethod
    def sized(cls, in_features: int, out_features: int, budget: Budget) -> Self:
        return cls(in_features, out_features, out_features * (in_features // 4 * 2 + min(2, in_features % 4)))

    @classmethod
    def resolve_keep(cls, keep: float | None) -> float:
        if keep not in (None, 0.5):
            raise UserError(f"--core {cls.kind} always keeps 0.5 of a layer. Leave out --keep.")
        return 0.5

    @classmethod
    def trading_group(cls, block: str, measured: bool) -> None:
        return None

    def is_within(self, budget: Budget) -> bool:
        return True

    def select(self, sizes: Tensor) -> Tensor:
        fours = _in_fours(sizes, fill=-1)
        mask = torch.zeros_like(fours, dtype=torch.bool).scatter_(-1, fours.topk(2).indices, True)
        return mask.flatten(1)[:, : self.in_features]

    def check(self) -> None:
        super().check()
        if (_in_fours(unpack_mask(self.mask, self.in_features), fill=0).sum(-1) > 2).any():
            raise UserError("the core's mask keeps more than two values of some four")


def _in_fours(matrix: Tensor, fill: float) -> Tensor:
    return pad(matrix, (0, -matrix.shape[1] % 4), value=fill).unflatten(1, (-1, 4))
