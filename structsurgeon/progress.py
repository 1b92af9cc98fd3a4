"""Progress bars, on standard error."""

import os
import sys

from tqdm import tqdm


def progress(label: str | None, total: float) -> tqdm:
    """A bar over `total` units of work, with the time remaining. In a log file it updates twice a minute.

    It is hidden if it has no label, and in all processes of a launch but the first.
    """
    return tqdm(
        desc=label,
        total=total,
        disable=label is None or os.environ.get("RANK", "0") != "0",
        bar_format="{desc:<12}{percentage:3.0f}%|{bar:30}| {elapsed} elapsed, {remaining} left",
        mininterval=0.2 if sys.stderr.isatty() else 30,
        smoothing=0,
    )
