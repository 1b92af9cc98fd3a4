"""For a runtime that rounds each block of a layer's inputs to 8 bits, by the block's largest."""

import torch
from torch import Tensor

from .problem import Problem

_PEAK = 3.0  # a block's largest input over its typical one, where no channel stands out
_OUTLIER = 16.0  # times the median channel
_MOST_ADDED = 0.5  # to a column of an output head, as a share of the median column


def rounding_error(problem: Problem, squares: Tensor, block: int) -> float:
    """What that adds to the layer's error. squares: (in,), the inputs' second moments, in H's unit."""
    weight, fisher, *_ = problem
    costs = ((fisher if fisher.ndim == 1 else fisher.diagonal()) @ weight.square()).view(-1, block)
    squares = squares.view(-1, block)
    largest, places = squares.max(1, keepdim=True)
    noise = largest.maximum(_PEAK**2 * squares.mean(1, keepdim=True)) / 127**2 / 12
    return float((costs * squares.minimum(noise).scatter_(1, places, 0)).sum())  # The largest is exact.


def head_scales(weight: Tensor, squares: Tensor) -> Tensor:
    """Powers of two that move an output head's outliers from its inputs into its columns, as in SmoothQuant (Xiao et
    al., 2023). Only a thin column grows, since the lookups of a tied embedding get it as it has grown."""
    sizes = torch.linalg.vector_norm(weight, dim=0).clamp_min(1e-30)
    wanted = (squares / squares.median().clamp_min(1e-30)).sqrt() / _OUTLIER
    allowed = 1 + _MOST_ADDED * sizes.median() / sizes
    return wanted.log2().ceil().minimum(allowed.log2().floor()).clamp(0, 10).exp2()
