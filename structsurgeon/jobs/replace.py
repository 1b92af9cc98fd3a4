"""Replace a model's projections: plan, calibrate, fit, measure, swap."""

import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from transformers import PreTrainedModel

from ..cores.base import Sharing
from ..data.calibration import Calibration
from ..fitting.budget import Trial
from ..fitting.statistics import Statistics
from ..linalg import quick_products
from ..recipe import Recipe
from ..surgery.plan import fits, make_plan
from ..surgery.swap import swap, swapped
from ..surgery.walk import Projection
from .accounts import account_layers
from .calibrate import batches_digest, calibrate
from .fit import Fit, Fitter
from .measure import measure, metric_of, ready
from .placement import Placement, borrowed
from .quality import compare_quality
from .scores import as_is
from .search import Limit
from .sensitivity import costs_alone
from .workshop import WORK_VERSION, Workshop, digest

logger = logging.getLogger(__name__)

_NO_DATA = "With no --data this model is fitted from its weights alone, which costs much more quality."


def replace(
    model: PreTrainedModel,
    recipe: Recipe,
    batches: Callable[..., Calibration],
    workshop: Workshop,
    placement: Placement,
    limit: Limit | None,
) -> dict[str, Any] | None:
    """The report. `batches` prepares the data, once the model is where it can run."""
    recipe = recipe.overridden(keep=1.0) if limit else recipe
    planned = functools.cache(functools.partial(make_plan, model))
    plan = planned(recipe)
    projections = [target.projection for target in plan.targets]
    dtypes = {projection.name: projection.weight.dtype for projection in projections}
    origin = digest(
        WORK_VERSION,
        recipe.seed,
        placement.device and placement.device.type,
        model.config.to_json_string(),
        tensors=model.state_dict().values(),
    )
    with borrowed(model, placement), quick_products(exact=False):
        task, fitting, held_out = calibration = batches(remember=functools.partial(workshop.remember, origin))
        if task is not None and fitting is not None:  # What cannot run, or changes as it runs, is refused now.
            with torch.no_grad():
                task.run(model, fitting.batches[0])
    if limit:
        limit.require_metric(metric_of(model, calibration, placement))
    if fitting is None:
        logger.warning(_NO_DATA)
    weighted = recipe.spending.weighted
    seen = digest(origin, fitting and batches_digest(fitting.batches)) + "-weighted" * weighted
    statistics = Statistics(workshop.kept / f"statistics-{seen}", weighted=weighted)

    def observe(own: list[Projection]) -> None:
        torch.manual_seed(recipe.seed)
        if task is not None and fitting is not None:
            calibrate(model, own, task, fitting.batches, statistics)

    @functools.cache
    def fitted(recipe: Recipe, ablate: bool = True) -> Fit:
        fitter = Fitter(statistics, workshop, placement, dtypes, trials(recipe))
        with borrowed(model, placement), quick_products(exact=False):
            fit = fitter.fit(planned(recipe).targets, digest(seen, recipe, ablate), observe, ablate=ablate)
        for projection in projections:
            fit.layers[projection.name].to(projection.weight.device)
        return fit

    def trials(recipe: Recipe) -> dict[str, Trial]:
        trading = any(target.outline.core.sharing is not Sharing.NONE for target in plan.targets)
        if not (tokens := recipe.spending.trial_tokens) or not trading or task is None or fitting is None:
            return {}
        layers = fitted(recipe.overridden(effort="fast"), ablate=False).layers

        def weigh() -> torch.Tensor:
            with ready(model, layers, placement), quick_products(exact=False):
                return costs_alone(model, [{name: layers[name]} for name in layers], task, fitting.first(tokens))

        costs = workshop.remember(seen, ("trials", recipe), weigh).tolist()
        return {name: Trial(layers[name].weight_values, cost) for name, cost in zip(layers, costs, strict=True)}

    def quality_at(keep: float) -> tuple[float, float] | None:
        trial = recipe.overridden(keep=keep)
        if not all(fits(target.projection, trial.under(target.rule)) for target in plan.targets):
            return None
        layers = fitted(trial).layers

        def compare() -> torch.Tensor:
            assert task is not None and held_out is not None
            with ready(model, layers, placement):
                quality = compare_quality(as_is(model), functools.partial(swapped, model, layers), task, held_out)
            return torch.tensor([quality["before"], quality["after"]], dtype=torch.float64)

        # One process measures, so that all take the same turns.
        before, after = workshop.remember(seen, (trial, held_out and batches_digest(held_out.batches)), compare)
        return float(before), float(after)

    found = {"search": limit.search(quality_at)} if limit else {}
    if found:
        recipe = recipe.overridden(keep=found["search"]["keep"])
        plan = planned(recipe)
    fit = fitted(recipe)
    if workshop.team.rank:
        return None
    warnings = list(_data_warnings(projections, calibration, statistics))
    measured = measure(model, fit.layers, functools.partial(swapped, model, fit.layers), calibration, placement)
    report = account_layers(model, plan, fit.layers, recipe)
    for entry in report["layers"]:
        entry["error"] = fit.errors[entry["name"]]
    swap(model, fit.layers)
    return {**report, **measured, **found, "mixer_contribution": fit.contribution, "warnings": warnings}


def _data_warnings(projections: Sequence[Projection], calibration: Calibration, seen: Statistics) -> Iterator[str]:
    if calibration.fitting is None:
        yield _NO_DATA
        return
    if unseen := [projection.name for projection in projections if not seen.rows_seen(projection.name)]:
        yield f"The data never reached {len(unseen)} layers, such as {unseen[0]}. They are fitted from weights alone."
    widest = max(max(projection.weight.shape) for projection in projections)
    batches = calibration.fitting.batches
    trigrams = {
        trigram
        for batch in batches
        if not batch.media
        for ids in batch.inputs["input_ids"].tolist()
        for trigram in zip(ids, ids[1:], ids[2:], strict=False)
    }
    if (distinct := len(trigrams) + sum(batch.tokens for batch in batches if batch.media)) < widest:
        yield (
            f"Too little calibration data: about {distinct} tokens that are not repeats, for layers "
            f"{widest} channels wide. More varied --data will give a better model."
        )
