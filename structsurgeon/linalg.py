"""Matrix helpers shared by the fitting code."""

import numpy as np
from torch import Tensor

_PANEL = 384


def add_lower_gram(total: Tensor, rows: Tensor) -> None:
    """Add `rows.T @ rows` to the lower triangle of `total`, for about half the work of the whole product."""
    for start in range(0, len(total), _PANEL):
        stop = start + _PANEL
        total[start:stop, :stop].addmm_(rows[:, start:stop].T, rows[:, :stop])


def from_lower(matrix: Tensor) -> Tensor:
    """The symmetric matrix with the lower triangle of `matrix`."""
    return matrix.tril().add_(matrix.tril(-1).T)


def kth_largest(values: Tensor, k: int) -> float:
    flat = values.flatten()
    place = len(flat) - k
    if flat.is_cpu:  # numpy's selection is several times faster than torch's.
        return float(np.partition(flat.numpy(), place)[place])
    return float(flat.kthvalue(place + 1).values)
