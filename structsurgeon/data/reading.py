"""Find and read what `--data` names."""

import functools
import itertools
import logging
import math
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sized
from numbers import Real
from pathlib import Path
from typing import Any

from ..errors import UserError
from ..recipes.recipe import Inputs
from .corpus import AUDIO, IMAGE, LONGEST_TEXT, PAIR, STRETCH, Corpus, Example
from .readers import conll
from .readers.cells import conversation, encodable, is_empty, nested, text
from .readers.columns import Columns, Reading, Table, read_examples
from .readers.delimited import DELIMITERS, delimited_rows, is_delimited
from .readers.files import ARCHIVES, open_text, suffix, unpacked
from .readers.folders import KINDS, commonest, files_in_split, is_media
from .readers.json_rows import as_cells, json_rows
from .readers.spread import PARTS, sample, spread_order
from .readers.tables import file_table, hub_table, streamed

logger = logging.getLogger(__name__)

Data = str | os.PathLike[str] | Iterable[Any]
Corpora = tuple[Corpus | None, Corpus | None]  # the data, and the data to measure on

SAMPLE, WHOLE = 16_000_000, 200_000_000  # The characters kept to calibrate on, and the most that are ever kept.
_MOST_ROWS = 5_000_000  # Each takes 200 bytes, however short it is.
_SCANNED_FILES = 64  # Of a folder with many files, so many times the limit are scanned, in bytes.
_SCANNED_STREAM = 16  # Of a pipe or an iterator, which may never end, so many times the rows that fill the limit.
_UNREADABLE = {".xls", ".xlsx", ".ods", ".doc", ".docx", ".pdf", ".rtf", ".7z", ".rar", ".m4a"}


def read_inputs(inputs: Inputs, limit: int, *, only_start: bool = False) -> Corpora:
    columns, other = Columns.of(inputs), inputs.eval_data
    if other is None and inputs.eval_split:
        other = inputs.data
    if (inputs.data is None and inputs.split) or (
        inputs.data is other is None and (inputs.eval_split or inputs.data_config)
    ):
        raise UserError("--split, --eval-split and --data-config choose a part of --data, which is not given.")
    config = inputs.data_config if inputs.data in (other, None) else None
    read = functools.partial(read_corpus, only_start=only_start)
    return (
        None if inputs.data is None else read(inputs.data, columns, inputs.data_config, inputs.split, limit),
        None if other is None else read(other, columns, config, inputs.eval_split, SAMPLE),
    )


def characters_for(tokens: int | None) -> int:
    """How much to read for a job that uses at most `tokens`."""
    return min(WHOLE, max(SAMPLE, 16 * tokens)) if tokens else WHOLE


def read_corpus(
    data: Data,
    columns: Columns | None = None,
    config: str | None = None,
    split: str | None = None,
    limit: int = SAMPLE,
    *,
    only_start: bool = False,
) -> Corpus:
    """A path, a Hub data set, or texts or conversations. Of more than `limit` characters, a sample is kept.

    `only_start` keeps the start in its place, which is what a stored training run may have been started on.
    """
    columns, is_stream = columns or Columns(), False
    if not isinstance(data, str | os.PathLike):
        name, reading = "the given texts", _given(data, columns)
        is_stream = not isinstance(data, Sized)
    elif not os.path.exists(path := Path(os.path.expanduser(data))):
        if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", str(data)) or suffix(path) in {*KINDS, *_UNREADABLE, *ARCHIVES}:
            raise UserError(f"Cannot read {str(data)[:200]}: No such file or folder.")
        table = hub_table(str(data), config, split)
        name, reading = table.name, read_examples(table, columns)
    elif config is not None:
        raise UserError(f"--data-config is for Hub data sets, and {data} is on this machine.")
    elif path.is_dir() or path.name.lower().endswith(ARCHIVES):
        name, folder = path.resolve().name, path if path.is_dir() else unpacked(path)
        files, split = files_in_split(folder.resolve(), name, split)
        name = name if split is None else f"{name} ({split})"
        reading = _read_files(files, name, columns, limit)
    elif split is not None:
        raise UserError(f"{data} is a single file, so it has no split {split!r}.")
    else:
        name, reading = path.name, _read_file(path, columns, limit)
        is_stream = not path.is_file()

    corpus = _kept(_normalized(name), reading, limit, is_stream=is_stream, only_start=only_start)
    name, rows, media = corpus[:3]
    if rows and media is None and isinstance(rows[0].media, str):
        media = AUDIO if KINDS.get(suffix(Path(rows[0].media))) == AUDIO else IMAGE
    if not any(row.media or row.messages or row.text.strip() for row in rows):
        raise UserError(f"There is no text in {name}.")
    for trait in ("messages", "other_texts", "label", "media", "words", "tags", "answers"):
        if len({getattr(row, trait) == Example._field_defaults[trait] for row in rows}) > 1:
            what = {"other_texts": "a second text", "label": "a label", "media": "a file"}.get(trait, trait)
            raise UserError(f"The rows of {name} are not alike: only some have {what}.")
    return corpus._replace(media=media)


