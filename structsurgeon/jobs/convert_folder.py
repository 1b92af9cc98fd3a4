"""`structsurgeon convert`: from a model's name to a finished checkpoint folder."""

import logging
import math
from pathlib import Path
from typing import Any

from ..checkpoint.folder import require_writable
from ..checkpoint.save import save_checkpoint
from ..checkpoint.source import load_model_and_leftovers, load_processor, require_device, source_bytes
from ..data.corpus import read_corpus
from ..data.table import Columns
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
    columns: Columns | None = None,
    overwrite: bool = False,
    device: str = "cpu",
    cache: str | None = None,
) -> dict[str, Any]:
    """Everything that can be refused is refused before the weights are read."""
    require_device(device)
    corpora = [None if path is None else read_corpus(path, columns) for path in (data, eval_data)]
    require_writable(out, overwrite, inspect(source, recipe)["bytes"]["after"])
    processor = load_processor(source)
    if processor is None:
        logger.warning("No tokenizer or processor could be loaded for %s, so the checkpoint will have none.", source)
    model, leftovers = load_model_and_leftovers(source, device)
    report = convert_model(model, recipe, processor, *corpora, cache=cache)
    if leftovers:
        report["warnings"].append(
            f"{type(model).__name__} does not use {len(leftovers)} of the original's tensors, such as "
            f"{leftovers[0]}, so the checkpoint leaves them out."
        )
    # Neither unused tensors in the original's files nor a wider dtype in memory may count as a saving.
    report["bytes"]["before"] = min(report["bytes"]["before"], source_bytes(source) or math.inf)
    save_checkpoint(model, processor, report, out)
    return report
