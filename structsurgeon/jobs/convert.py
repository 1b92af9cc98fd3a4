"""Convert a loaded model in place: plan, calibrate, fit, measure, swap."""

import functools
import logging
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel

from ..checkpoint.loader import mark_converted
from ..checkpoint.source import card_metadata, load_processor, require_unconverted
from ..data.calibration import Calibration, prepare
from ..data.corpus import Corpus, Data, read_corpus
from ..data.tasks import CausalTask, TextTask
from ..errors import UserError
from ..fitting.effort import EFFORTS
from ..fitting.statistics import Statistics
from ..recipe import Recipe
from ..surgery.insertion import insert, inserted
from ..surgery.plan import make_plan
from ..surgery.sites import plan_insertions
from ..surgery.swap import swap, swapped
from ..surgery.walk import Projection
from .accounts import account_insertions, account_layers
from .bench import compare_speed
from .borrow import borrowed
from .calibrate import calibrated
from .fit import fit_layers
from .quality import UNMEASURED, compare_quality, compare_samples, quality_warnings
from .scores import Variant

logger = logging.getLogger(__name__)


def convert(
    model: PreTrainedModel,
    mixer: str = "bidiag",
    *,
    core: str = "sparse",
    keep: float = 0.5,
    targets: str | Iterable[str] | None = None,
    exclude: str | Iterable[str] | None = None,
    data: Data | None = None,
    eval_data: Data | None = None,
    tokenizer: Any = None,
    effort: str = "default",
    seed: int = 0,
    insert: str | None = None,
    cache: str | os.PathLike[str] | None = None,
) -> dict[str, Any]:
    """Replace the model's projections with structured layers, in place, and return the report.

    The arguments are the options of `structsurgeon convert`. `data` and `eval_data` are a path or a list of
    texts. `tokenizer`, which may be an image processor, defaults to the one saved with the model.
    After an error the model is as it was.

    Raises:
        UserError: an argument, the model or the data cannot be used.
    """
    if not isinstance(model, PreTrainedModel):
        raise UserError(f"convert takes a transformers model, not a {type(model).__name__}.")
    recipe = Recipe(mixer, core, keep, _patterns(targets), _patterns(exclude), effort, seed, insert)
    corpora = [None if given is None else read_corpus(given) for given in (data, eval_data)]
    if tokenizer is None and model.name_or_path:
        tokenizer = load_processor(model.name_or_path)
    return convert_model(model, recipe, tokenizer, *corpora, cache=cache)


def convert_model(
    model: PreTrainedModel,
    recipe: Recipe,
    processor: Any,
    data: Corpus | None,
    eval_data: Corpus | None,
    *,
    cache: str | os.PathLike[str] | None,
) -> dict[str, Any]:
    start = time.monotonic()
    require_unconverted(model.config)
    if any(parameter.is_meta for parameter in model.parameters()):
        raise UserError("Some of the model's weights are not in memory. Load it without offloading.")
    batches = functools.partial(prepare, model, processor, data, eval_data, EFFORTS[recipe.effort].tokens)
    with torch.inference_mode(False), torch.random.fork_rng():
        torch.manual_seed(recipe.seed)
        report = _insert(model, recipe, batches) if recipe.insert else _replace(model, recipe, batches, cache)
    report["warnings"] += quality_warnings(report["quality"], [layer["error"] for layer in report["layers"]])
    report |= {"source_card": card_metadata(report["source"]), "seconds": round(time.monotonic() - start, 1)}
    mark_converted(model, report, processor)
    return report


def _replace(
    model: PreTrainedModel, recipe: Recipe, batches: Callable[..., Calibration], cache: str | os.PathLike[str] | None
) -> dict[str, Any]:
    plan = make_plan(model, recipe)
    projections = [target.projection for target in plan.targets]
    dtypes = {projection.name: projection.weight.dtype for projection in projections}
    cache = _cache_folder(cache)
    with borrowed(model):
        calibration = batches()
        with calibrated(model, projections, calibration, recipe.seed, cache) as statistics:
            warnings = list(_data_warnings(projections, calibration, statistics))
            for warning in warnings:
                logger.warning(warning)
            torch.manual_seed(recipe.seed)  # The same draws whether or not the statistics came from the cache.
            fit = fit_layers(plan.targets, statistics, recipe)
        for projection in projections:  # Rounded first, so that what is measured is what will be saved.
            fit.layers[projection.name].to(dtypes[projection.name]).to(projection.weight.dtype)
        measured = _measure(model, functools.partial(swapped, model, fit.layers), calibration)
    for name, layer in fit.layers.items():
        layer.to(dtypes[name])
    report = account_layers(model, plan, fit.layers, recipe)
    for entry in report["layers"]:
        entry["error"] = fit.errors[entry["name"]]
    swap(model, fit.layers)
    return {**report, **measured, "mixer_contribution": fit.contribution, "warnings": warnings}


def _insert(model: PreTrainedModel, recipe: Recipe, batches: Callable[..., Calibration]) -> dict[str, Any]:
    sites = plan_insertions(model, recipe)
    with borrowed(model):
        measured = _measure(model, functools.partial(inserted, model, sites.insertions), batches(fitting=False))
    report = account_insertions(model, sites, recipe)
    for entry in report["layers"]:
        entry["error"] = 0.0
    insert(model, sites.insertions)
    return {**report, **measured, "mixer_contribution": None, "warnings": []}


def _measure(model: PreTrainedModel, converted: Variant, calibration: Calibration) -> dict[str, Any]:
    task, fitting, held_out = calibration
    fitted_on = {"calibration": None if fitting is None else {"data": fitting.name, "tokens": fitting.tokens}}
    if task is None or held_out is None:
        return {**fitted_on, "quality": dict(UNMEASURED), "samples": None, "speed": None}
    original = functools.partial(nullcontext, model)
    return {
        **fitted_on,
        "quality": compare_quality(original, converted, task, held_out),
        "samples": compare_samples(original, converted, task) if isinstance(task, CausalTask) else None,
        "speed": compare_speed(original, converted, task, rounds=3) if isinstance(task, TextTask) else None,
    }


def _data_warnings(projections: Sequence[Projection], calibration: Calibration, seen: Statistics) -> Iterator[str]:
    if calibration.fitting is None:
        yield "With no --data this model is fitted from its weights alone, which costs much more quality."
        return
    if unseen := [projection.name for projection in projections if not seen.rows_seen(projection.name)]:
        yield f"The data never reached {len(unseen)} layers, such as {unseen[0]}. They are fitted from weights alone."
    widest = max(max(projection.weight.shape) for projection in projections)
    batches = calibration.fitting.batches
    trigrams = {
        trigram
        for batch in batches
        if not batch.images
        for ids in batch.inputs["input_ids"].tolist()
        for trigram in zip(ids, ids[1:], ids[2:], strict=False)
    }
    if (distinct := len(trigrams) + sum(batch.tokens for batch in batches if batch.images)) < widest:
        yield (
            f"Too little calibration data: about {distinct} tokens that are not repeats, for layers "
            f"{widest} channels wide. More varied --data will give a better model."
        )


def _patterns(given: str | Iterable[str] | None) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given or ())


def _cache_folder(cache: str | os.PathLike[str] | None) -> Path | None:
    if cache is None:
        return None
    try:
        Path(cache).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"--cache {cache} cannot be used: {error.strerror}.") from None
    return Path(cache)
