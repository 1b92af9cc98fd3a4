"""Write an output folder so that it is either whole or plainly not a checkpoint."""

import filecmp
import hashlib
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from ..errors import UserError, WorkLost
from ..registry import MODELFILE
from ..report.schema import Report, to_json

REPORT, ADAPTER = "report.json", "adapter"
CONFIG = "config.json"
TRAINING, CONVERTING = ".training", ".converting"  # Unfinished runs.
_STAGING, _LOCK = ".unfinished", ".structsurgeon.lock"


@contextmanager
def claimed(out: Path, overwrite: bool, size: int, *, source: str, cache: Path | None = None) -> Iterator[None]:
    """`out`, for this run alone. What would otherwise fail after the long work is refused now."""
    if out.resolve() == Path(source).resolve():
        raise UserError(f"--out {out} is the model that is being read. Choose another folder.")
    if out.exists() and not out.is_dir():
        raise UserError(f"--out {out} is a file, not a folder.")
    with ExitStack() as undo:
        with writing(out):
            for folder in reversed([each for each in (out, *out.parents) if not each.exists()]):
                undo.callback(remove_if_empty, folder)
            out.mkdir(parents=True, exist_ok=True)
        undo.enter_context(locked(out))
        _require_replaceable(out, overwrite, cache)
        require_space(out, size, "the checkpoint")
        yield


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    lock = FileLock(folder / _LOCK, timeout=0)  # The system frees it when a process dies.
    with writing(folder):
        try:
            lock.acquire()
        except Timeout:
            raise UserError(f"Another run is writing to {folder}. Wait for it, or choose another folder.") from None
    try:
        yield
    finally:
        with suppress(OSError):  # Windows removes it on release.
            (folder / _LOCK).unlink()
        lock.release()


def remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def _require_replaceable(out: Path, overwrite: bool, cache: Path | None) -> None:
    """Without the file that finishes it, what we wrote is no checkpoint but the remains of a run that was killed."""

    def is_cache(path: Path) -> bool:
        if cache is not None and cache.resolve() == out.resolve():
            return path.name.startswith(("samples-", "statistics-"))
        return cache is not None and cache.resolve().is_relative_to(path.resolve())

    if names := sorted(path.name for path in out.iterdir() if not (path.name.startswith(".") or is_cache(path))):
        ours = written_by_us(out)
        finished = [name for name in names if name == CONFIG or (name in ours and finishes(name))]
        if not ours or not ours.issuperset(finished):
            raise UserError(f"--out {out} holds other files, such as {names[0]}. Choose a new or empty folder.")
        if finished and not overwrite:
            raise UserError(f"--out {out} already holds a checkpoint. Pass --overwrite to replace it.")
        if edited := edited_files(out):
            raise UserError(f"{out / edited[0]} was edited, and --overwrite would lose that. Move it away first.")


def require_space(folder: Path, size: int, purpose: str) -> None:
    if (free := shutil.disk_usage(folder).free) < size:
        raise UserError(f"{folder} has {free / 1e9:.1f} GB free, and {purpose} needs {size / 1e9:.1f} GB.")


@contextmanager
def staged(out: Path) -> Iterator[Path]:
    """A scratch folder whose files move to `out` on success, in place of those of an earlier checkpoint."""
    with writing(out), ExitStack() as undo:
        for stale in out.glob(f"{_STAGING}*"):  # Left by a run that was killed.
            shutil.rmtree(stale)
        (folder := out / _STAGING).mkdir(parents=True)
        undo.callback(shutil.rmtree, folder, ignore_errors=True)
        yield folder
        old, new = written_by_us(out), sorted(_files_in(folder), key=_arrival)
        for file in new:
            if file not in old and (out / file).exists() and not filecmp.cmp(out / file, folder / file, shallow=False):
                advice = "Move it away, and run the same command again."
                raise UserError(f"--out {out} holds a {file} that structsurgeon did not write. {advice}")
        for file in new:
            (folder / file).chmod(folder.stat().st_mode & 0o666)  # safetensors lets only the owner read.
            _flush(folder / file)
        for file in sorted(old - {REPORT}, key=_arrival, reverse=True):
            (out / file).unlink()
            for parent in Path(file).parents[:-1]:
                remove_if_empty(out / parent)
        for file in new:
            (out / file).parent.mkdir(parents=True, exist_ok=True)
            (folder / file).replace(out / file)


