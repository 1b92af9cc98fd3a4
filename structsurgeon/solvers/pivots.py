"""The order in which a metric's channels are rounded, and what an error in each then costs."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..formats.grouped import GROUP
from ..kernels.linalg import cholesky_


class Pivots(NamedTuple):
    """`metric[order][:, order] == feedback @ diag(values[order]) @ feedback.T`.

    A channel's pivot is what its squared error costs once the later channels have made up for it.
    """

    order: Tensor  # (width,): the channels, from the first rounded to the last
    values: Tensor  # (width,), by channel
    feedback: Tensor | None  # (width, width), unit upper triangular, in `order`. None for a diagonal metric.


def row_pivots(metric: Tensor, sizes: Tensor) -> Pivots:
    """The dearest rows go first, where the most others are left to make up for them.

    metric: (rows, rows), or (rows,) for a diagonal. sizes: (rows,), each row's typical entry.
    """
    if metric.ndim == 1:
        return Pivots(torch.arange(len(metric), device=metric.device), metric, None)
    return _factor(metric, (metric.diagonal() * sizes.square()).argsort(descending=True, stable=True))


def column_pivots(metric: Tensor, sizes: Tensor) -> Pivots:
    """Likewise, but a group's columns stay together, so that its step is chosen when all earlier errors are known."""
    costs = metric.diagonal() * sizes.square()
    means = nn.functional.avg_pool1d(costs[None], GROUP, ceil_mode=True)[0]
    ranks = means.argsort(descending=True, stable=True).argsort()
    order = costs.argsort(descending=True, stable=True)
    return _factor(metric, order[ranks[order // GROUP].argsort(stable=True)])


def _factor(metric: Tensor, order: Tensor) -> Pivots:
    """Cholesky from the last channel back, at a unit diagonal. Rounding may have left the metric short of definite."""
    backwards = order.flip(0)
    roots = metric.diagonal()[backwards].clamp_min(1e-30).sqrt()
    for damping in (1e-6, 1e-4, 1e-2, 1.0):
        lower = metric[backwards[:, None], backwards].div_(roots).div_(roots[:, None])
        lower.diagonal().fill_(1 + damping)
        if cholesky_(lower):
            break
    else:
        raise ValueError("The metric is not positive definite.")
    diagonal = lower.mul_(roots[:, None]).diagonal().clone()
    return Pivots(order, diagonal.square()[backwards.argsort()], lower.div_(diagonal).flip(0, 1))
