"""Find the smallest `keep` or `bits` whose quality stays within a limit, in few tries: each one is a whole fit."""

import functools
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self, cast

import torch
from torch import Tensor

from ..checkpoint.folder import digest
from ..errors import UserError
from ..measure.quality import compare_quality
from ..measure.scores import as_is
from ..recipes.recipe import PRUNING_CORE, Recipe
from ..registry import CORES
from ..report.schema import AGREEMENTS, Quality, Search, estimates_of
from ..report.screen import metric_name
from ..solvers.statistics import Statistics
from ..surgery.plan import Plan
from ..surgery.swap import swapped
from .allocate import allocate
from .fit import fit
from .job import Job, batches_digest
from .measure import ready_to_run
from .planning import plan_conversion
from .trials import run_trials

logger = logging.getLogger(__name__)

_STEPS = 50  # `keep` goes in fiftieths up to 0.98, and `bits` in eighths from 1.25 to 8.
_SLOPE = 8.0  # Until two tries say otherwise, the cost falls as exp(-_SLOPE * step / _STEPS).
_GUESSES = 5  # After these many tries, bisection bounds the rest.


class Limit(NamedTuple):
    option: str
    value: float
    searched: str = "keep"  # or "bits"

    @classmethod
    def given(cls, ratio: float | None, drop: float | None, recipe: Recipe, flags: Mapping[str, Any]) -> Self | None:
        """From the two options, of which at most one is set. `flags` are the others that were given."""
        if ratio is None and drop is None:
            return None
        if ratio is not None and drop is not None:
            raise UserError("Give --max-perplexity-ratio or --max-accuracy-drop, not both.")
        if ratio is not None and not (isinstance(ratio, int | float) and 1 < ratio < math.inf):
            raise UserError(f"--max-perplexity-ratio is a number above 1, such as 1.1, not {ratio!r}.")
        if drop is not None and not (isinstance(drop, int | float) and 0 <= drop < 100):
            raise UserError(f"--max-accuracy-drop is in percentage points, from 0 to below 100, not {drop!r}.")
        limit = cls("--max-perplexity-ratio", ratio) if ratio else cls("--max-accuracy-drop", drop or 0)
        limit = limit._replace(searched="bits" if recipe.quantizes else "keep")
        if given := ["insert"] * bool(recipe.insert) or [
            name for name in ("keep", "bits", "size") if flags.get(name) is not None
        ]:
            advice = f", and give --core {PRUNING_CORE} to search for --keep" * (given[0] == "keep")
            raise UserError(f"{limit.option} chooses the size, so leave out --{given[0]}{advice}.")
        for core in (recipe.for_rule(rule).core for rule in (None, *recipe.rules)):
            if CORES[core].resolve_keep(None):
                raise UserError(f"{limit.option} chooses --keep, which is fixed for --core {core}.")
        return limit

    def largest(self, recipe: Recipe) -> Recipe:
        """It has every target that a try can have."""
        return recipe.overridden(**{self.searched: 8.0 if recipe.quantizes else 1.0})

    def _at(self, step: int) -> float:
        return step / _STEPS if self.searched == "keep" else 8 - (_STEPS - 1 - step) / 8

    @property
    def on_perplexity(self) -> bool:
        return self.option == "--max-perplexity-ratio"

    def rests_on(self, metrics: Sequence[str | None]) -> int | None:
        """The place of the score that it limits: the perplexity, or the first of the others."""
        return next((at for at, name in enumerate(metrics) if self.on_perplexity == (name == "perplexity")), None)

    def require_metric(self, metrics: Sequence[str]) -> None:
        if not metrics:
            raise UserError(f"{self.option} needs data to measure this model on. Pass --data.")
        if self.rests_on(metrics) is None:
            other = "--max-accuracy-drop" if self.on_perplexity else "--max-perplexity-ratio"
            raise UserError(f"This model is measured by its {metric_name(metrics[0])}, so use {other}.")
        if metrics[0] == "similarity":
            logger.warning("%s rests on a similarity of raw outputs, which is not the task's quality.", self.option)

    def spent(self, before: float, after: float) -> float:
        """In the limit's own unit."""
        return after / before if self.on_perplexity else round(100 * (before - after), 9)

    def worst(self, quality: Quality) -> tuple[float, float]:
        """Before and after: of the limited score or of the agreement with the original, whichever spends more.

        A score alone cannot fall where the data does not suit the model, so that it is low from the start.
        """
        scores = estimates_of(quality)
        limited = scores[self.rests_on([each["metric"] for each in scores]) or 0]
        if not limited["samples"]:
            raise UserError(f"{quality['data']} has nothing to measure {metric_name(limited['metric'])} on. Give more.")
        pairs = [_signed(limited, self.on_perplexity)]
        if self.on_perplexity:  # The ratio, were each token drawn from the original.
            pairs.append((1.0, float(torch.tensor(quality["divergence"] or 0, dtype=torch.float64).exp())))
        elif agreeing := [each for each in scores if str(each["metric"]).endswith(AGREEMENTS) and each["samples"]]:
            pairs.append(_signed(agreeing[0], self.on_perplexity))
        elif quality["agreement"] is not None:
            pairs.append((1.0, quality["agreement"]))
        return max(pairs, key=lambda pair: math.inf if math.isnan(spent := self.spent(*pair)) else spent)

    def search(self, quality: Callable[[float], tuple[float, float] | None]) -> Search:
        """`quality` gives the metric before and after, or None for a `keep` or `bits` that is too small to try."""
        cost = math.log if self.on_perplexity else float
        fails, passes, step = 0 if self.searched == "keep" else -6, _STEPS, _STEPS // 2
        tries: list[dict[str, Any]] = []
        points: list[tuple[float, float]] = []
        while passes - fails > 1:
            step = min(max(step, fails + 1), passes - 1)
            spent = math.inf
            if scores := quality(self._at(step)):
                spent = self.spent(*scores)
                tries.append({self.searched: self._at(step), "spent": spent})
                points.append((step / _STEPS, cost(spent)))
                logger.warning("--%s %g gives %.4g, for %s %g.", self.searched, self._at(step), spent, *self[:2])
            fails, passes = (fails, step) if spent <= self.value else (step, passes)
            guess = _guess(points[-2:], cost(self.value)) if scores and len(tries) < _GUESSES else None
            step = (fails + passes) // 2 if guess is None else math.ceil(guess * _STEPS)
        if passes == _STEPS:
            best = f": --{self.searched} {tries[-1][self.searched]} gives {tries[-1]['spent']:.4g}" if tries else ""
            limit = f"{self.option} {self.value:g}, on the data and against the original"
            raise UserError(f"No smaller model stays within {limit}{best}.")
        return cast(
            Search, {"option": self.option, "limit": self.value, self.searched: self._at(passes), "tries": tries}
        )


