"""Progress bars, on standard error."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from tqdm import tqdm

_stages: ContextVar[Mapping[str, float] | None] = ContextVar("stages", default=None)


@contextmanager
def foreseen(seconds: Mapping[str, float] | None) -> Iterator[None]:
    """`seconds` has the run's stages in order, by their labels. Their bars then show the whole run's time left too."""
    before = _stages.set(seconds)
    try:
        yield
    finally:
        _stages.reset(before)


class _Bar(tqdm):
    def __init__(self, **options: Any) -> None:
        self._stages = _stages.get() or {}  # tqdm also draws from a thread of its own, which has another context.
        super().__init__(**options)

    @property
    def format_dict(self) -> Any:
        fields, stages = dict(super().format_dict), self._stages
        if (label := fields.get("prefix", "")) not in stages:
            return fields | {"in_all": ""}
        own, *later = [*stages.values()][[*stages].index(label) :]
        left = fields["elapsed"] * (fields["total"] / fields["n"] - 1) if fields["n"] else own
        return fields | {"in_all": f", {self.format_interval(max(0, left) + sum(later))} in all"}


def progress(label: str | None, total: float) -> tqdm:
    """A bar over `total` units of work, with the time remaining. In a log file it updates twice a minute.

    It is hidden if it has no label, and in all processes of a launch but the first.
    """
    return _Bar(
        desc=label,
        total=total,
        disable=label is None or os.environ.get("RANK", "0") != "0",
        bar_format="{desc:<12}{percentage:3.0f}%|{bar:20}| {elapsed} elapsed, {remaining} left{in_all}",
        mininterval=0.2 if sys.stderr.isatty() else 30,
        smoothing=0,
    )