def _kept(name: str, reading: Reading, limit: int, *, is_stream: bool, only_start: bool) -> Corpus:
    """All the rows if none follows the one that reaches the limit, and else a sample."""
    examples, corpus, thinned = reading
    rows, size = [], 0

    def size_of(example: Example) -> int:
        return example.size + len(example.label or "") * corpus.labels_are_answers

    for example in examples:
        rows.append(example)
        size += size_of(example)
        if not corpus.labels_are_folders and (size >= limit or len(rows) == _MOST_ROWS):
            break
    else:
        return corpus._replace(name=name, rows=rows)
    if only_start:
        rows[-1] = Example(rows[-1].text[:limit]) if corpus.is_plain else rows[-1]
        return corpus._replace(name=f"the start of {name}", rows=rows)
    if (following := next(examples, None)) is None:
        return corpus._replace(name=name, rows=rows)
    logger.warning("%s is large, so about %s characters are sampled from it.", name, f"{limit:,}")
    count = len(rows)
    scanned = itertools.chain(rows, [following], examples) if thinned is None else thinned(2 * count)
    if corpus.is_plain:
        length = min(STRETCH, math.ceil(limit / PARTS))
        count, scanned = limit // length, (each for row in scanned for each in row.stretches(length))
    first = itertools.islice(scanned, _SCANNED_STREAM * count if is_stream else None)
    rows = sample(first, size_of, limit, _MOST_ROWS)
    name = f"a sample of {name}" if next(scanned, None) is None else f"a sample of the start of {name}"
    return corpus._replace(name=name, rows=rows, is_sample=True)


def _normalized(name: str) -> str:
    """A file's name need not be UTF-8, and macOS stores its accents apart."""
    return unicodedata.normalize("NFC", name.encode(errors="replace").decode())


def _given(data: Iterable[Any], columns: Columns) -> Reading:
    """Texts, pairs, conversations, or the rows of a table."""

    def example(place: str, item: Any) -> Example:
        match item:
            case str():
                return Example(item)
            case [str(first), str(second)]:
                return Example(first, other_texts=((PAIR, second),))
            case [str(first), str(second), str() | Real() as label]:
                return Example(first, text(label) or None, other_texts=((PAIR, second),))
            case [dict(), *_]:
                return conversation(item, place)
        raise UserError(f"Data must be a path, or a list of strings, pairs, conversations or dicts. {place} is none.")

    if hasattr(data, "features") and hasattr(data, "with_format"):
        return read_examples(streamed("the given texts", data), columns)
    if not isinstance(data, Iterable) or isinstance(data, Mapping) or hasattr(data, "columns"):  # These give names.
        raise UserError(f"Data must be a path, or a list of strings or of rows, and not a {type(data).__name__}.")
    items = ((f"Item {number}", item) for number, item in enumerate(data, 1))
    items = (each for each in items if isinstance(each[1], str) or not is_empty(each[1]))  # pandas has NaN for no text.
    head = list(itertools.islice(items, 2))
    if head and isinstance(head[0][1], dict):
        rows = ((place, as_cells(item)) for place, item in itertools.chain(head, items))
        return read_examples(Table("the given texts", rows), columns)
    examples = (encodable(example(place, item), place) for place, item in itertools.chain(head, items))
    return Reading(examples, Corpus("", [], is_plain=len(head) == 1 and isinstance(head[0][1], str)))


