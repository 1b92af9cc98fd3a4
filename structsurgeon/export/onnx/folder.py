"""A folder with the graph, and with all that a checkpoint has beside its weights."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from transformers import PreTrainedModel

from ...checkpoint.folder import staged, write_report
from ...checkpoint.side_files import SideFiles
from ...checkpoint.size import size_of
from ...progress import progress
from ...recipes.file import write_recipe
from ...report.card import write_card
from ...report.schema import Report, set_bytes
from ...report.screen import show_bytes
from . import FILE, FOLDER_VERSION, graph, grouped, parts
from .checks import Case, cases_of, differences, require_agreement
from .configs import GENAI_CONFIG, adapt_to_transformers_js, save_genai_config
from .runtime import Exported

_NOTABLE_DIFFERENCE = 0.1  # Quantized activations give a few hundredths.
_NOTABLE_GROWTH = 1.05


def save_folder(
    model: PreTrainedModel,
    processor: Any,
    report: Report,
    out: Path,
    side_files: SideFiles,
    products: str,
    last_logits: bool,
) -> None:
    """This uses the model up. The report gets the file's size, and how its outputs differ from the model's."""
    before, widened = size_of(model).bytes, grouped.widened_bytes(model)
    with progress("Exporting", 4) as bar, staged(out) as folder:
        model.set_attn_implementation("eager")  # It has the fewest nodes.
        cases = cases_of(model.float(), processor)
        dense_layers, in_bytes = parts.multiply_out(model), parts.has_trellis(model)
        bar.update()
        traced = graph.trace(model, processor, last_logits)
        bar.update()
        _check_trace(traced, cases, type(model).__name__, folder)
        graph.save(graph.build(traced, products), folder / FILE)
        bar.update()
        exported = Exported(folder / FILE)
        found, size = differences(exported, cases[0]), exported.stored_bytes
        report["onnx"] = {
            "version": FOLDER_VERSION,
            "last_logits": last_logits,
            "bytes": {"before": before, "after": size},
            "products": products,
            "differences": found,
            "inputs": [*exported.shapes],
            "outputs": exported.names,
            "notes": _notes(dense_layers, in_bytes, widened if size > _NOTABLE_GROWTH * before else 0, products, found),
        }
        save_genai_config(model, exported, folder)
        del exported  # It holds the file open.
        if "bytes" in report:
            set_bytes(report, report["bytes"]["before"], size)
        model.config.dtype = model.dtype
        for part in (model.config, model.generation_config if model.can_generate() else None, processor):
            if part is not None:
                part.save_pretrained(folder)
        side_files.without(GENAI_CONFIG).copy_into(folder, report)
        adapt_to_transformers_js(processor, folder)
        write_recipe(folder, report["recipe"])
        write_card(folder, report, out.resolve().name)
        write_report(folder, report)
        bar.update()


def _check_trace(traced: graph.Traced, cases: list[Case], name: str, folder: Path) -> None:
    with TemporaryDirectory(dir=folder) as scratch:
        graph.save(graph.with_float_activations(traced), Path(scratch, FILE))
        require_agreement(Exported(Path(scratch, FILE)), cases, name)


def _notes(dense_layers: int, in_bytes: bool, widened: int, products: str, found: dict[str, float]) -> list[str]:
    notes = []
    if dense_layers:
        notes.append(
            f"{dense_layers} layers are stored as dense matrices, since ONNX has no smaller form that runs them. "
            "A conversion with --runtime onnx stays small."
        )
    if products == "int8" and not in_bytes:
        notes.append("With --products int8 each weight of a matmul takes a byte. Without it the file can be smaller.")
    if in_bytes:
        notes.append(
            "ONNX Runtime cannot decode trellis codes, so each of their weights takes a byte. "
            "`convert --runtime onnx` gives a smaller file."
        )
    elif widened and products != "int8":
        notes.append(
            f"Codes of 3, 5 and 6 bits were widened without loss, which adds {show_bytes(widened)}. "
            "`convert --runtime onnx` uses none of them."
        )
    if not all(difference < _NOTABLE_DIFFERENCE for difference in found.values()):
        notes.append("Warning: rounding seldom explains so large a difference. Run `evaluate` before you deploy it.")
    return notes
