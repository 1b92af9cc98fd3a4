"""Convert a loaded model in place, by replacement or by insertion."""

import dataclasses
import functools
import os
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel

from ..checkpoint.loader import mark_converted
from ..checkpoint.source import Source, require_unconverted
from ..data.calibration import Calibration, prepare
from ..data.corpus import Corpus
from ..data.reading import Data, characters_for, read_corpus
from ..errors import UserError
from ..recipe import Recipe
from ..recipe_file import read_recipe
from ..surgery.insertion import insert, inserted
from ..surgery.sites import plan_insertions
from .accounts import account_insertions
from .measure import measure
from .placement import Placement, borrowed
from .quality import quality_warnings
from .replace import replace
from .search import Limit
from .workshop import Workshop

_IN_PYTHON = "(given in Python)"


def convert(
    model: PreTrainedModel,
    mixer: str | None = None,
    *,
    core: str | None = None,
    keep: float | None = None,
    max_perplexity_ratio: float | None = None,
    max_accuracy_drop: float | None = None,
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
    limit = Limit.given(max_perplexity_ratio, max_accuracy_drop, recipe, keep)
    length = characters_needed(recipe)
    unnamed: dict[str, Any] = dict.fromkeys(lists)
    read = dataclasses.replace(recipe, **unnamed).read(length)
    corpora = [
        read_corpus(lists[name], limit=length) if name in lists else r for name, r in zip(given, read, strict=True)
    ]
    if tokenizer is None and model.name_or_path:
        tokenizer = Source(model.name_or_path, recipe.revision).processor()
    with tempfile.TemporaryDirectory(prefix="structsurgeon-") as scratch:
        workshop = Workshop(Path(cache or scratch))
        report = convert_model(model, recipe, tokenizer, corpora[0], corpora[1], workshop, Placement(), limit)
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
    limit: Limit | None = None,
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
            report = replace(model, recipe, batches, workshop, placement, limit)
        else:
            report = None if workshop.team.rank else _insert(model, recipe, batches, placement)
    if report is None:
        return None
    report["warnings"] += quality_warnings(report["quality"], [layer["error"] for layer in report["layers"]])
    report["source_card"] = Source(report["source"], recipe.revision).card_metadata() if report["source"] else {}
    report["seconds"] = round(time.monotonic() - start, 1)
    mark_converted(model, report, processor)
    return report


def _insert(
    model: PreTrainedModel, recipe: Recipe, batches: Callable[..., Calibration], placement: Placement
) -> dict[str, Any]:
    sites = plan_insertions(model, recipe)
    with borrowed(model, placement):
        calibration = batches(fitting=False)
    change = functools.partial(inserted, model, sites.insertions)
    measured = measure(model, sites.insertions, change, calibration, placement)
    report = account_insertions(model, sites, recipe)
    for entry in report["layers"]:
        entry["error"] = 0.0
    insert(model, sites.insertions)
    return {**report, **measured, "mixer_contribution": None, "warnings": []}


def _patterns(given: str | Iterable[str] | None) -> tuple[str, ...] | None:
    return (given,) if isinstance(given, str) else None if given is None else tuple(given)
