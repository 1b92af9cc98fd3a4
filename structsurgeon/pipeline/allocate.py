"""Allocate the budget between layers."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..solvers import allocation
from ..solvers.allocation import Curve, Trial, rescaled_to_trials
from ..solvers.budget import Budget
from ..solvers.statistics import Statistics
from ..surgery.plan import Plan, Target
from .block_types import allocate_types
from .estimates import estimates
from .job import Job
from .problems import Posed


@torch.no_grad()
def allocate(job: Job, plan: Plan, statistics: Statistics, trials: Mapping[str, Trial]) -> dict[str, Budget]:
    """Each target's budget. Layers that the data did not reach have no common unit of error, and keep theirs."""
    if plan.runtime is not None:
        return allocate_types(job, plan, statistics)
    groups = defaultdict(list)
    for target in plan.targets:
        group = target.skeleton.core.trading_group(target.block, target.slot.name in trials)
        if group is not None and statistics.rows_seen(target.slot.name, "gradients"):
            groups[target.pool, group].append(target)
    traders = [group for group in groups.values() if len(group) > 1]

    members = [target for group in traders for target in group]
    found, traded = estimates(job, plan, statistics, members, _key, _curve), dict[str, int]()
    for own in traders:
        names = [target.slot.name for target in own]
        curves = [Curve(sizes, errors, bool(continuous)) for sizes, errors, continuous in map(found.__getitem__, names)]
        curves = rescaled_to_trials(curves, [*map(trials.get, names)])
        traded |= zip(names, allocation.allocate(curves, sum(target.budget.amount for target in own)), strict=True)
    return {t.slot.name: t.budget._replace(amount=traded.get(t.slot.name, t.budget.amount)) for t in plan.targets}


def _key(target: Target) -> Any:
    """A format's curve spans all its rates, whatever the budget."""
    budget = target.budget
    return (target.recipe.core, budget.dtype, budget.rates) if target.recipe.quantizes else (target.recipe, budget)


def _curve(target: Target, posed: Posed) -> list[Tensor]:
    core, mixers = target.skeleton.core, target.skeleton.mixers
    sizes, errors, continuous = core.error_curve(posed.problem, target.budget.less(*mixers))
    return [sizes + target.budget.cost(*mixers), errors, torch.tensor(continuous)]
