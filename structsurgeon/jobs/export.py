"""`structsurgeon export`: a dense checkpoint that needs nothing of ours."""

from pathlib import Path
from typing import Any

from ..checkpoint.folder import require_writable
from ..checkpoint.loader import unmark_converted
from ..checkpoint.save import report_to_extend, save_checkpoint
from ..checkpoint.size import size_of
from ..checkpoint.source import Source
from ..surgery.densify import densify
from .placement import require_device


def export(checkpoint: Source, out: Path, *, overwrite: bool = False, device: str = "cpu") -> dict[str, Any]:
    require_device(device)
    report: dict[str, Any] = {**report_to_extend(checkpoint), "exported": True, "speed": None}
    require_writable(out, overwrite, report.get("bytes", {}).get("before", 0), source=checkpoint.name)
    model = checkpoint.model(device)
    unmark_converted(model)
    densify(model)
    size = size_of(model)
    for name, after in size._asdict().items():
        report[name] = {"before": report.get(name, {}).get("before", after), "after": after}
    save_checkpoint(model, checkpoint.processor(), report, out)
    return report
