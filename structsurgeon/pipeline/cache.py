"""A conversion's work in progress, on disk: what lets it resume, and lets several processes share it."""

import json
import logging
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..checkpoint.folder import digest, remove_if_empty, write_tensors, writing
from ..errors import UserError, WorkLost

logger = logging.getLogger(__name__)
Result = TypeVar("Result")

# Part of every name. Raise it whenever the statistics or the fit change, so that old work is not used.
WORK_VERSION = 10


class Processes(NamedTuple):
    """Those of a launch, as Accelerate names them. They share a file system."""

    process_index: int = 0
    num_processes: int = 1
    wait_for_everyone: Callable[[], None] = lambda: None


class Cache:
    """Each file is named by a digest of all that went into it, and appears whole or not at all."""

    def __init__(self, folder: Path, reusable: Path | None = None, processes: Processes | None = None) -> None:
        """Fitted blocks and hidden states go into `folder`, samples and statistics into `reusable` if there is one."""
        self.fitted, self.reusable, self.processes = folder / "fitted", reusable or folder, processes or Processes()
        self.borders = folder / "borders"
        self.is_main_process = not self.processes.process_index
        self.files_read: set[Path] = set()
        with writing(self.reusable):
            self.reusable.mkdir(parents=True, exist_ok=True)

    def write(self, file: Path, tensors: dict[str, Tensor], notes: Any = None) -> None:
        write_tensors(file, tensors, {"notes": json.dumps(notes)}, file.with_suffix(f".{os.getpid()}.partial"))

    def read(self, file: Path) -> tuple[dict[str, Tensor], Any]:
        """The tensors are mapped from the file, so they take no memory that the system cannot reclaim."""
        self.files_read.add(file)
        try:
            with safe_open(file, "pt") as stored:
                names = stored.keys()
                return {name: stored.get_tensor(name) for name in names}, json.loads(stored.metadata()["notes"])
        except (FileNotFoundError, SafetensorError, KeyError, TypeError, ValueError):
            with writing(file.parent):
                file.unlink(missing_ok=True)
            raise WorkLost(f"{file} was missing or damaged.") from None

    def remaking_what_is_lost(self, stages: Callable[[], Result]) -> Result:
        """Each try goes on from the files that are there, as a new run would. Several processes cannot turn back."""
        losses = set[str]()
        while True:
            try:
                return stages()
            except WorkLost as lost:
                if str(lost) in losses or self.processes.num_processes > 1:
                    raise UserError(f"{lost} Run the same command again, to make it anew.") from None
                logger.warning("%s It is made again.", lost)
                losses.add(str(lost))
                self.files_read.clear()

    def memoized(self, origin: str, key: Any, compute: Callable[[], Tensor]) -> Tensor:
        """Computed once, by the main process, so that all get the same."""
        file = self.reusable / f"samples-{digest(origin, key)}.safetensors"
        if self.is_main_process and not file.exists():
            self.write(file, {"samples": compute()})
        self.processes.wait_for_everyone()
        return self.read(file)[0]["samples"].clone()

    def discard(self, folder: Path) -> None:
        shutil.rmtree(folder, ignore_errors=True)
        remove_if_empty(folder.parent)

    def discard_fitted(self) -> None:
        for file in self.files_read:
            if file.parent == self.fitted:
                file.unlink(missing_ok=True)
        remove_if_empty(self.fitted)