def _read_file(file: Path, columns: Columns, limit: int) -> Reading:
    if suffix(file) in _UNREADABLE:
        raise UserError(f"A {suffix(file)} file cannot be read. Save {file.name} as text, CSV, JSON Lines or WAV.")
    if is_media(file):
        return Reading(iter([Example(media=str(file.absolute()))]), Corpus("", [], KINDS[suffix(file)]))
    is_table = KINDS.get(suffix(file)) == "table"
    head = _head(file) if suffix(file) in DELIMITERS or not is_table else []
    head = [] if suffix(file) in (".csv", ".md") else head  # Their names tell their form.
    if suffix(file) in conll.SUFFIXES or conll.is_conll(head):
        return read_examples(Table(file.name, conll.conll_rows(file, columns.label)), Columns())
    if is_table:
        return read_examples(file_table(file, columns), columns)
    are_objects = head and all(line.lstrip().startswith("{") for line in head[:2] if line.strip())
    if are_objects and isinstance(first := nested(head[0]), dict) and any(map(columns.recognises, first)):
        return read_examples(Table(file.name, json_rows(file), None, file.parent), columns)
    if is_delimited(head, columns):
        return read_examples(Table(file.name, delimited_rows(file, columns), None, file.parent), columns)
    if any(columns):
        raise UserError(f"{file.name} is read as plain text, which has no columns. A table ends in .csv or .tsv.")
    if len(tabs := [line.strip().count("\t") for line in head if line.strip()]) > 4 and min(tabs) == max(tabs) > 0:
        advice = "If it is a table, add a header such as `label` and `text`, or name its --text-column."
        logger.warning("%s is read as plain text, with the tabs in each line. %s", file.name, advice)
    return Reading(map(Example, _plain_text(file, limit)), Corpus("", [], is_plain=True))


def _head(file: Path) -> list[str]:
    """The first lines, which tell a text file's form. A pipe can be read only once, and is plain text."""
    if not file.is_file():
        return []
    with open_text(file) as stream:
        head = stream.read(2**16)
    if head.startswith("version https://git-lfs"):
        raise UserError(f"{file} is a Git LFS pointer, and not the data. Run `git lfs pull`.")
    return head.split("\n")[: -1 if len(head) == 2**16 else None]


def _plain_text(file: Path, limit: int) -> Iterator[str]:
    """The whole text or, if it reaches the limit, blocks of whole lines."""
    with open_text(file) as stream:
        if len(block := stream.read(limit)) < limit:
            yield block.rstrip("\n")
            return
        while block:
            yield block + stream.readline(LONGEST_TEXT)
            block = stream.read(min(limit, 2**22))


def _read_files(files: list[Path], name: str, columns: Columns, limit: int) -> Reading:
    chosen, metadata, captions = commonest(files, name)
    if is_media(chosen[0]) and not metadata:
        labelled = len({file.parent.name for file in chosen}) > 1
        texts = (
            next(_plain_text(txt, limit)) if (txt := file.with_suffix(".txt")) in captions else "" for file in chosen
        )
        labels = (_normalized(file.parent.name) if labelled else None for file in chosen)
        corpus = Corpus("", [], KINDS[suffix(chosen[0])], labels_are_folders=True)
        return Reading(map(Example, texts, labels, map(str, chosen)), corpus)
    if metadata:
        reading = _joined(metadata, name, columns, limit)
        return reading._replace(examples=_described(reading.examples, chosen))
    reading = _joined(chosen, name, columns, limit)
    size = sum(file.stat().st_size for file in chosen if file.exists())
    if (count := max(PARTS, len(chosen) * _SCANNED_FILES * limit // max(1, size))) >= len(chosen):
        return reading
    some = [chosen[at] for at in sorted(spread_order(len(chosen))[:count])]
    return reading._replace(thinned=lambda _: _joined(some, name, columns, limit).examples)


def _joined(files: list[Path], name: str, columns: Columns, limit: int) -> Reading:
    readings = ((file, _read_file(file, columns, limit)) for file in files)
    readings = (each for each in readings if each[1].corpus != Corpus("", []))  # An empty table tells nothing.
    first_file, first = next(readings, (Path(), Reading(iter(()))))

    def examples() -> Iterator[Example]:
        yield from first.examples
        for file, reading in readings:
            if reading.corpus._replace(name="") != first.corpus._replace(name=""):
                raise UserError(f"{first_file.name} and {file.name} in {name} differ in their columns or classes.")
            yield from reading.examples

    return first._replace(examples=examples())


def _described(examples: Iterable[Example], files: list[Path]) -> Iterator[Example]:
    """The metadata's rows, but for those whose files belong to another split."""
    ours, named = {os.path.realpath(file): file for file in files}, set()
    for example in examples:
        named.add(path := os.path.realpath(example.media) if isinstance(example.media, str) else "")
        if path in ours or not os.path.exists(path):
            yield example
    if left := sorted(ours.keys() - named):
        logger.warning("%d files are not in the metadata, and are left out, such as %s.", len(left), ours[left[0]].name)
