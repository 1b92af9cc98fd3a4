"""`structsurgeon convert`: from a model's name to a finished checkpoint folder."""

import logging
from pathlib import Path
from typing import Any

from ..checkpoint.card import model_card
from ..checkpoint.folder import require_writable, staged, write_report
from ..checkpoint.size import stored_bytes
from ..checkpoint.source import load_model, load_processor, require_device, tokenizer_of
from ..data.text import read_corpus
from ..recipe import Recipe
from .convert import convert_model
from .inspect import inspect

logger = logging.getLogger(__name__)


def default_folder(source: str, recipe: Recipe) -> Path:
    return Path(f"{Path(source).resolve().name}-{recipe.mixer}")


def convert_to_folder(
    source: str,
    recipe: Recipe,
    out: Path,
    *,
    data: str | None = None,
    eval_data: str | None = None,
    overwrite: bool = False,
    device: str = "cpu",
    cache: str | None = None,
) -> dict[str, Any]:
    """Everything that can be refused is refused before the weights are read."""
    require_device(device)
    corpora = [None if path is None else read_corpus(path) for path in (data, eval_data)]
    require_writable(out, overwrite, inspect(source, recipe)["bytes"]["after"])
    processor = load_processor(source)
    if processor is None:
        logger.warning("No tokenizer or processor could be loaded for %s, so the checkpoint will have none.", source)
    model = load_model(source, device)
    report = convert_model(model, recipe, tokenizer_of(processor), *corpora, cache=cache)
    with staged(out) as folder:
        model.save_pretrained(folder)
        if processor is not None:
            processor.save_pretrained(folder)
        report["bytes"]["after"] = stored_bytes(folder)
        (folder / "README.md").write_text(model_card(report, type(model).__name__, out), encoding="utf-8")
        write_report(folder, report)
    return report
