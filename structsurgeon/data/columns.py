"""From a table's rows to examples: which column holds what."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import UserError, suggest
from .corpus import AUDIO, IMAGE, Example

_CHATS = {"messages", "conversation", "conversations", "chat"}
_TEXTS = {
    *("text", "text_a", "text_b", "sentence", "sentence1", "sentence2", "content", "document", "article", "review"),
    *("source", "input", "prompt", "caption", "transcript", "transcription", *_CHATS),
}
_LABELS = {
    *("label", "labels", "class", "category", "sentiment"),
    *("target", "output", "summary", "highlights", "completion", "response"),
}
MEDIA_COLUMNS = {"image": IMAGE, "img": IMAGE, "audio": AUDIO, "file_name": None}
_ROLES = {"human": "user", "gpt": "assistant"}

Row = tuple[str, dict[str, Any]]
"""Where a row stands, for messages, and its cells."""


class Columns(NamedTuple):
    text: str | None = None
    label: str | None = None

    def recognises(self, cell: str) -> bool:
        """Whether a cell names a column that could be chosen, which marks its row as the header."""
        return _plain(cell) in {*_TEXTS, *_LABELS, *MEDIA_COLUMNS, *(_plain(name) for name in self if name)}


class Table(NamedTuple):
    name: str
    rows: Iterable[Row]
    classes: dict[str, Sequence[str]] | None = None  # For a column of numbered classes, their names.
    folder: Path | None = None  # Where the files that it names lie.


class Reading(NamedTuple):
    examples: Iterator[Example]
    media: str | None = None  # None also for a `file_name` column, whose files' suffixes tell.
    classes: tuple[str, ...] = ()


def read_examples(table: Table, columns: Columns) -> Reading:
    """A row with nothing in the chosen columns is passed over. One that lacks only some of them is an error."""
    rows = (row for row in table.rows if not all(map(_is_empty, row[1].values())))
    if (first := next(rows, None)) is None:
        return Reading(iter(()))
    cells = first[1]
    usual = {name for name in MEDIA_COLUMNS if name != "file_name" or (table.folder and "metadata" in table.name)}
    media = next((name for name in cells if _plain(name) in usual and not _is_empty(cells[name])), None)
    label = _choose(table, cells, "--label-column", columns.label, _LABELS, taken=columns.text)
    text = _choose(table, cells, "--text-column", columns.text, _TEXTS, taken=label)
    if text is None and media is None:
        wordy = [name for name, cell in cells.items() if name != label and _holds_words(cell)]
        if len(wordy) != 1 or len(wordy[0].split()) > 2:  # A long name is the first row of a file with no header.
            raise UserError(f"{table.name} has the columns {[*cells]}. Say which holds the text with --text-column.")
        text = wordy[0]
    chosen = {role: name for role, name in {"text": text, "label": label, "media": media}.items() if name is not None}

    def examples() -> Iterator[Example]:
        for place, row in itertools.chain([first], rows):
            empty = [name for name in chosen.values() if _is_empty(row.get(name))]
            if empty and len(empty) < len(chosen):
                raise UserError(f"{place} of {table.name} has nothing in the column {empty[0]}.")
            if not empty:
                yield _example({role: row[name] for role, name in chosen.items()}, f"{place} of {table.name}", table)

    return Reading(
        examples(), MEDIA_COLUMNS[_plain(media)] if media else None, (*(table.classes or {}).get(label or "", ()),)
    )


def _example(cells: dict[str, Any], place: str, table: Table) -> Example:
    text, label, media = (cells.get(role) for role in ("text", "label", "media"))
    if isinstance(label, list | dict):
        raise UserError(f"{place} holds a list or an object as its label. Choose another --label-column.")
    if isinstance(media, dict):
        media = media.get("bytes") or media.get("path")
    if isinstance(media, str):
        media = str((table.folder or Path()).absolute() / media.strip())
    if "media" in cells and not isinstance(media, str | bytes):
        raise UserError(f"{place} holds its image or sound neither as a file's name nor as its contents.")
    if isinstance(text, list | dict):
        return Example(media=media, messages=conversation(text, place))
    return Example("" if text is None else str(text).strip(), None if label is None else str(label).strip(), media)


def conversation(turns: Any, place: str) -> tuple[tuple[str, str], ...]:
    """From messages with a `role` and `content` or, as ShareGPT names them, `from` and `value`."""
    found = []
    for turn in turns:
        turn = turn if isinstance(turn, dict) else {}
        role, content = turn.get("role") or turn.get("from"), turn.get("content") or turn.get("value")
        if not (isinstance(role, str) and isinstance(content or "", str)):
            raise UserError(f"{place} is neither a text nor a list of messages that each have a role and a text.")
        found.append((_ROLES.get(role, role), content or ""))
    return tuple(found)


def _choose(
    table: Table, names: Iterable[str], flag: str, asked: str | None, usual: set[str], taken: str | None
) -> str | None:
    wanted = usual if asked is None else {_plain(asked)}
    found = [name for name in names if _plain(name) in wanted and _plain(name) != _plain(taken or "")]
    if asked is not None and not found:
        raise UserError(f"{table.name} has no column {asked!r}, only {[*names]}.{suggest(asked, names)}")
    if asked in found:
        return asked
    found = [name for name in found if _plain(name) in _CHATS] or found
    if len(found) > 1:
        raise UserError(f"{table.name} has the columns {found}. Choose one with {flag}.")
    return found[0] if found else None


def _plain(name: str) -> str:
    return name.strip().lower()


def _is_empty(cell: Any) -> bool:
    return cell is None or cell == [] or (isinstance(cell, str) and not cell.strip())


def _holds_words(cell: Any) -> bool:
    return isinstance(cell, list) or (isinstance(cell, str) and any(map(str.isalpha, cell)))
