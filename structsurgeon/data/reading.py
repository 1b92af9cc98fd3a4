"""Find and read what `--data` names."""

import atexit
import itertools
import logging
import os
import re
import shutil
import tarfile
import tempfile
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from numbers import Real
from pathlib import Path
from typing import Any

from ..errors import UserError, first_line
from ..recipes.recipe import Inputs
from . import conll
from .cells import conversation
from .columns import Columns, Reading, Row, Table, read_examples
from .corpus import AUDIO, IMAGE, PAIR, Corpus, Example
from .tables import TABLES, as_cells, file_table, hub_table, open_text, streamed, suffix

logger = logging.getLogger(__name__)

Data = str | os.PathLike[str] | Iterable[Any]
Corpora = tuple[Corpus | None, Corpus | None]  # the data, and the data to measure on

SAMPLE, WHOLE = 16_000_000, 200_000_000  # The characters read to calibrate on, and the most that are ever read.
_KINDS = {
    **dict.fromkeys((".jpg", ".jpeg", ".png", ".bmp", ".webp", ".gif", ".tif", ".tiff"), IMAGE),
    **dict.fromkeys((".wav", ".flac", ".mp3", ".ogg", ".opus", ".aiff"), AUDIO),
    **dict.fromkeys((".txt", ".md", ".raw", *conll.SUFFIXES), "text"),
    **dict.fromkeys(TABLES, "table"),
}
_ARCHIVES = (".zip", ".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz")
_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("test", "testing"), "test"),
    **dict.fromkeys(("dev", "val", "valid", "validation"), "validation"),
}
_UNREADABLE = {".arrow", ".xls", ".xlsx", ".ods", ".doc", ".docx", ".pdf", ".7z", ".rar", ".m4a"}


def read_inputs(inputs: Inputs, limit: int) -> Corpora:
    columns, other = Columns.of(inputs), inputs.eval_data
    if other is None and inputs.eval_split:
        other = inputs.data
    if (inputs.data is None and inputs.split) or (
        inputs.data is other is None and (inputs.eval_split or inputs.data_config)
    ):
        raise UserError("--split, --eval-split and --data-config choose a part of --data, which is not given.")
    config = inputs.data_config if inputs.data in (other, None) else None
    return (
        None if inputs.data is None else read_corpus(inputs.data, columns, inputs.data_config, inputs.split, limit),
        None if other is None else read_corpus(other, columns, config, inputs.eval_split, SAMPLE),
    )


def characters_for(tokens: int | None) -> int:
    """How much to read for a job that uses at most `tokens`."""
    return min(WHOLE, max(SAMPLE, 16 * tokens)) if tokens else WHOLE


def read_corpus(
    data: Data, columns: Columns | None = None, config: str | None = None, split: str | None = None, limit: int = SAMPLE
) -> Corpus:
    """A path, a Hub data set, or texts or conversations. Reading stops after `limit` characters, and says so."""
    columns, folders = columns or Columns(), False
    if not isinstance(data, str | os.PathLike):
        name, reading = "the given texts", _given(data, columns)
    elif not os.path.exists(path := Path(os.path.expanduser(data))):
        if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", str(data)) or suffix(path) in {*_KINDS, *_UNREADABLE, ".zip"}:
            raise UserError(f"Cannot read {str(data)[:200]}: No such file or folder.")
        table = hub_table(str(data), config, split)
        name, reading = table.name, read_examples(table, columns)
    elif config is not None:
        raise UserError(f"--data-config is for Hub data sets, and {data} is on this machine.")
    elif path.is_dir() or path.name.lower().endswith(_ARCHIVES):
        name, folder = path.resolve().name, path.resolve() if path.is_dir() else _unpacked(path)
        files, split = _in_split(folder, name, split)
        name = name if split is None else f"{name} ({split})"
        reading, folders = _read_files(files, name, columns, limit)
    elif split is not None:
        raise UserError(f"{data} is a single file, so it has no split {split!r}.")
    else:
        name, reading = path.name, _read_file(path, columns, limit)

    rows, size = [], 0
    for example in reading.examples:
        rows.append(example)
        if not folders and (size := size + example.size) >= limit:
            logger.warning("%s is large, so only its start is read: about %s characters.", name, f"{limit:,}")
            name = f"the start of {name}"
            break
    media = reading.corpus.media
    if rows and media is None and isinstance(rows[0].media, str):
        media = AUDIO if _KINDS.get(suffix(Path(rows[0].media))) == AUDIO else IMAGE
    if not any(row.media or row.messages or row.text.strip() for row in rows):
        raise UserError(f"There is no text in {name}.")
    for trait in ("messages", "other_texts", "label", "media", "words", "tags", "answers"):
        if len({getattr(row, trait) == Example._field_defaults[trait] for row in rows}) > 1:
            what = {"other_texts": "a second text", "label": "a label", "media": "a file"}.get(trait, trait)
            raise UserError(f"The rows of {name} are not alike: only some have {what}.")
    return reading.corpus._replace(name=name, rows=rows, media=media, labels_are_folders=folders)


