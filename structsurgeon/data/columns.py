"""From a table's rows to examples: which column holds what."""

import itertools
import json
import logging
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import UserError, suggest
from .corpus import AUDIO, IMAGE, Example

logger = logging.getLogger(__name__)

# The first group of names that a table has is the one that counts.
_TEXTS = (
    {"messages", "conversation", "conversations"},
    {"text", "instruction"},
    {
        *("text_a", "text_b", "sentence", "sentence1", "sentence2", "content", "body", "document", "article"),
        *("review", "prompt", "question", "caption", "transcript", "transcription"),
    },
)
_ANSWERS = {"output", "completion", "response", "answer", "summary", "highlights"}
_LABELS = ({"label", "labels", "class", "target"}, _ANSWERS, {"category", "sentiment"})
_MEDIA = {"image": IMAGE, "img": IMAGE, "audio": AUDIO, "file_name": None}
_KNOWN = {"source", "input", *_MEDIA}.union(*_TEXTS, *_LABELS)
_ROLES = {"human": "user", "gpt": "assistant"}

Row = tuple[str, dict[str, Any]]
"""Where a row stands, for messages, and its cells."""


class Columns(NamedTuple):
    text: str | None = None
    label: str | None = None

    def recognises(self, cell: str) -> bool:
        return _plain(cell) in _KNOWN or _plain(cell) in {_plain(name) for name in self if name}


class Table(NamedTuple):
    name: str
    rows: Iterable[Row]
    classes: dict[str, Sequence[str]] | None = None  # For a column of numbered classes, their names.
    folder: Path = Path()  # Where the files that it names lie.


class Reading(NamedTuple):
    examples: Iterator[Example]
    media: str | None = None  # None also for a `file_name` column, whose files' suffixes tell.
    classes: tuple[str, ...] = ()
    labels_are_answers: bool = False


def read_examples(table: Table, columns: Columns) -> Reading:
    """A row that lacks some of the chosen columns is an error. Those that lack all are counted, and left out."""
    rows = (row for row in table.rows if not all(map(_is_empty, row[1].values())))
    if (first := next(rows, None)) is None:
        return Reading(iter(()))
    chosen = _choose_all(table, first[1], columns)
    label, media = chosen.get("label", ""), chosen.get("media")
    answers = _plain(label) in _ANSWERS
    instructs = _plain(chosen.get("text", "")) == "instruction"
    context = [name for name in first[1] if instructs and _plain(name) in ("input", "context")]
    if any(_holds_words(cell) for name, cell in first[1].items() if name not in (*chosen.values(), *context)):
        logger.warning("From %s only the columns %s are read.", table.name, [*chosen.values(), *context])

    def examples() -> Iterator[Example]:
        blank = 0
        for place, row in itertools.chain([first], rows):
            empty = [name for name in chosen.values() if _is_empty(row.get(name))]
            if len(empty) == len(chosen):
                blank += 1
            elif empty:
                raise UserError(f"{place} of {table.name} has nothing in the column {empty[0]}.")
            else:
                cells = {role: row[name] for role, name in chosen.items()}
                example = _example(cells, f"{place} of {table.name}", table.folder, answers)
                more = (str(row[name]) for name in context if not _is_empty(row.get(name)))
                yield example._replace(text="\n".join([example.text, *more]))
        if blank:
            logger.warning("%d rows of %s have nothing in %s, and are left out.", blank, table.name, [*chosen.values()])

    classes = tuple((table.classes or {}).get(label, ()))
    return Reading(examples(), _MEDIA[_plain(media)] if media else None, classes, answers)


