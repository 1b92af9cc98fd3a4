"""Open a model that may be an ONNX export. Only an export needs the extra."""

import functools
from collections.abc import Callable
from typing import Any

from ...checkpoint.folder import REPORT
from ...checkpoint.save import read_report
from ...errors import UserError
from ...models.source import Source
from ...report.schema import Report
from . import FILES, FOLDER_VERSION, needing_extra


def export_report(source: Source) -> Report | None:
    """None unless `source` is an ONNX export."""
    report = read_report(source) if source.fetch(REPORT) and any(map(source.fetch, FILES)) else None
    if not report or "onnx" not in report:
        return None
    if report["onnx"].get("version", 1) > FOLDER_VERSION:
        raise UserError(f"{source} was exported by a newer structsurgeon. Upgrade to open it.")
    return report


def opener(source: Source, device: str) -> Callable[[], Any]:
    """What loads the model. Its imports are done by then, so that they do not count as the model's memory."""
    if not export_report(source):
        return functools.partial(source.model, device)
    if device != "cpu":
        raise UserError("An ONNX file runs on the CPU here. Leave out --device.")
    with needing_extra():
        from .runtime import Exported
    return functools.partial(Exported.of, source)
