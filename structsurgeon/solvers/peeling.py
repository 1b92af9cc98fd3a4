"""Move mixers out of a weight, as deep as pays for a sparse core."""

import math

from torch import Tensor

from ..kernels.linalg import kth_largest
from ..mixers.base import Factors
from .budget import count_parameters
from .problem import Problem

# The estimate that chooses the depth sees a factor's whole cost, but only about half of its gain, because the
# core's solver also profits from the decorrelation.
_COST_SHARE = 0.5
_LEAST_GAIN = 1e-3
TRUSTED_SHARE = 0.08
_SHALLOW = 12  # Factors past these many gain too little to take more than the trusted share of a budget.


def peel(problem: Problem, family: type[Factors], budget: int, depth: int) -> tuple[Factors, Factors, Tensor]:
    """Mixers A and B and the remainder R, with `weight == B.T @ R @ A`.

    The two sides take turns, and a side stops at the first factor that does not pay for the parameters it takes
    from the core. Side 0 is the rows' and side 1 the columns'.
    """
    weight, scales = problem.weight, list(problem.scales())
    identities = [family(width).to(weight) for width in weight.shape]
    costs = [count_parameters(identity) for identity in identities]
    depth = min(depth, max(_SHALLOW, int(TRUSTED_SHARE * budget / sum(costs))))
    budget -= sum(costs)  # The first factor of each side stands whether or not it helps.
    most = budget // 2
    error, threshold = _dropped(weight, scales, budget)
    found: list[list[Factors]] = [[], []]
    growing = [1, 0]
    for level in range(depth):
        for side in list(growing):
            cost = costs[side] if level else 0
            if cost > most or not error > 0:
                growing.remove(side)
                continue
            across = scales[1 - side]
            columns = ((weight.T if side else weight) * across).contiguous()
            factor, reduced = family.peel(columns, threshold / scales[side][:, None])
            trial = (reduced / across).T if side else reduced / across
            trial_scales = [scale * factor.gains() if at == side else scale for at, scale in enumerate(scales)]
            trial_error, trial_threshold = _dropped(trial, trial_scales, budget - cost)
            refund = (1 - _COST_SHARE) * cost * trial_threshold**2
            if not (math.isfinite(trial_error) and trial_error - refund < (1 - _LEAST_GAIN) * error):
                growing.remove(side)
                continue
            found[side].append(factor)
            weight, scales, error, threshold = trial, trial_scales, trial_error, trial_threshold
            budget, most = budget - cost, most - cost
    out_transpose, in_mixer = (
        family.join(parts or [identity]) for parts, identity in zip(found, identities, strict=True)
    )
    return in_mixer, out_transpose, weight.contiguous()


def _dropped(weight: Tensor, scales: list[Tensor], kept: int) -> tuple[float, float]:
    """A cheap estimate of a sparse core's error: the energy of all but the `kept` largest entries, and their limit."""
    energy = (weight * scales[0][:, None]).mul_(scales[1]).square_()
    limit = kth_largest(energy, kept)
    return float(energy.mul_(energy < limit).sum()), math.sqrt(limit)
