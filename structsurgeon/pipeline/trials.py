"""Measure what each layer costs the whole model, so that all layers can trade their budgets."""

from torch import Tensor

from ..kernels.linalg import fast_matmul
from ..measure.sensitivity import costs_alone
from ..solvers.allocation import Trial
from ..solvers.statistics import Statistics
from ..surgery.plan import Plan
from .allocate import allocate
from .fit import fit
from .job import Job
from .measure import ready_to_run
from .planning import plan_conversion


def run_trials(job: Job, plan: Plan, statistics: Statistics) -> dict[str, Trial]:
    """Each layer of a fast fit, alone in the original. There are none at an effort that asks for none.

    Quantized layers need none: their estimates already compare, and after block reconstruction give the better model.
    """
    (task, fitting, _), tokens = job.data, plan.recipe.resolved_effort.trial_tokens
    trading = any(t.skeleton.core.trading_group(t.block, True) for t in plan.targets)
    if not tokens or not trading or plan.recipe.quantizes or task is None or fitting is None:
        return {}
    fast = plan_conversion(job.model, plan.recipe.overridden(effort="fast"))
    layers = fit(job, fast, statistics, allocate(job, fast, statistics, {}), ablate=False).layers

    def weigh() -> Tensor:
        parts = [target.slot.replacements(layers[target.slot.name]) for target in fast.targets]
        with ready_to_run(job, fast.replacements(layers)), fast_matmul(exact=False):
            return costs_alone(job.model, parts, task, fitting.first(tokens))

    costs = job.cache.memoized(job.key, ("trials", plan.recipe), weigh).tolist()
    sizes = (target.budget.cost(*layers[target.slot.name].children()) for target in fast.targets)
    return {name: Trial(size, cost) for name, size, cost in zip(layers, sizes, costs, strict=True)}
