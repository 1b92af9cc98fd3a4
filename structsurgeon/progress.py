"""Progress bars, on standard error."""

import sys

from tqdm import tqdm


def progress(label: str, total: float) -> tqdm:
    """A bar over `total` units of work, with the time remaining. In a log file it updates twice a minute."""
    return tqdm(
        desc=label,
        total=total,
        bar_format="{desc:<12}{percentage:3.0f}%|{bar:30}| {elapsed} elapsed, {remaining} left",
        mininterval=0.2 if sys.stderr.isatty() else 30,
        smoothing=0,
    )
