"""`structsurgeon export`: a dense checkpoint or an ONNX file, which need nothing of ours."""

from collections.abc import Sequence
from pathlib import Path

from ..checkpoint.folder import claimed
from ..checkpoint.loader import unmark_converted
from ..checkpoint.save import report_to_extend, save_checkpoint
from ..checkpoint.side_files import find_side_files, model_to_save_again
from ..checkpoint.size import size_of
from ..errors import UserError, require_choice
from ..export.onnx import needing_extra
from ..models.health import require_finite
from ..models.placement import require_device
from ..models.sentence import open_encoder
from ..models.source import Source
from ..report.schema import Report
from ..surgery.densify import densify


def export(
    checkpoint: Source, out: Path, *, overwrite: bool = False, device: str = "cpu", add_files: Sequence[str] = ()
) -> Report:
    require_device(device)
    checkpoint.require_no_adapter()
    report: Report = {**report_to_extend(checkpoint), "exported": True, "speed": None}
    with claimed(out, overwrite, int(report["bytes"]["before"]) if "bytes" in report else 0, source=checkpoint.name):
        side_files = find_side_files(checkpoint, [out], add_files)
        model = model_to_save_again(checkpoint, report).to(device)
        unmark_converted(model)
        densify(model)
        require_finite(model, f"The dense model, in {model.dtype},")
        parameters, size = size_of(model)
        report["values"] = {"before": report.get("values", {"before": parameters})["before"], "after": parameters}
        report["bytes"] = {"before": report.get("bytes", {"before": size})["before"], "after": size}
        save_checkpoint(model, checkpoint.processor(), report, out, side_files)
    return report


def export_onnx(
    checkpoint: Source,
    out: Path,
    *,
    overwrite: bool = False,
    device: str = "cpu",
    add_files: Sequence[str] = (),
    products: str = "low-bit",
    last_logits: bool = False,
) -> Report:
    require_choice("--products", products, ("low-bit", "int8"))
    if device != "cpu":
        raise UserError("--format onnx works on the CPU. Leave out --device.")
    checkpoint.require_no_adapter()
    report: Report = {**report_to_extend(checkpoint), "exported": True, "speed": None}
    with needing_extra():
        from ..export.onnx.folder import save_folder
        from ..export.onnx.interface import require_exportable
    require_exportable(checkpoint.skeleton(), checkpoint.record(), last_logits)
    with claimed(out, overwrite, int(report["bytes"]["after"]) if "bytes" in report else 0, source=checkpoint.name):
        side_files = find_side_files(checkpoint, [out], add_files)
        model = model_to_save_again(checkpoint, report)
        unmark_converted(model)
        if model.base_model is not model and open_encoder(checkpoint) is not None:  # It embeds without its head.
            model = model.base_model
        save_folder(model, checkpoint.processor(), report, out, side_files, products, last_logits)
    return report


FORMATS = {"dense": export, "onnx": export_onnx}
