"""Which files of a folder are its data."""

import json
import logging
import os
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from pathlib import Path

from ...errors import UserError, explained
from ..corpus import AUDIO, IMAGE
from . import conll
from .files import ARCHIVES, suffix
from .tables import TABLES

logger = logging.getLogger(__name__)

KINDS = {
    **dict.fromkeys((".jpg", ".jpeg", ".png", ".bmp", ".webp", ".gif", ".tif", ".tiff"), IMAGE),
    **dict.fromkeys((".wav", ".flac", ".mp3", ".ogg", ".opus", ".aiff"), AUDIO),
    **dict.fromkeys((".txt", ".md", ".raw", *conll.SUFFIXES), "text"),
    **dict.fromkeys(TABLES, "table"),
}
_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("test", "testing"), "test"),
    **dict.fromkeys(("dev", "val", "valid", "validation"), "validation"),
}
_NO_DATA = re.compile(
    r"\..*|__MACOSX|(README|LICEN[CS]E)([._-].*)?|Thumbs\.db|desktop\.ini|dataset_(dict|infos?)\.json"
    r"|(?i:readme\.(md|txt))|~\$.*|_SUCCESS"  # The last two are Office's locks and Spark's mark.
)


def is_media(file: Path) -> bool:
    return KINDS.get(suffix(file)) in (IMAGE, AUDIO)


def is_metadata(file: Path) -> bool:
    return file.name.lower().startswith("metadata.") and suffix(file) in TABLES


def files_in_split(folder: Path, name: str, split: str | None) -> tuple[list[Path], str | None]:
    """Each file once. With no split given, it is `train` if all the data is in splits, and there are others."""
    with explained(f"Cannot read the folder {name}", OSError, ValueError, KeyError, TypeError):
        splits = dict(_walk(folder, split))
    data = [file for file in splits if suffix(file) in KINDS and not is_metadata(file)] or splits
    present = {splits[file] for file in data}
    if split is None and len(named := sorted(filter(None, present))) > 1:
        split = "train" if "train" in present and None not in present else None
        read = "so only train is" if split else "and all are"
        logger.warning("%s has the splits %s, %s read. --split chooses another.", name, named, read)
    wanted = split and _SPLITS.get(split.lower(), split)
    if wanted and wanted not in present:
        raise UserError(f"No file or folder in {name} is named for the split {split!r}.")
    chosen = [file for file, found in splits.items() if wanted in (None, found) or (not found and is_metadata(file))]
    # Of a file's several names the last stays, and so the links go first.
    ordered = sorted(chosen, key=lambda file: (os.path.realpath(file) == str(file), file))
    return sorted({_identity(file): file for file in ordered}.values()), split


def commonest(files: list[Path], name: str) -> tuple[list[Path], list[Path], set[Path]]:
    """The files of the commonest kind and, for images and sounds, the tables and the texts that describe them."""
    captions = {file.with_suffix(".txt") for file in files if is_media(file)}.intersection(files)
    has_media = any(map(is_media, files))
    forms = {
        file: suffix(file) if KINDS[suffix(file)] == "table" else KINDS[suffix(file)]
        for file in files
        if suffix(file) in KINDS and file not in captions and not (has_media and is_metadata(file))
    } or {file: "text" for file in files if not file.name.lower().endswith(ARCHIVES)}
    if not forms:
        raise UserError(
            f"{name} holds no texts, tables, images or sounds." + " Give an archive by itself." * bool(files)
        )
    counts = Counter(forms.values())
    form = max(counts, key=lambda each: (counts[each], each in (IMAGE, AUDIO), each != ".json"))
    chosen = [file for file in forms if forms[file] == form]
    metadata = [file for file in files if form in (IMAGE, AUDIO) and is_metadata(file)]
    if others := sorted({*files} - {*chosen, *metadata, *(captions if form in (IMAGE, AUDIO) else ())}):
        message = "%s is read for its %s files. %d others are not, such as %s."
        logger.warning(message, name, form, len(others), others[0].name)
    return chosen, metadata, captions


def _walk(top: Path, asked: str | None) -> Iterator[tuple[Path, str | None]]:
    """The files, with their splits. A link is followed unless it leads up, or to what the same split already has."""

    def named(words: Iterable[str]) -> str | None:
        return next(filter(None, (_SPLITS.get(word.lower(), word if word == asked else None) for word in words)), None)

    pending: deque[tuple[Path, str | None]] = deque([(top, None)])
    seen = set()
    while pending:
        folder, split = pending.popleft()
        real = folder.resolve()
        if (real, split) in seen or (folder != top and top.is_relative_to(real)):
            continue
        seen.add((real, split))
        holds_splits = (folder / "dataset_dict.json").exists()
        for path in _entries(folder):
            if path.is_dir():
                own = named([path.name]) or (path.name if holds_splits else None)
                (pending.append if path.is_symlink() else pending.appendleft)((path, split or own))
            elif path.is_file() or not path.exists():  # Reading a broken link says so; reading a pipe would hang.
                yield path, split or (None if is_media(path) else named(re.split(r"[._-]", path.name)))


def _entries(folder: Path) -> list[Path]:
    """`Dataset.save_to_disk` lists its shards, and `map` leaves its caches beside them."""
    if (folder / "dataset_info.json").exists() and (state := folder / "state.json").exists():
        return [folder / shard["filename"] for shard in json.loads(state.read_bytes())["_data_files"]]
    return sorted(path for path in folder.iterdir() if not _NO_DATA.fullmatch(path.name))


def _identity(file: Path) -> object:
    return (status.st_dev, status.st_ino) if file.exists() and (status := file.stat()).st_ino else file
