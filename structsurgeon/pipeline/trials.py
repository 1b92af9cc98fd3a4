"""Measure what each layer costs the whole model, so that all layers can trade their budgets."""

import torch
from torch import Tensor

from ..data.corpus import IMAGE
from ..data.tasks.base import MEDIA_TOKENS
from ..fitting.budget import Trial
from ..fitting.statistics import Statistics
from ..linalg import quick_products
from ..measure.sensitivity import costs_alone, costs_on_images
from ..models.slots import Table
from ..surgery.lowering import observable
from ..surgery.plan import Plan
from .allocate import allocate
from .fit import fit
from .job import Job
from .measure import ready_to_run
from .planning import plan_conversion


def run_trials(job: Job, plan: Plan, statistics: Statistics) -> dict[str, Trial]:
    """Each layer of a fast fit, alone in the original. There are none at an effort that asks for none."""
    (task, fitting, _), effort = job.data, plan.recipe.resolved_effort
    trading = any(target.skeleton.core.trading_group(target.block, True) for target in plan.targets)
    if not trading or task is None or fitting is None:
        return {}
    low_bit = all(target.budget.unit == "bytes" for target in plan.targets)
    images = effort.trial_images if low_bit and task.media == IMAGE and not task.predicts_tokens else 0
    if not (tokens := images * MEDIA_TOKENS or effort.trial_tokens):
        return {}
    fast, batches = plan_conversion(job.model, plan.recipe.overridden(effort="fast")), fitting.first(tokens)
    layers = fit(job, fast, statistics, allocate(job, fast, statistics, {}), ablate=False).layers
    targets = [target for target in fast.targets if not (images and isinstance(target.slot, Table))]
    slots = [target.slot for target in targets]

    def weigh() -> Tensor:
        with ready_to_run(job, fast.replacements(layers)), quick_products(exact=False):
            if not images:
                return costs_alone(job.model, [slot.replacements(layers[slot.name]) for slot in slots], task, batches)
            torch.manual_seed(plan.recipe.seed)
            with observable(job.model, slots):
                return costs_on_images(job.model, {slot.product: layers[slot.name] for slot in slots}, task, batches)

    costs = job.cache.memoized(job.key, ("trials", plan.recipe), weigh).tolist()
    sizes = (target.budget.cost(*layers[target.slot.name].children()) for target in targets)
    return {slot.name: Trial(size, cost) for slot, size, cost in zip(slots, sizes, costs, strict=True)}
