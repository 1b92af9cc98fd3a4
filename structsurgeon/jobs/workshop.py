"""A conversion's work in progress, on disk: what lets it resume, and lets several processes share it."""

import hashlib
import json
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..checkpoint.folder import write_tensors, writing
from ..errors import UserError

# Part of every name. Raise it whenever the statistics or the fit change, so that old work is not used.
WORK_VERSION = 3


class Team(NamedTuple):
    """The processes of a launch. They share a file system."""

    rank: int = 0
    size: int = 1
    meet: Callable[[], None] = lambda: None


class Workshop:
    """Each file is named by a digest of all that went into it, and appears whole or not at all."""

    def __init__(self, folder: Path, cache: Path | None = None, team: Team | None = None) -> None:
        self.fitted, self.kept, self.team = folder / "fitted", cache or folder, team or Team()
        self._read: set[Path] = set()
        with writing(self.kept):
            self.kept.mkdir(parents=True, exist_ok=True)

    def write(self, file: Path, tensors: dict[str, Tensor], notes: Any = None) -> None:
        write_tensors(file, tensors, {"notes": json.dumps(notes)}, file.with_suffix(f".{os.getpid()}.partial"))

    def read(self, file: Path) -> tuple[dict[str, Tensor], Any]:
        """The tensors are mapped from the file, so they take no memory that the system cannot reclaim."""
        self._read.add(file)
        try:
            with safe_open(file, "pt") as stored:
                names = stored.keys()
                return {name: stored.get_tensor(name) for name in names}, json.loads(stored.metadata()["notes"])
        except SafetensorError:
            raise UserError(f"{file} is damaged. Delete it, and run again.") from None

    def remember(self, origin: str, key: Any, draw: Callable[[], Tensor]) -> Tensor:
        file = self.kept / f"samples-{digest(origin, key)}.safetensors"
        if not self.team.rank and not file.exists():
            self.write(file, {"samples": draw()})
        self.team.meet()
        return self.read(file)[0]["samples"].clone()

    def discard_fitted(self) -> None:
        for file in self._read:
            if file.parent == self.fitted:
                file.unlink(missing_ok=True)
        with suppress(OSError):
            self.fitted.rmdir()


def digest(*choices: Any, tensors: Iterable[Tensor] = ()) -> str:
    hashed = hashlib.sha256(repr(choices).encode())
    for tensor in tensors:
        hashed.update(tensor.detach().cpu().flatten().view(torch.uint8).numpy().data)
    return hashed.hexdigest()[:16]
