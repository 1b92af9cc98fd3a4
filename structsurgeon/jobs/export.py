"""`structsurgeon export`: a dense checkpoint that needs nothing of ours."""

from pathlib import Path
from typing import Any

from ..checkpoint.folder import require_writable
from ..checkpoint.loader import unmark_converted
from ..checkpoint.save import read_report, save_checkpoint
from ..checkpoint.size import size_of
from ..checkpoint.source import Source
from ..surgery.densify import densify
from .placement import require_device


def export(checkpoint: Source, out: Path, *, overwrite: bool = False, device: str = "cpu") -> dict[str, Any]:
    require_device(device)
    checkpoint.record()
    report = read_report(checkpoint)
    require_writable(out, overwrite, (report or {}).get("bytes", {}).get("before", 0), source=checkpoint.name)
    model = checkpoint.model(device)
    record = unmark_converted(model)
    densify(model)
    size = size_of(model)
    report = {**(report or record), "exported": True, "speed": None}
    for name, after in size._asdict().items():
        report[name] = {"before": report.get(name, {}).get("before", after), "after": after}
    save_checkpoint(model, checkpoint.processor(), report, out)
    return report
