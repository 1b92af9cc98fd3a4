"""One dense weight into mixers and a core."""

import math

import torch
from torch import Tensor

from ..cores.base import Core, Mixing, Problem
from ..layer import StructuredLinear
from ..linalg import kth_largest
from ..mixers.base import Factors, Mixer
from ..structure import count_values
from .effort import Effort
from .literal import literal_mixers, project_literally

# The estimate that chooses the depth sees a factor's whole cost, but only about half of its gain, because the
# core's solver also profits from the decorrelation.
_COST_SHARE = 0.5
_LEAST_GAIN = 1e-3
_TRUSTED_SHARE = 0.08
_SHALLOW = 12  # Factors past these many gain too little to take more than the trusted share of a budget.


@torch.no_grad()
def project(
    problem: Problem, mixer: type[Mixer] | None, core: type[Core], budget: int, effort: Effort
) -> StructuredLinear:
    """The layer, with no bias, that best solves `problem` with `budget` values in its mixers and core together."""
    if mixer is None:
        return StructuredLinear(core.fit(problem, budget, effort.solver))
    if core.mixing is Mixing.ALL:
        return project_literally(problem, mixer, core, budget, effort)
    layer = _around_core(problem, mixer.factors, core, budget, effort, effort.depth * (core.mixing is Mixing.THIN))
    # On narrow layers the mixers cost so much that the estimate can mislead. Those are cheap to fit again.
    while max(layer.depths) > 1 and count_values(layer) - count_values(layer.core) > _TRUSTED_SHARE * budget:
        shallower = _around_core(problem, mixer.factors, core, budget, effort, max(layer.depths) // 2)
        if problem.error(shallower.to_dense()) >= problem.error(layer.to_dense()):
            break
        layer = shallower
    return layer


def _around_core(
    problem: Problem, family: type[Factors], core: type[Core], budget: int, effort: Effort, depth: int
) -> StructuredLinear:
    in_mixer, out_transpose, remainder = _peel(problem, family, budget, depth)
    inner = Problem(
        remainder,
        out_transpose(out_transpose(problem.output_metric).T),
        in_mixer(in_mixer(problem.input_metric).T),
    )
    fitted = core.fit(inner, budget - count_values(in_mixer) - count_values(out_transpose), effort.solver)
    return StructuredLinear(fitted, in_mixer, out_transpose.transposed())


def outline(
    in_features: int, out_features: int, mixer: type[Mixer] | None, core: type[Core], budget: int, effort: Effort
) -> StructuredLinear | None:
    """The layer that `project` gives at the least depth, without its tensors, or None if the budget is too small."""
    with torch.device("meta"):
        mixers: list[Mixer] = []
        if mixer is not None and core.mixing is Mixing.ALL:
            mixers = literal_mixers(in_features, out_features, mixer, core, budget, effort)
        elif mixer is not None:
            mixers = [mixer.factors(in_features), mixer.factors(out_features)]
        left = budget - sum(map(count_values, mixers))
        if left < 1:
            return None
        sized = core.sized(in_features, out_features, left)
        if count_values(sized) > left and not core.fixed_keep:
            return None
        return StructuredLinear(sized, mixers[0], mixers[1]) if mixers else StructuredLinear(sized)


def _peel(problem: Problem, family: type[Factors], budget: int, depth: int) -> tuple[Factors, Factors, Tensor]:
    """Mixers A and B and the remainder R, with `weight == B.T @ R @ A`.

    The two sides take turns, and a side stops at the first factor that does not pay for the values it takes
    from the core. Side 0 is the rows' and side 1 the columns'.
    """
    weight, scales = problem.weight, list(problem.scales())
    identities = [family(width).to(weight) for width in weight.shape]
    costs = [count_values(identity) for identity in identities]
    depth = min(depth, max(_SHALLOW, int(_TRUSTED_SHARE * budget / sum(costs))))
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
