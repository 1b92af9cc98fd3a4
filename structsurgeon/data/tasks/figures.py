"""A figure of quality, in a form that can be resampled: a function of sums over independent samples."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor


def ratio(totals: Tensor) -> Tensor:
    """The first sum over the second. Where there was nothing to get right, nothing is wrong."""
    return torch.where(totals[..., 1] == 0, 1, totals[..., 0] / totals[..., 1])


class Figure(NamedTuple):
    """But for perplexity, the scale is 0 to 1, so that a point means the same in all."""

    metric: str  # its name in the report, such as `answer_f1`
    own: Tensor  # (samples, sums): what each sample adds
    reference: Tensor | None  # the same for the original, if there is one
    of_totals: Callable[[Tensor], Tensor] = ratio  # (..., sums) to (...)
    lower_is_better: bool = False
    chance: float = 0.0  # what a model gets that ignores its input

    @classmethod
    def mean(cls, metric: str, own: Sequence[float] | Tensor, reference: Any, **options: Any) -> Self:
        """The mean of one score for each sample. `reference` holds the original's scores, or one for all, or None."""
        scores = torch.as_tensor(own, dtype=torch.float64)
        counts = torch.ones_like(scores)
        if reference is not None:
            reference = torch.stack([torch.as_tensor(reference, dtype=torch.float64) * counts, counts], 1)
        return cls(metric, torch.stack([scores, counts], 1), reference, **options)
