"""Share a budget between layers."""

import math
from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

from torch import Tensor

Curve = tuple[Tensor, Tensor]  # rising budgets, and the error at each
_NOISE = 1e-6  # A measured cost below this may be all rounding.


class Trial(NamedTuple):
    """A fitted layer's size, in its budget's unit, and what it alone cost the whole model."""

    size: int
    cost: float


def rescaled_to_trials(curves: Sequence[Curve], trials: Sequence[Trial | None]) -> list[Curve]:
    """Each curve scaled so that it gives the cost that its trial measured.

    A trial tells nothing if it kept the whole layer, or if its tokens never reached it. The median scale stands in.
    """
    scales = {}
    for at, ((budgets, errors), trial) in enumerate(zip(curves, trials, strict=True)):
        if trial and _NOISE < trial.cost < math.inf and (expected := errors[(budgets - trial.size).abs().argmin()]) > 0:
            scales[at] = trial.cost / float(expected)
    usual = median(scales.values() or [1.0])
    return [(budgets, errors * scales.get(at, usual)) for at, (budgets, errors) in enumerate(curves)]


def share(curves: Sequence[Curve], total: int) -> list[int]:
    """One budget from each (budgets, errors) curve, with a low sum of errors and `total` in all if they can take it.

    Each layer minimises `error + price * budget`, and bisection finds the lowest price that `total` can pay.
    """
    curves = [(budgets.double().cpu(), errors.double().cpu()) for budgets, errors in curves]

    def choose(log_price: float) -> list[int]:
        return [int(budgets[(errors + math.exp(log_price) * budgets).argmin()]) for budgets, errors in curves]

    cheap, dear = -100.0, 100.0
    for _ in range(50):
        middle = (cheap + dear) / 2
        cheap, dear = (cheap, middle) if sum(choose(middle)) <= total else (middle, dear)
    chosen = choose(dear)
    for limits in (choose(cheap), [int(budgets[-1]) for budgets, _ in curves]):  # The rest goes where it helps most.
        for at, limit in enumerate(limits):
            chosen[at] += max(0, min(limit - chosen[at], total - sum(chosen)))
    return chosen