def write_report(folder: Path, report: Report) -> None:
    """Write the report last: it lists the folder's files, which is how --overwrite knows what is ours."""
    report.setdefault("added_files", [])
    report["files"] = sorted({*_files_in(folder), REPORT})
    report["digests"] = {
        name: file_digest(folder / name) for name in report["files"] if name.endswith((".md", ".yaml", MODELFILE))
    }
    (folder / REPORT).write_text(to_json(report, indent=2) + "\n", encoding="utf-8")


def file_digest(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()


def _arrival(file: str) -> int:
    """The report stands for as long as any file that it lists does."""
    return 0 if file == REPORT else 1 + finishes(file)


def finishes(file: str) -> bool:
    """Such a file makes a folder a checkpoint, so it is removed first and written last."""
    return file == CONFIG or file.endswith(".gguf")


def _files_in(folder: Path) -> list[str]:
    return [file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file()]


def written_by_us(folder: Path) -> set[str]:
    return set(_files_in(folder)) & set(listed_in_report(folder, "files"))


def edited_files(folder: Path) -> list[str]:
    """The texts, such as the card and the recipe, that are not as we wrote them."""
    digests = listed_in_report(folder, "digests")
    return [name for name in sorted(written_by_us(folder) & {*digests}) if file_digest(folder / name) != digests[name]]


def listed_in_report(folder: Path, key: str) -> dict[str, Any]:
    """The files under `key` of our report, with their digests if it has any."""
    try:
        listed = our_report(folder)[key]
        return listed if isinstance(listed, dict) else dict.fromkeys(listed)
    except (KeyError, TypeError):
        return {}


def our_report(folder: Path) -> dict[str, Any]:
    """Empty where the report is missing, damaged or another tool's."""
    try:
        report = json.loads((folder / REPORT).read_text(encoding="utf-8-sig"))
    except (OSError, ValueError, RecursionError):
        return {}
    return report if isinstance(report, dict) and "recipe" in report else {}


def _flush(file: Path) -> None:
    with file.open("rb+") as written:
        os.fsync(written.fileno())


def write_tensors(file: Path, tensors: dict[str, Tensor], metadata: dict[str, str], scratch: Path) -> None:
    """`file` appears whole or not at all, by way of `scratch`, which lies beside it."""
    with writing(file.parent):
        file.parent.mkdir(parents=True, exist_ok=True)
        save_file({name: tensor.cpu().contiguous() for name, tensor in tensors.items()}, scratch, metadata)
        _flush(scratch)
        scratch.replace(file)


def write_text(file: Path, text: str) -> None:
    """Whole or not at all. A link, as into the Hub's cache, is replaced and not followed."""
    with writing(file.parent):
        (scratch := file.with_name(f".{file.name}.partial")).write_text(text, encoding="utf-8")
        _flush(scratch)
        scratch.replace(file)


@contextmanager
def writing(out: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not (isinstance(error, OSError | SafetensorError) or "os error" in str(error)):  # As tokenizers raises it.
            raise
        kind = WorkLost if isinstance(error, FileNotFoundError) else UserError
        raise kind(f"Cannot write to {out}: {getattr(error, 'strerror', None) or error}.") from None


def digest(*choices: Any, tensors: Iterable[Tensor] = ()) -> str:
    hashed = hashlib.sha256(repr(choices).encode())
    for tensor in tensors:
        hashed.update(tensor.detach().cpu().flatten().view(torch.uint8).numpy().data)
    return hashed.hexdigest()[:16]