def _given(data: Iterable[Any], columns: Columns) -> Reading:
    """Texts, pairs, conversations, or the rows of a table."""

    def example(place: str, item: Any) -> Example:
        match item:
            case str():
                return Example(item)
            case [str(first), str(second)]:
                return Example(first, other_texts=((PAIR, second),))
            case [str(first), str(second), str() | Real() as label]:
                return Example(first, str(label), other_texts=((PAIR, second),))
            case [dict(), *_]:
                return Example(messages=conversation(item, place))
        raise UserError(f"Data must be a path, or a list of strings, pairs, conversations or dicts. {place} is none.")

    if hasattr(data, "features") and hasattr(data, "with_format"):
        return read_examples(streamed("the given texts", data), columns)
    if not isinstance(data, Iterable) or isinstance(data, Mapping) or hasattr(data, "columns"):  # These give names.
        raise UserError(f"Data must be a path, or a list of strings or of rows, and not a {type(data).__name__}.")
    items = ((f"Item {number}", item) for number, item in enumerate(data, 1))
    head = list(itertools.islice(items, 1))
    if head and isinstance(head[0][1], dict):
        rows = ((place, as_cells(item)) for place, item in itertools.chain(head, items))
        return read_examples(Table("the given texts", rows), columns)
    return Reading(itertools.starmap(example, itertools.chain(head, items)))


def _is_conll(file: Path) -> bool:
    if suffix(file) in conll.SUFFIXES:
        return True
    with open_text(file) as stream:
        return conll.is_conll(stream.read(2**16).split("\n")[:-1])


def _conll(file: Path, column: str | None) -> Iterator[Row]:
    with open_text(file) as stream:
        yield from conll.conll_rows(stream, file.name, column)


def _read_file(file: Path, columns: Columns, limit: int) -> Reading:
    kind = _KINDS.get(suffix(file))
    if (kind in ("text", None) or suffix(file) == ".tsv") and suffix(file) not in _UNREADABLE and _is_conll(file):
        return read_examples(Table(file.name, _conll(file, columns.label)), Columns())
    if kind == "table":
        return read_examples(file_table(file, columns), columns)
    if kind in (IMAGE, AUDIO):
        return Reading(iter([Example(media=str(file.absolute()))]), Corpus("", [], kind))
    if suffix(file) in _UNREADABLE:
        raise UserError(f"A {suffix(file)} file cannot be read. Save {file.name} as text, CSV, JSON Lines or WAV.")
    if any(columns):
        raise UserError(f"{file.name} is read as plain text, which has no columns. A table ends in .csv or .tsv.")
    with open_text(file) as stream:
        text = stream.read(limit)
    if "\0" in text:
        raise UserError(f"{file} is not UTF-8 text (it holds NUL bytes). Save it as UTF-8.")
    return Reading(iter([Example(text if len(text) == limit else text.rstrip("\n"))]))


