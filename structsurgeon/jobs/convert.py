"""Convert a loaded model in place: plan, calibrate, fit, measure, swap."""

import dataclasses
import functools
import logging
import os
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from ..checkpoint.loader import mark_converted
from ..checkpoint.source import Source, require_unconverted
from ..data.calibration import Calibration, prepare
from ..data.corpus import Corpus
from ..data.reading import Data, characters_for, read_corpus
from ..data.tasks import CausalTask
from ..errors import UserError
from ..fitting.statistics import Statistics
from ..linalg import quick_products
from ..recipe import Recipe
from ..recipe_file import read_recipe
from ..surgery.insertion import insert, inserted
from ..surgery.plan import make_plan
from ..surgery.sites import plan_insertions
from ..surgery.swap import swap, swapped
from ..surgery.walk import Projection, enclosing_block
from .accounts import account_insertions, account_layers
from .bench import compare_speed
from .calibrate import batches_digest, calibrate
from .fit import Fitter
from .placement import Placement, borrowed, brought
from .quality import UNMEASURED, compare_quality, compare_samples, quality_warnings
from .scores import Variant
from .workshop import WORK_VERSION, Workshop, digest

logger = logging.getLogger(__name__)

_IN_PYTHON = "(given in Python)"
_NO_DATA = "With no --data this model is fitted from its weights alone, which costs much more quality."


def convert(
    model: PreTrainedModel,
    mixer: str | None = None,
    *,
    core: str | None = None,
    keep: float | None = None,
    depth: int | None = None,
    targets: str | Iterable[str] | None = None,
    exclude: str | Iterable[str] | None = None,
    insert: str | None = None,
    data: Data | None = None,
    eval_data: Data | None = None,
    tokenizer: Any = None,
    effort: str | None = None,
    seed: int | None = None,
    patch: str | os.PathLike[str] | None = None,
    cache: str | os.PathLike[str] | None = None,
) -> dict[str, Any]:
    """Replace the model's projections with structured layers, in place, and return the report.

    The arguments are the options of `structsurgeon convert`, with the same defaults. `data` and `eval_data` are a
    path, a Hub data set's name, or a list of texts or conversations. `tokenizer`, which may be a processor, defaults
    to the one saved with the model. After an error the model is as it was.

    Raises:
        UserError: an argument, the model or the data cannot be used.
    """
    if not isinstance(model, PreTrainedModel):
        raise UserError(f"convert takes a transformers model, not a {type(model).__name__}.")
    given = {"data": data, "eval_data": eval_data}
    paths = {name: os.fspath(value) for name, value in given.items() if isinstance(value, str | os.PathLike)}
    lists = {name: value for name, value in given.items() if value is not None and name not in paths}
    choices = {"mixer": mixer, "core": core, "keep": keep, "depth": depth, "insert": insert, "effort": effort}
    recipe = read_recipe(None if patch is None else os.fspath(patch)).overridden(
        **choices,
        **paths,
        **dict.fromkeys(lists, _IN_PYTHON),
        targets=_patterns(targets),
        exclude=_patterns(exclude),
        seed=seed,
    )
    if recipe.dtype not in ("auto", str(model.dtype).removeprefix("torch.")):
        raise UserError(f"The recipe is for a model in {recipe.dtype}, and this one is loaded in {model.dtype}.")
    limit = characters_needed(recipe)
    unnamed: dict[str, Any] = dict.fromkeys(lists)
    read = dataclasses.replace(recipe, **unnamed).read(limit)
    corpora = [
        read_corpus(lists[name], limit=limit) if name in lists else r for name, r in zip(given, read, strict=True)
    ]
    if tokenizer is None and model.name_or_path:
        tokenizer = Source(model.name_or_path, recipe.revision).processor()
    with tempfile.TemporaryDirectory(prefix="structsurgeon-") as scratch:
        workshop = Workshop(Path(cache or scratch))
        report = convert_model(model, recipe, tokenizer, corpora[0], corpora[1], workshop, Placement())
        assert report is not None
        for layer in () if recipe.insert else report["layers"]:  # They are mapped from files that now go.
            for tensor in model.get_submodule(layer["name"]).state_dict(keep_vars=True).values():
                with torch.inference_mode(False):
                    tensor.data = tensor.data.clone()
        workshop.discard_fitted()
    return report


def characters_needed(recipe: Recipe) -> int:
    return characters_for(recipe.spending.tokens)


