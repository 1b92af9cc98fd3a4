"""Share a number of values between layers."""

import math
from collections.abc import Sequence

from torch import Tensor


def share(curves: Sequence[tuple[Tensor, Tensor]], total: int) -> list[int]:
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
