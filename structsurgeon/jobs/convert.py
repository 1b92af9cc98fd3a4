"""Convert a loaded model in place: plan, calibrate, fit, measure, swap."""

import functools
import logging
import os
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..checkpoint.loader import mark_converted
from ..checkpoint.source import load_processor, require_unconverted, tokenizer_of
from ..data.calibration import Calibration, prepare
from ..data.tasks import CausalTask
from ..data.text import Corpus, Data, read_corpus
from ..errors import UserError
from ..fitting.effort import EFFORTS
from ..fitting.statistics import Statistics
from ..recipe import Recipe
from ..surgery.plan import make_plan
from ..surgery.swap import swap, swapped
from ..surgery.walk import Projection
from .bench import compare_speed
from .borrow import borrowed
from .calibrate import calibrated
from .fit import fit_layers
from .inspect import account
from .quality import UNMEASURED, Variant, compare_quality, compare_samples

logger = logging.getLogger(__name__)

_RUINOUS_PERPLEXITY_RATIO, _RUINOUS_LIKENESS = 3.0, 0.6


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
    tokenizer: PreTrainedTokenizerBase | None = None,
    effort: str = "default",
    seed: int = 0,
    cache: str | os.PathLike[str] | None = None,
) -> dict[str, Any]:
    """Replace the model's projections with structured layers, in place, and return the report.

    The arguments are the options of `structsurgeon convert`. `data` and `eval_data` are a path or a list of
    texts. `tokenizer` defaults to the one saved with the model. After an error the model is as it was.

    Raises:
        UserError: an argument, the model or the data cannot be used.
    """
    if not isinstance(model, PreTrainedModel):
        raise UserError(f"convert takes a transformers model, not a {type(model).__name__}.")
    recipe = Recipe(mixer, core, keep, _patterns(targets), _patterns(exclude), effort, seed)
    corpora = [None if given is None else read_corpus(given) for given in (data, eval_data)]
    if tokenizer is None and model.name_or_path:
        tokenizer = load_processor(model.name_or_path)
    return convert_model(model, recipe, tokenizer_of(tokenizer), *corpora, cache=cache)


def convert_model(
    model: PreTrainedModel,
    recipe: Recipe,
    tokenizer: PreTrainedTokenizerBase | None,
    data: Corpus | None,
    eval_data: Corpus | None,
    *,
    cache: str | os.PathLike[str] | None,
) -> dict[str, Any]:
    start = time.monotonic()
    require_unconverted(model.config)
    if any(parameter.is_meta for parameter in model.parameters()):
        raise UserError("Some of the model's weights are not in memory. Load it without offloading.")
    plan = make_plan(model, recipe)
    projections = [target.projection for target in plan.targets]
    dtypes = {projection.name: projection.weight.dtype for projection in projections}
    cache = _cache_folder(cache)
    with borrowed(model), torch.random.fork_rng():
        torch.manual_seed(recipe.seed)
        calibration = prepare(model, tokenizer, data, eval_data, EFFORTS[recipe.effort].tokens)
        with calibrated(model, projections, calibration, recipe.seed, cache) as statistics:
            warnings = list(_data_warnings(projections, calibration, statistics))
            for warning in warnings:
                logger.warning(warning)
            fit = fit_layers(plan.targets, statistics, recipe)
        for projection in projections:  # Rounded first, so that what is measured is what will be saved.
            fit.layers[projection.name].to(dtypes[projection.name]).to(projection.weight.dtype)
        measured = _measure(lambda: nullcontext(model), functools.partial(swapped, model, fit.layers), calibration)
    for name, layer in fit.layers.items():
        layer.to(dtypes[name])
    source = model.name_or_path or None
    report = account(model, plan, fit.layers, recipe, source)
    for entry in report["layers"]:
        entry["error"] = fit.errors[entry["name"]]
    swap(model, fit.layers)
    mark_converted(model, recipe.to_json(), source)
    fitted_on = calibration.fitting
    return {
        **report,
        **measured,
        "calibration": None if fitted_on is None else {"data": fitted_on.name, "tokens": fitted_on.tokens},
        "mixer_contribution": fit.contribution,
        "warnings": [*warnings, *_quality_warnings(measured["quality"])],
        "seconds": round(time.monotonic() - start, 1),
    }


def _measure(original: Variant, converted: Variant, calibration: Calibration) -> dict[str, Any]:
    task, held_out = calibration.task, calibration.held_out
    if task is None or held_out is None:
        return {"quality": dict(UNMEASURED), "samples": None, "speed": None}
    return {
        "quality": compare_quality(original, converted, task, held_out),
        "samples": compare_samples(original, converted, task) if isinstance(task, CausalTask) else None,
        "speed": compare_speed(original, converted, rounds=3),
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
        for ids in batch.inputs["input_ids"].tolist()
        for trigram in zip(ids, ids[1:], ids[2:], strict=False)
    }
    if len(trigrams) < widest:
        yield (
            f"Too little calibration data: about {len(trigrams)} tokens that are not repeats, for layers "
            f"{widest} channels wide. More varied --data will give a better model."
        )


def _quality_warnings(quality: dict[str, Any]) -> Iterator[str]:
    if quality["metric"] is None:
        return
    ratio = quality["after"] / quality["before"]
    if not (ratio < _RUINOUS_PERPLEXITY_RATIO if quality["metric"] == "perplexity" else ratio > _RUINOUS_LIKENESS):
        yield "This model is too damaged to use without training."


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
