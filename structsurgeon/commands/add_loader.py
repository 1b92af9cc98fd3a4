"""`structsurgeon add-loader`: let tools that take only a name open a checkpoint."""

from pathlib import Path
from typing import Any

from ..checkpoint.folder import REPORT, edited_files, file_digest, locked, write_text, written_by_us
from ..checkpoint.save import read_report
from ..checkpoint.stub import stub_files
from ..errors import UserError
from ..models.source import Source
from ..registry import STUB
from ..report.card import CARD, model_card
from ..report.schema import to_json


def add_loader(checkpoint: Source) -> dict[str, Any]:
    """In place. The checkpoint loads as before at every moment, and a second run changes nothing."""
    folder = Path(checkpoint.name)
    if not checkpoint.is_local:
        raise UserError(f"There is no folder {checkpoint}. Download a checkpoint first, with `hf download`.")
    with locked(folder):
        checkpoint.record()
        report, own_card = read_report(checkpoint), CARD in written_by_us(folder) - {*edited_files(folder)}
        for name, text in stub_files(folder).items():
            write_text(folder / name, text)
        if report is not None:
            report["files"] = sorted({*report.get("files", ()), STUB})
            if own_card:
                write_text(folder / CARD, model_card(report, folder, folder.resolve().name))
                report.setdefault("digests", {})[CARD] = file_digest(folder / CARD)
            write_text(folder / REPORT, to_json(report, indent=2) + "\n")
    return {"checkpoint": checkpoint.name, "file": STUB}
