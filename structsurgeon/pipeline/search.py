"""Find the smallest `keep` whose quality stays within a limit, in few tries: each one is a whole fit."""

import functools
import logging
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from ..errors import UserError
from ..fitting.statistics import Statistics
from ..measure.quality import compare_quality
from ..measure.scores import as_is
from ..recipes.recipe import Recipe
from ..registry import CORES
from ..report.schema import Search
from ..surgery.plan import Plan, make_plan, make_target
from ..surgery.swap import swapped
from .allocate import allocate
from .fit import fit
from .job import Job, batches_digest
from .measure import ready
from .trials import run_trials

logger = logging.getLogger(__name__)

_STEPS = 50  # `keep` is a multiple of 1 / _STEPS, and below 1.
_SLOPE = 8.0  # Until two tries say otherwise, the cost falls as exp(-_SLOPE * keep).
_GUESSES = 5  # After these many tries, bisection bounds the rest.


class Limit(NamedTuple):
    option: str
    value: float

    @classmethod
    def given(cls, ratio: float | None, drop: float | None, recipe: Recipe, keep: float | None) -> Self | None:
        """From the two options, of which at most one is set. `keep` is that option's value."""
        if ratio is None and drop is None:
            return None
        if ratio is not None and drop is not None:
            raise UserError("Give --max-perplexity-ratio or --max-accuracy-drop, not both.")
        if ratio is not None and not (isinstance(ratio, int | float) and 1 < ratio < math.inf):
            raise UserError(f"--max-perplexity-ratio is a number above 1, such as 1.1, not {ratio!r}.")
        if drop is not None and not (isinstance(drop, int | float) and 0 <= drop < 100):
            raise UserError(f"--max-accuracy-drop is in percentage points, from 0 to below 100, not {drop!r}.")
        limit = cls("--max-perplexity-ratio", ratio) if ratio else cls("--max-accuracy-drop", drop or 0)
        if keep is not None or recipe.insert:
            raise UserError(f"{limit.option} chooses --keep, so leave out {'--insert' if recipe.insert else '--keep'}.")
        for core in (recipe.for_rule(rule).core for rule in (None, *recipe.rules)):
            if CORES[core].resolve_keep(None):
                raise UserError(f"{limit.option} chooses --keep, which is fixed for --core {core}.")
        return limit

    @property
    def on_perplexity(self) -> bool:
        return self.option == "--max-perplexity-ratio"

    def require_metric(self, metric: str | None) -> None:
        if metric is None:
            raise UserError(f"{self.option} needs data to measure this model on. Pass --data.")
        if self.on_perplexity != (metric == "perplexity"):
            other = "--max-accuracy-drop" if self.on_perplexity else "--max-perplexity-ratio"
            raise UserError(f"This model is measured by its {metric}, so use {other}.")

    def spent(self, before: float, after: float) -> float:
        """In the limit's own unit."""
        return after / before if self.on_perplexity else round(100 * (before - after), 9)

    def search(self, quality: Callable[[float], tuple[float, float] | None]) -> Search:
        """`quality(keep)` is the metric before and after, or None for a `keep` that is too small to try."""
        cost = math.log if self.on_perplexity else float
        fails, passes, step = 0, _STEPS, _STEPS // 2
        tries: list[dict[str, Any]] = []
        while passes - fails > 1:
            step = min(max(step, fails + 1), passes - 1)
            spent = math.inf
            if figures := quality(step / _STEPS):
                spent = self.spent(*figures)
                tries.append({"keep": step / _STEPS, "spent": spent})
                logger.warning("--keep %g gives %.4g, for %s %g.", step / _STEPS, spent, *self)
            fails, passes = (fails, step) if spent <= self.value else (step, passes)
            points = [(each["keep"], cost(each["spent"])) for each in tries[-2:]]
            guess = _guess(points, cost(self.value)) if figures and len(tries) < _GUESSES else None
            step = (fails + passes) // 2 if guess is None else math.ceil(guess * _STEPS)
        if passes == _STEPS:
            best = f": --keep {tries[-1]['keep']} gives {tries[-1]['spent']:.4g}" if tries else ""
            raise UserError(f"No smaller model stays within {self.option} {self.value:g}{best}.")
        return {"option": self.option, "limit": self.value, "keep": passes / _STEPS, "tries": tries}


def search(job: Job, plan: Plan, statistics: Statistics, limit: Limit) -> Search:
    return limit.search(functools.partial(_quality_at, job, plan, statistics))


def _quality_at(job: Job, whole: Plan, statistics: Statistics, keep: float) -> tuple[float, float] | None:
    recipe, (task, _, held_out) = whole.recipe.overridden(keep=keep), job.data
    assert task is not None and held_out is not None
    if not all(make_target(target.slot, target.rule, recipe) for target in whole.targets):
        return None
    plan = make_plan(job.model, recipe)
    budgets = allocate(job, plan, statistics, run_trials(job, plan, statistics))
    modules = plan.replacements(fit(job, plan, statistics, budgets).layers)

    def compare() -> Tensor:
        with ready(job, modules):
            quality = compare_quality(as_is(job.model), functools.partial(swapped, job.model, modules), task, held_out)
        return torch.tensor([quality["before"], quality["after"]], dtype=torch.float64)

    before, after = job.cache.memoized(job.key, (recipe, batches_digest(held_out.batches)), compare).tolist()
    return before, after


def _guess(points: list[tuple[float, float]], allowed: float) -> float | None:
    """Where a line through the logarithms of the last (keep, cost) points reaches `allowed`."""
    if not all(0 < cost < math.inf for cost in (allowed, *(cost for _, cost in points))):
        return None
    (earlier, earlier_cost), (keep, cost) = points[0], points[-1]
    slope = _SLOPE if keep == earlier else math.log(earlier_cost / cost) / (keep - earlier)
    return keep + math.log(cost / allowed) / slope if slope > 0 else None
