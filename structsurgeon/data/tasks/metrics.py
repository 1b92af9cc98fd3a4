"""A quality metric, in a form that can be resampled: a function of sums over independent samples."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor


def ratio(totals: Tensor) -> Tensor:
    """The first sum over the second. Where there was nothing to get right, nothing is wrong."""
    return torch.where(totals[..., 1] == 0, 1, totals[..., 0] / totals[..., 1])


class Metric(NamedTuple):
    """But for perplexity, the scale is 0 to 1, so that a point means the same in all."""

    name: str  # as the report has it, such as `answer_f1`
    own: Tensor  # (samples, sums): what each sample adds
    reference: Tensor | None  # the same for the original, if there is one
    of_totals: Callable[[Tensor], Tensor] = ratio  # (..., sums) to (...)
    lower_is_better: bool = False
    chance: float = 0.0  # what a model gets that ignores its input

    @property
    def bounds(self) -> tuple[float, float]:
        lowest = {"perplexity": 1, "explained_variance": -torch.inf, "similarity": -1}.get(self.name, 0)
        return -1 if self.of_totals is _correlation else lowest, torch.inf if self.lower_is_better else 1

    @classmethod
    def mean(cls, name: str, own: Sequence[float] | Tensor, reference: Any, **options: Any) -> Self:
        """The mean of one score for each sample. `reference` holds the original's scores, or one for all, or None."""
        scores = torch.as_tensor(own, dtype=torch.float64)
        counts = torch.ones_like(scores)
        if reference is not None:
            reference = torch.stack([torch.as_tensor(reference, dtype=torch.float64) * counts, counts], 1)
        return cls(name, torch.stack([scores, counts], 1), reference, **options)


def f1(name: str, own: Sequence[tuple[int, int]], reference: Sequence[tuple[int, int]] | None) -> Metric:
    """From each sample's matches, and its count of found and true items. A sample with no item is no evidence."""
    ours, theirs = (torch.tensor(side).view(-1, 2) * torch.tensor([2, 1]) for side in (own, reference or own))
    counted = ours[:, 1] + theirs[:, 1] > 0
    return Metric(name, ours[counted], None if reference is None else theirs[counted])


def rank_correlation(
    name: str, truth: list[float], own: list[float], reference: list[float] | None, samples: list[list[int]]
) -> Metric:
    """Spearman's, which is Pearson's on the ranks. `samples` has the places of the scores that belong together."""
    from scipy.stats import rankdata

    def sums(scores: list[float]) -> Tensor:
        x, y = (torch.from_numpy(rankdata(each)).double() for each in (truth, scores))
        terms = torch.stack([torch.ones_like(x), x, y, x * x, y * y, x * y], 1)
        return torch.stack([terms[places].sum(0) for places in samples])

    return Metric(name, sums(own), None if reference is None else sums(reference), _correlation)


def _correlation(totals: Tensor) -> Tensor:
    """A side that never varies tells nothing of the other."""
    _, x, y, xx, yy, xy = (totals / totals[..., :1]).unbind(-1)
    spread = (xx - x * x) * (yy - y * y)
    return torch.where(spread <= 0, 0, (xy - x * y) / spread.sqrt()).clamp(-1, 1)
