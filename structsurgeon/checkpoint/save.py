"""A checkpoint folder: weights, tokenizer, recipe, report and card."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

from ..errors import UserError
from ..recipe_file import write_recipe
from .card import write_card
from .folder import REPORT, staged, write_report
from .size import stored_bytes
from .source import Source


def save_checkpoint(
    model: PreTrainedModel,
    processor: Any,
    report: dict[str, Any],
    out: Path,
    *,
    extras: Callable[[Path], None] | None = None,
) -> None:
    """The report gets the true size of the files. `extras` adds files."""
    with staged(out) as folder:
        model.save_pretrained(folder, max_shard_size="4GB")
        if processor is not None:
            processor.save_pretrained(folder)
        if extras is not None:
            extras(folder)
        if "bytes" in report:
            report["bytes"]["after"] = stored_bytes(folder)
        write_recipe(folder, report["recipe"])
        write_card(folder, report, out.resolve().name)
        write_report(folder, report)


def read_report(checkpoint: Source) -> dict[str, Any] | None:
    """None for a checkpoint that `save_pretrained` wrote, which has no report."""
    file = checkpoint.fetch(REPORT)
    try:
        return None if file is None else json.loads(file.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise UserError(f"{file} is damaged: {error}.") from None


def report_to_extend(checkpoint: Source) -> dict[str, Any]:
    """The checkpoint's report, or else as much of one as its config holds."""
    record = checkpoint.record()
    return read_report(checkpoint) or {key: record[key] for key in ("source", "recipe")}
