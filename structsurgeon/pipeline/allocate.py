"""Allocate the budget between layers."""

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor

from ..kernels.linalg import fast_matmul
from ..progress import progress
from ..solvers import allocation
from ..solvers.allocation import Curve, Trial, rescaled_to_trials
from ..solvers.budget import Budget
from ..solvers.problem import Problem
from ..solvers.statistics import Statistics
from ..surgery.plan import Plan, Target
from .block_types import allocate_types
from .fitter import problem_of, work_of
from .job import Job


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

    def trade() -> Tensor:
        amounts, total = [], sum(work_of(target) for group in traders for target in group)
        with progress("Allocating" if total else None, total) as bar, fast_matmul(exact=False):
            for group in traders:
                curves = []
                for target in group:
                    curves.append(_curve(target, problem_of(job, target, statistics)[0]))
                    bar.update(work_of(target))
                curves = rescaled_to_trials(curves, [trials.get(target.slot.name) for target in group])
                amounts += allocation.allocate(curves, sum(target.budget.amount for target in group))
        return torch.tensor(amounts, dtype=torch.int64)

    amounts = job.cache.memoized(job.key, ("budgets", statistics.weighted, plan.recipe), trade).tolist()
    traded = dict(zip((target.slot.name for group in traders for target in group), amounts, strict=True))
    return {t.slot.name: t.budget._replace(amount=traded.get(t.slot.name, t.budget.amount)) for t in plan.targets}


def _curve(target: Target, problem: Problem) -> Curve:
    core, mixers = target.skeleton.core, target.skeleton.mixers
    curve = core.error_curve(problem, target.budget.less(*mixers))
    return curve._replace(sizes=curve.sizes + target.budget.cost(*mixers))
