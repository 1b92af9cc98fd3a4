"""A metric's 95% intervals, by the paired bootstrap (Efron, 1979; Koehn, 2004): both models get the same samples."""

import torch
from torch import Tensor

from ..data.tasks import Metric
from ..report.schema import Estimate

_RESAMPLES = 2000
_TAIL = 0.025
_FEW_CHANGES = 10  # With fewer samples on which the models differ, the bootstrap's interval is too narrow.
_DRAWS_AT_ONCE = 2**20


def estimate(metric: Metric, *, identical: bool = False) -> Estimate:
    """`identical` says that the two models gave the very same outputs."""
    sides = torch.stack([each.double() for each in (metric.own, metric.reference) if each is not None])
    count = sides.shape[1]
    after, *before = metric.of_totals(sides.sum(1)).tolist() if count else [torch.nan] * len(sides)
    result = Estimate(metric=metric.name, before=before[0] if before else None, after=after, samples=count)
    result |= {"interval": None, "difference_interval": None}
    if metric.lower_is_better:
        result["lower_is_better"] = True
    if metric.chance:
        result["chance"] = metric.chance
    if count < 2:
        return result
    values = metric.of_totals(_resampled_totals(sides))
    lowest, highest = metric.bounds
    low, high = (min(max(each, lowest), highest) for each in _middle(values[0], after, count))
    # A bootstrap cannot draw what never happened, yet the samples can miss what happens this often (Clopper-Pearson).
    unseen = 0 if identical or metric.name == "perplexity" else 1 - _TAIL ** (1 / count)
    result["interval"] = [low * (1 - unseen), high + (1 - high) * unseen] if low == high in (0, 1) else [low, high]
    if before:
        low, high = _middle(values[0] - values[1], after - before[0], count)
        if low == high or (sides[0] != sides[1]).any(1).sum() < min(_FEW_CHANGES, count):
            low, high = min(low, after - before[0] - unseen), max(high, after - before[0] + unseen)
            low, high = (max(low, -before[0]), high) if metric.lower_is_better else (low, min(high, 1 - before[0]))
        result["difference_interval"] = [low, high]
    return result


def _resampled_totals(sides: Tensor) -> Tensor:
    """(models, samples, sums) to (models, resamples, sums)."""
    count, generator = sides.shape[1], torch.Generator().manual_seed(0)
    totals = []
    for part in torch.arange(_RESAMPLES).split(max(1, _DRAWS_AT_ONCE // count)):
        draws = torch.randint(count, (len(part), count), generator=generator)
        times = sides.new_zeros(draws.shape).scatter_add_(1, draws, sides.new_ones(()).expand(draws.shape))
        totals.append(torch.stack([times @ side for side in sides]))
    return torch.cat(totals, 1)


def _middle(values: Tensor, centre: float, count: int) -> list[float]:
    """A few samples understate their own spread, so the interval grows as Student's does over the normal one."""
    from scipy.special import ndtri, stdtrit

    growth = float(stdtrit(count - 1, _TAIL) / ndtri(_TAIL)) * (count / (count - 1)) ** 0.5
    return (centre + growth * (values.quantile(values.new_tensor([_TAIL, 1 - _TAIL])) - centre)).tolist()
