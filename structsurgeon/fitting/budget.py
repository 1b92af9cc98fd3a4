"""Share a number of values between layers."""

import math
from collections.abc import Sequence

from torch import Tensor


def share(curves: Sequence[tuple[Tensor, Tensor]], total: int) -> list[int]:
    """One budget from each (budgets, errors) curve, with a low sum of errors and at most `total` in all.

    Each layer minimises `error + price * budget`, and bisection finds the lowest price that `total` can pay.
    """
    curves = [(budgets.double().cpu(), errors.double().cpu()) for budgets, errors in curves]

    def choose(log_price: float) -> list[int]:
        return [int(budgets[(errors + math.exp(log_price) * budgets).argmin()]) for budgets, errors in curves]

    cheap, dear = -100.0, 100.0
    for _ in range(50):
        middle = (cheap + dear) / 2
        cheap, dear = (cheap, middle) if sum(choose(middle)) <= total else (middle, dear)
    return choose(dear)
