"""A checkpoint folder: weights, tokenizer, recipe, report and card."""

import json
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

from ..errors import UserError, explained
from ..models.precision import in_stored_precision
from ..models.source import Source
from ..recipes.file import write_recipe
from ..report.card import write_card
from ..report.schema import REPORT_VERSION, Report, set_bytes
from ..report.screen import has_types, summarize
from .folder import ADAPTER, REPORT, staged, write_report
from .side_files import SideFiles
from .stub import stub_files


def save_checkpoint(
    model: PreTrainedModel,
    processor: Any,
    report: Report,
    out: Path,
    side_files: SideFiles | None = None,
    adapter: Path | None = None,
    *,
    stub: bool = False,
) -> None:
    """`adapter` is a folder to copy in."""
    with staged(out) as folder, in_stored_precision(model):
        model.save_pretrained(folder, max_shard_size="4GB")
        if processor is not None:
            processor.save_pretrained(folder)
        if side_files is not None:
            side_files.copy_into(folder, report)
        if adapter is not None:
            shutil.copytree(adapter, folder / ADAPTER, dirs_exist_ok=True)
        for name, text in stub_files(folder).items() if stub else ():
            (folder / name).write_text(text, encoding="utf-8")
        write_records(folder, report, out, folder.glob("model*.safetensors"))


def write_records(folder: Path, report: Report, out: Path, weights: Iterable[Path]) -> None:
    """The recipe, the card and the report, which gets the true size of the weight files."""
    if "bytes" in report:
        stored, size = sum(file.stat().st_size for file in weights), report["recipe"].get("size")
        set_bytes(report, report["bytes"]["before"], stored)
        if size and not 0.98 * size <= stored <= size and not report.keys() & {"exported", "training"}:
            cause = " No larger type fits in the rest." if has_types(report) else " No row takes more than 8 bits."
            said = f"The weight files take {stored:,} bytes, for a --size of {size:,}."
            report["warnings"].append(said + cause * (stored < size))
    write_recipe(folder, report["recipe"])
    write_card(folder, report, out.resolve().name)
    write_report(folder, report)


def read_report(checkpoint: Source) -> Report | None:
    """None for a checkpoint that `save_pretrained` wrote, which has no report."""
    if (file := checkpoint.fetch(REPORT)) is None:
        return None
    errors = ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError
    advice = f"{file} is damaged, or another tool's. Move it away to go on without a report"
    with explained(advice, *errors, cause=repr):
        report = json.loads(file.read_text(encoding="utf-8-sig"))
        if report.get("report_version", REPORT_VERSION) > REPORT_VERSION:
            raise UserError(f"{file} has version {report['report_version']}. Upgrade structsurgeon.")
        _ = report["source"], report["recipe"].keys(), "layers" in report and summarize(report)
        _ = report.get("source_card", {}).keys(), report.get("digests", {}).keys()
    return report


def report_to_extend(checkpoint: Source) -> Report:
    """The checkpoint's report, or else as much of one as its config holds."""
    record = checkpoint.record()
    return read_report(checkpoint) or {"source": record["source"], "recipe": record["recipe"]}
