"""The LDL factorization of H or G, which says how a channel's error is fed to the later ones and what it then costs."""

from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from ..kernels.linalg import cholesky_


class LDL(NamedTuple):
    """`matrix[order][:, order] == feedback @ diag(pivots[order]) @ feedback.T`.

    A channel's pivot is what its squared error costs once the later channels have made up for it.
    """

    order: Tensor  # (channels,), from the first that is quantized to the last
    pivots: Tensor  # (channels,), by channel
    feedback: Tensor | None  # (channels, channels), unit upper triangular, in `order`. None for a diagonal matrix.

    @classmethod
    def of(cls, matrix: Tensor, order: Tensor) -> Self:
        """Cholesky from the last channel back, at a unit diagonal. A vector stands for a diagonal matrix."""
        if matrix.ndim == 1:
            return cls(order, matrix, None)
        backwards = order.flip(0)
        roots = matrix.diagonal()[backwards].clamp_min(1e-30).sqrt()
        least = 1e-13 if matrix.dtype == torch.float64 else 1e-6
        for damping in (least, 1e2 * least, 1e-2, 1.0):  # Rounding may have left the matrix short of definite.
            lower = (
                matrix.index_select(0, backwards)
                .gather(1, backwards.expand_as(matrix))
                .div_(roots)
                .div_(roots[:, None])
            )
            lower.diagonal().fill_(1 + damping)
            if cholesky_(lower):
                break
        else:
            raise ValueError("The Hessian or the Fisher factor is not positive definite.")
        diagonal = lower.mul_(roots[:, None]).diagonal().clone()
        return cls(order, diagonal.square()[backwards.argsort()], lower.div_(diagonal).flip(0, 1))

    @classmethod
    def dearest_first(cls, matrix: Tensor, sizes: Tensor) -> Self:
        """GPTQ's act-order: the most channels are left to make up for the dearest. sizes: each one's typical weight."""
        if matrix.ndim == 1:
            return cls.of(matrix, torch.arange(len(matrix), device=matrix.device))
        return cls.of(matrix, (matrix.diagonal() * sizes.square()).argsort(descending=True, stable=True))


def dearest_groups_first(costs: Tensor, group: int) -> Tensor:
    """The dearest first, but a group's columns stay together: its scale is chosen once all earlier errors are known."""
    ranks = nn.functional.avg_pool1d(costs[None], group, ceil_mode=True)[0].argsort(descending=True, stable=True)
    order = costs.argsort(descending=True, stable=True)
    return order[ranks.argsort()[order // group].argsort(stable=True)]