def _read_files(files: list[Path], name: str, columns: Columns, limit: int) -> tuple[Reading, bool]:
    """The files of the commonest kind, and whether those are bare images or sounds, with their folders as labels."""
    kinds = {file: _KINDS.get(suffix(file)) for file in files}
    captions = {file.with_suffix(".txt") for file in files if kinds[file] in (IMAGE, AUDIO)} & kinds.keys()
    forms = Counter(
        (kinds[file], kinds[file] == "table" and suffix(file)) for file in files if kinds[file] and file not in captions
    )
    if not forms:
        raise UserError(f"{name} holds no texts, tables, images or sounds.")
    kind, form = max(forms, key=lambda each: (forms[each], each[0] in (IMAGE, AUDIO), each[1] != ".json"))
    chosen = [file for file in files if kinds[file] == kind and form in (False, suffix(file))]
    metadata = [file for file in files if kind in (IMAGE, AUDIO) and _is_metadata(file)]
    if others := sorted(kinds.keys() - {*chosen, *metadata, *captions}):
        logger.warning(
            "%s is read for its %s files. %d others are not, such as %s.",
            name,
            form or kind,
            len(others),
            others[0].name,
        )

    def bare(file: Path, labelled: bool) -> Example:
        caption = (
            next(_read_file(text, Columns(), limit).examples).text
            if (text := file.with_suffix(".txt")) in captions
            else ""
        )
        return Example(caption, file.parent.name if labelled else None, str(file))

    if kind in (IMAGE, AUDIO) and not metadata:
        labelled = len({file.parent.name for file in chosen}) > 1
        return Reading((bare(file, labelled) for file in chosen), Corpus("", [], kind)), True
    readings = (_read_file(file, columns, limit) for file in metadata or chosen)
    first = next(readings)
    examples = itertools.chain(first.examples, (row for reading in readings for row in reading.examples))
    return first._replace(examples=_described(examples, chosen) if metadata else examples), False


def _described(examples: Iterable[Example], files: list[Path]) -> Iterator[Example]:
    """The metadata's rows, but for those whose files belong to another split."""
    ours, named = {str(file) for file in files}, set()
    for example in examples:
        named.add(example.media)
        if example.media in ours or not os.path.exists(example.media or ""):
            yield example
    if left := sorted(ours - named):
        logger.warning("%d files are not in the metadata, and are left out, such as %s.", len(left), Path(left[0]).name)


def _is_metadata(file: Path) -> bool:
    return file.name.startswith("metadata.") and suffix(file) in TABLES


def _in_split(folder: Path, name: str, split: str | None) -> tuple[list[Path], str | None]:
    """The files of the split. With none given, that is `train` if all the data is in splits, and there are others."""
    splits = {}
    for file in sorted(Path(root, name) for root, _, names in os.walk(folder, followlinks=True) for name in names):
        path = file.relative_to(folder)
        if not re.search(r"(^|/)(\.|__MACOSX|README|LICEN[CS]E|Thumbs\.db)", path.as_posix()):
            words = [
                *path.parent.parts,
                *([] if _KINDS.get(suffix(file)) in (IMAGE, AUDIO) else re.split(r"[._-]", file.name)),
            ]
            named = (_SPLITS.get(word.lower(), word if word == split else None) for word in words)
            splits[file] = next(filter(None, named), None)
    present = {found for file, found in splits.items() if suffix(file) in _KINDS and not _is_metadata(file)}
    if split is None and "train" in present and None not in present and len(present) > 1:
        logger.warning(
            "%s has the splits %s, so only train is read. --split chooses another.", name, sorted(map(str, present))
        )
        split = "train"
    if split is None:
        return list(splits), None
    if (wanted := _SPLITS.get(split.lower(), split)) not in present:
        raise UserError(f"No file or folder in {name} is named for the split {split!r}.")
    return [file for file, found in splits.items() if found == wanted or (found is None and _is_metadata(file))], split


def _unpacked(archive: Path) -> Path:
    """A temporary folder that lasts as long as the process, since images and sounds are read when they are used."""
    folder = tempfile.mkdtemp(prefix="structsurgeon-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    try:
        if archive.suffix.lower() == ".zip":
            shutil.unpack_archive(archive, folder, "zip")
        else:
            shutil.unpack_archive(archive, folder, "tar", filter="data")
    except (OSError, EOFError, RuntimeError, tarfile.TarError, zipfile.BadZipFile) as error:
        raise UserError(f"Cannot unpack {archive}: {first_line(error)}") from None
    return Path(folder)