def _choose_all(table: Table, cells: dict[str, Any], columns: Columns) -> dict[str, str]:
    """The column for each of text, label and media that the table has, judged by its first row."""
    media = next((name for name in cells if _plain(name) in _MEDIA and _is_media(cells[name], table)), None)
    label = _choose(table, cells, "--label-column", columns.label, _LABELS, taken=columns.text)
    text = _choose(table, cells, "--text-column", columns.text, _TEXTS, taken=label)
    if text is None and media is None:
        wordy = [name for name, cell in cells.items() if name != label and _holds_words(cell)]
        if any(len(name.split()) > 2 or re.fullmatch(r"[-\d. ]+", name) for name in cells):
            raise UserError(f"{table.name} starts with {[*cells]}. Add a header, or name its text with --text-column.")
        if len(wordy) != 1:
            raise UserError(f"{table.name} has the columns {[*cells]}. Say which holds the text with --text-column.")
        text = wordy[0]
    return {role: name for role, name in {"text": text, "label": label, "media": media}.items() if name is not None}


def _choose(
    table: Table, names: Iterable[str], flag: str, asked: str | None, usual: Sequence[set[str]], taken: str | None
) -> str | None:
    free = [name for name in names if _plain(name) != _plain(taken or "")]
    if asked in free:
        return asked
    for wanted in usual if asked is None else [{_plain(asked)}]:
        found = [name for name in free if _plain(name) in wanted]
        if len(found) > 1:
            raise UserError(f"{table.name} has the columns {found}. Choose one with {flag}.")
        if found:
            return found[0]
    if asked is not None:
        raise UserError(f"{table.name} has no column {asked!r}, only {[*names]}.{suggest(asked, names)}")
    return None


def _example(cells: dict[str, Any], place: str, folder: Path, answers: bool) -> Example:
    text, label, media = (cells.get(role) for role in ("text", "label", "media"))
    if isinstance(media, dict):
        media = media.get("bytes") or media.get("path")
    if isinstance(media, str):
        media = str(folder.absolute() / media.strip())
    if "media" in cells and not isinstance(media, str | bytes):
        raise UserError(f"{place} holds its image or sound neither as a file's name nor as its contents.")
    if isinstance(text, str) and re.match(r'\[\s*\{\s*"(role|content|from)"', text):  # Messages in a CSV cell.
        with suppress(ValueError):
            text = json.loads(text)
    if isinstance(text, list | dict):
        answer = [{"role": "assistant", "content": label}] if isinstance(label, str) and answers else []
        return Example(
            media=media, messages=conversation([*text, *(label if isinstance(label, list) else answer)], place)
        )
    if isinstance(label, list | dict):
        raise UserError(f"{place} holds a list or an object as its label. Choose another --label-column.")
    return Example("" if text is None else _text(text), None if label is None else _text(label), media)


def conversation(turns: Any, place: str) -> tuple[tuple[str, str], ...]:
    """From messages with a `role` and `content` or, as ShareGPT names them, `from` and `value`."""
    found = []
    for turn in turns:
        turn = turn if isinstance(turn, dict) else {}
        role = turn.get("role") or turn.get("from")
        content = turn.get("content") or turn.get("value") or turn.get("text") or ""
        if isinstance(content, list) and all(isinstance(part, dict) and part.get("text") for part in content):
            content = "".join(part["text"] for part in content)
        if not (isinstance(role, str) and isinstance(content, str)):
            raise UserError(f"{place} is neither a text nor a list of messages that each have a role and a text.")
        found.append((_ROLES.get(role, role), content))
    if not any(content for _, content in found):
        raise UserError(f"{place} is a conversation in which no message has any `content`.")
    return tuple(found)


def _text(cell: Any) -> str:
    return (cell.decode(errors="replace") if isinstance(cell, bytes) else str(cell)).strip()


def _plain(name: str) -> str:
    return name.strip().lower()


def _is_empty(cell: Any) -> bool:
    return cell is None or cell == [] or (isinstance(cell, str) and not cell.strip())


def _holds_words(cell: Any) -> bool:
    return isinstance(cell, list) or (isinstance(cell, str) and any(map(str.isalpha, cell)))


def _is_media(cell: Any, table: Table) -> bool:
    """An address or a stray name in a table of texts is not."""
    if isinstance(cell, str):
        return table.name.startswith("metadata.") or os.path.isfile(table.folder / cell.strip())
    return isinstance(cell, dict | bytes)
