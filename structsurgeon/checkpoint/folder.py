"""Write an output folder so that it is either whole or plainly not a checkpoint."""

import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from ..errors import UserError
from ..report.schema import Report, to_json

REPORT = "report.json"
TRAINING, CONVERTING = ".training", ".converting"  # Unfinished runs.
_STAGING = ".unfinished-"
_CONFIG = "config.json"  # Its presence makes a folder a checkpoint, so it is removed first and written last.


def require_writable(out: Path, overwrite: bool, size: int, *, source: str | None = None) -> None:
    """Refuse now what would otherwise fail after the long work."""
    if source is not None and out.resolve() == Path(source).resolve():
        raise UserError(f"--out {out} is the model that is being read. Choose another folder.")
    if out.exists() and not out.is_dir():
        raise UserError(f"--out {out} is a file, not a folder.")
    ours = (TRAINING, CONVERTING, _STAGING)
    if out.is_dir() and (names := sorted(path.name for path in out.iterdir() if not path.name.startswith(ours))):
        if not written_by_us(out):
            raise UserError(f"--out {out} holds other files, such as {names[0]}. Choose a new or empty folder.")
        if not overwrite:
            raise UserError(f"--out {out} already holds a checkpoint. Pass --overwrite to replace it.")
        for name, digest in json.loads((out / REPORT).read_bytes()).get("digests", {}).items():
            if name in names and _file_digest(out / name) != digest:
                raise UserError(f"{out / name} was edited, and --overwrite would lose that. Move it away first.")
    nearest = next(folder for folder in (out, *out.absolute().parents) if folder.exists())
    with writing(out), tempfile.TemporaryFile(dir=nearest):
        require_space(nearest, size, "the checkpoint")


def require_space(folder: Path, size: int, purpose: str) -> None:
    if (free := shutil.disk_usage(folder).free) < size:
        raise UserError(f"{folder} has {free / 1e9:.1f} GB free, and {purpose} needs {size / 1e9:.1f} GB.")


@contextmanager
def staged(out: Path) -> Iterator[Path]:
    """A scratch folder whose files move to `out` on success, in place of those of an earlier checkpoint."""
    with writing(out):
        out.mkdir(parents=True, exist_ok=True)
        for stale in out.glob(f"{_STAGING}*"):  # Left by a run that was killed.
            shutil.rmtree(stale)
        with tempfile.TemporaryDirectory(prefix=_STAGING, dir=out) as name:
            yield Path(name)
            old = written_by_us(out)
            new = sorted(_files_in(Path(name)), key=_arrival)
            if clashes := [file for file in new if file not in old and (out / file).exists()]:
                raise UserError(f"--out {out} holds a {clashes[0]} that structsurgeon did not write.")
            for file in sorted(old, key=_arrival, reverse=True):
                (out / file).unlink()
            for file in new:
                (out / file).parent.mkdir(exist_ok=True)
                Path(name, file).rename(out / file)


def write_report(folder: Path, report: Report) -> None:
    """Write the report last: it lists the folder's files, which is how --overwrite knows what is ours."""
    report["files"] = sorted({*_files_in(folder), REPORT})
    report["digests"] = {
        name: _file_digest(folder / name) for name in report["files"] if name.endswith((".md", ".yaml"))
    }
    (folder / REPORT).write_text(to_json(report, indent=2) + "\n", encoding="utf-8")


def _file_digest(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()


def _arrival(file: str) -> int:
    """The report stands for as long as any file that it lists does."""
    return {REPORT: 0, _CONFIG: 2}.get(file, 1)


def _files_in(folder: Path) -> list[str]:
    return [file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file()]


def written_by_us(folder: Path) -> set[str]:
    try:
        report = json.loads((folder / REPORT).read_text(encoding="utf-8-sig"))
        return set(_files_in(folder)) & set(report["files"]) if "recipe" in report else set()
    except (OSError, ValueError, KeyError, TypeError):
        return set()


def write_tensors(file: Path, tensors: dict[str, Tensor], metadata: dict[str, str], scratch: Path) -> None:
    """`file` appears whole or not at all, by way of `scratch`, which lies beside it."""
    with writing(file.parent):
        file.parent.mkdir(parents=True, exist_ok=True)
        save_file({name: tensor.cpu().contiguous() for name, tensor in tensors.items()}, scratch, metadata)
        with scratch.open("rb+") as written:
            os.fsync(written.fileno())
        scratch.replace(file)


@contextmanager
def writing(out: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not (isinstance(error, OSError | SafetensorError) or "os error" in str(error)):  # As tokenizers raises it.
            raise
        raise UserError(f"Cannot write to {out}: {getattr(error, 'strerror', None) or error}.") from None


def digest(*choices: Any, tensors: Iterable[Tensor] = ()) -> str:
    hashed = hashlib.sha256(repr(choices).encode())
    for tensor in tensors:
        hashed.update(tensor.detach().cpu().flatten().view(torch.uint8).numpy().data)
    return hashed.hexdigest()[:16]