def convert_model(
    model: PreTrainedModel,
    recipe: Recipe,
    processor: Any,
    data: Corpus | None,
    eval_data: Corpus | None,
    workshop: Workshop,
    placement: Placement,
) -> dict[str, Any] | None:
    """The report. In all processes of a team but the first it is None, and the model stays as it is."""
    start = time.monotonic()
    require_unconverted(model.config)
    if any(parameter.is_meta for parameter in model.parameters()):
        raise UserError("Some of the model's weights are offloaded. `structsurgeon convert --stream` needs no room.")
    batches = functools.partial(prepare, model, processor, data, eval_data, recipe.spending.tokens)
    with torch.inference_mode(False), torch.random.fork_rng():
        torch.manual_seed(recipe.seed)
        if not recipe.insert:
            report = _replace(model, recipe, batches, workshop, placement)
        else:
            report = None if workshop.team.rank else _insert(model, recipe, batches, placement)
    if report is None:
        return None
    report["warnings"] += quality_warnings(report["quality"], [layer["error"] for layer in report["layers"]])
    report["source_card"] = Source(report["source"], recipe.revision).card_metadata() if report["source"] else {}
    report["seconds"] = round(time.monotonic() - start, 1)
    mark_converted(model, report, processor)
    return report


def _replace(
    model: PreTrainedModel,
    recipe: Recipe,
    batches: Callable[..., Calibration],
    workshop: Workshop,
    placement: Placement,
) -> dict[str, Any] | None:
    plan = make_plan(model, recipe)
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
        task, fitting, _ = calibration = batches(remember=functools.partial(workshop.remember, origin))
        if fitting is None:
            logger.warning(_NO_DATA)
        seen = digest(origin, fitting and batches_digest(fitting.batches))
        statistics = Statistics(workshop.kept / f"statistics-{seen}")

        def observe(own: list[Projection]) -> None:
            torch.manual_seed(recipe.seed)
            if task is not None and fitting is not None:
                calibrate(model, own, task, fitting.batches, statistics)

        fit = Fitter(statistics, workshop, placement, dtypes).fit(plan.targets, digest(seen, recipe), observe)
    if workshop.team.rank:
        return None
    for projection in projections:
        fit.layers[projection.name].to(projection.weight.device)
    warnings = list(_data_warnings(projections, calibration, statistics))
    measured = _measure(model, fit.layers, functools.partial(swapped, model, fit.layers), calibration, placement)
    report = account_layers(model, plan, fit.layers, recipe)
    for entry in report["layers"]:
        entry["error"] = fit.errors[entry["name"]]
    swap(model, fit.layers)
    return {**report, **measured, "mixer_contribution": fit.contribution, "warnings": warnings}


def _insert(
    model: PreTrainedModel, recipe: Recipe, batches: Callable[..., Calibration], placement: Placement
) -> dict[str, Any]:
    sites = plan_insertions(model, recipe)
    with borrowed(model, placement):
        calibration = batches(fitting=False)
    change = functools.partial(inserted, model, sites.insertions)
    measured = _measure(model, sites.insertions, change, calibration, placement)
    report = account_insertions(model, sites, recipe)
    for entry in report["layers"]:
        entry["error"] = 0.0
    insert(model, sites.insertions)
    return {**report, **measured, "mixer_contribution": None, "warnings": []}


def _measure(
    model: PreTrainedModel,
    parts: Mapping[str, nn.Module],
    converted: Variant,
    calibration: Calibration,
    placement: Placement,
) -> dict[str, Any]:
    """`parts` are already rounded to their saved dtype, so what is measured is what will be saved."""
    task, fitting, held_out = calibration
    fitted_on = {"calibration": None if fitting is None else {"data": fitting.name, "tokens": fitting.tokens}}
    if task is None or held_out is None:
        return {**fitted_on, "quality": dict(UNMEASURED), "samples": None, "speed": None}
    original = functools.partial(nullcontext, model)
    outside = [part for name, part in parts.items() if not (placement.stream and enclosing_block(model, name))]
    tensors = [tensor for part in outside for tensor in (*part.parameters(), *part.buffers())]
    with borrowed(model, placement), brought(tensors, placement):
        return {
            **fitted_on,
            "quality": compare_quality(original, converted, task, held_out),
            "samples": compare_samples(original, converted, task) if isinstance(task, CausalTask) else None,
            "speed": None if placement.stream else compare_speed(original, converted, task, rounds=3),
        }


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


def _patterns(given: str | Iterable[str] | None) -> tuple[str, ...] | None:
    return (given,) if isinstance(given, str) else None if given is None else tuple(given)
