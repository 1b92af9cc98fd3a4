"""`structsurgeon.convert`: a loaded model, in place."""

import dataclasses
import os
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel

from ..data.calibration import tokens_for
from ..data.reading import Data, characters_for, read_corpus, read_inputs
from ..errors import UserError
from ..models.placement import Placement
from ..models.sentence import open_encoder, unwrap
from ..models.source import Source
from ..nn.linear import StructuredLinear
from ..pipeline.cache import Cache
from ..pipeline.conversion import convert_model
from ..pipeline.job import Setup
from ..pipeline.search import Limit
from ..recipes.file import read_recipe
from ..registry import RUNTIME_FORMATS
from ..report.schema import Report

_IN_PYTHON = "(given in Python)"


def convert(
    model: torch.nn.Module,
    mixer: str | None = None,
    *,
    core: str | None = None,
    keep: float | None = None,
    bits: float | None = None,
    size: int | str | None = None,
    runtime: str | None = None,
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
    calibration_tokens: int | None = None,
    sample_share: float | None = None,
    seed: int | None = None,
    patch: str | os.PathLike[str] | None = None,
    cache: str | os.PathLike[str] | None = None,
) -> Report:
    """Replace the model's projections with structured layers, in place, and return the report.

    The model is one of transformers, or a `SentenceTransformer` or `CrossEncoder` around one.
    The arguments are the options of `structsurgeon convert`, with the same defaults. `data` and `eval_data` are a
    path, a Hub data set's name, or a list of texts or conversations. `tokenizer`, which may be a processor, defaults
    to the one saved with the model. After an error the model is as it was.

    Raises:
        UserError: an argument, the model or the data cannot be used.
    """
    inner, own_tokenizer, encoder = unwrap(model)
    is_bare, model = inner is model, inner
    if not isinstance(model, PreTrainedModel):
        raise UserError(f"convert takes a transformers or sentence-transformers model, not a {type(model).__name__}.")
    given = {"data": data, "eval_data": eval_data}
    paths = {name: os.fspath(value) for name, value in given.items() if isinstance(value, str | os.PathLike)}
    lists = {name: value for name, value in given.items() if value is not None and name not in paths}
    choices = {"mixer": mixer, "core": core, "keep": keep, "bits": bits, "size": size, "depth": depth}
    recipe = read_recipe(None if patch is None else os.fspath(patch)).overridden(
        **choices,
        **paths,
        **dict.fromkeys(lists, _IN_PYTHON),
        targets=_patterns(targets),
        exclude=_patterns(exclude),
        runtime=runtime,
        insert=insert,
        effort=effort,
        calibration_tokens=calibration_tokens,
        sample_share=sample_share,
        seed=seed,
    )
    if recipe.runtime in RUNTIME_FORMATS:
        command = f"structsurgeon convert MODEL --runtime {recipe.runtime}"
        raise UserError(f"That runtime needs files of its own, and not a model in memory. Run `{command}`.")
    if recipe.dtype not in ("auto", str(model.dtype).removeprefix("torch.")):
        raise UserError(f"The recipe is for a model in {recipe.dtype}, and this one is loaded in {model.dtype}.")
    limit = Limit.given(max_perplexity_ratio, max_accuracy_drop, recipe, choices)
    length = characters_for(tokens_for(model, recipe.resolved_effort))
    unnamed: dict[str, Any] = dict.fromkeys(lists)
    read = read_inputs(dataclasses.replace(recipe, **unnamed), length)
    own, other = [
        read_corpus(lists[name], limit=length) if name in lists else r for name, r in zip(given, read, strict=True)
    ]
    tokenizer = own_tokenizer if tokenizer is None else tokenizer
    source = Source(model.name_or_path, recipe.revision)
    source.require_floats(lambda: model, download=False)
    if is_bare and model.name_or_path:
        tokenizer = source.processor() if tokenizer is None else tokenizer
        encoder = open_encoder(source) if model.base_model is model else None
    with tempfile.TemporaryDirectory(prefix="structsurgeon-") as scratch:
        work = Cache(Path(cache or scratch))
        report = convert_model(Setup(model, tokenizer, encoder, (own, other), work, Placement()), recipe, limit)
        assert report is not None
        with torch.inference_mode(False):
            for layer in (module for module in model.modules() if isinstance(module, StructuredLinear)):
                for tensor in layer.state_dict(keep_vars=True).values():  # They are mapped from files that now go.
                    tensor.data = tensor.data.clone()
        work.discard_fitted()
    return report


def _patterns(given: str | Iterable[str] | None) -> tuple[str, ...] | None:
    return (given,) if isinstance(given, str) else None if given is None else tuple(given)