def quality_at(job: Job, whole: Plan, statistics: Statistics, limit: Limit, value: float) -> tuple[float, float] | None:
    recipe, (task, _, held_out) = whole.recipe.overridden(**{limit.searched: value}), job.data
    assert task is not None and held_out is not None
    try:
        plan = plan_conversion(job.model, recipe, whole.runtime)
    except UserError:  # Only its size is new.
        return None
    if len(plan.targets) < len(whole.targets):
        return None
    budgets = allocate(job, plan, statistics, run_trials(job, plan, statistics))
    modules = fit(job, plan, statistics, budgets).replacements(plan)

    def compare() -> Tensor:
        with ready_to_run(job, modules):
            quality = compare_quality(as_is(job.model), functools.partial(swapped, job.model, modules), task, held_out)
        return torch.tensor(limit.worst(quality), dtype=torch.float64)

    truths = [(batch.examples, batch.labels is None or batch.labels.tolist()) for batch in held_out.batches]
    key = plan.key, limit.option, batches_digest(task, held_out.batches), digest(truths)
    before, after = job.cache.memoized(job.key, key, compare).tolist()
    return before, after


def _signed(score: Any, on_perplexity: bool) -> tuple[float, float]:
    sign = -1 if score.get("lower_is_better") and not on_perplexity else 1
    return sign * score["before"], sign * score["after"]


def _guess(points: list[tuple[float, float]], allowed: float) -> float | None:
    """Where a line through the logarithms of the last (keep, cost) points reaches `allowed`."""
    if not all(0 < cost < math.inf for cost in (allowed, *(cost for _, cost in points))):
        return None
    (earlier, earlier_cost), (keep, cost) = points[0], points[-1]
    slope = _SLOPE if keep == earlier else math.log(earlier_cost / cost) / (keep - earlier)
    return keep + math.log(cost / allowed) / slope if slope > 0 else None
