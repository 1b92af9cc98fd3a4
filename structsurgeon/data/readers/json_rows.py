"""The rows of a JSON or JSON Lines file, read one at a time, since one list may hold gigabytes."""

import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...errors import UserError
from .columns import Row
from .files import LONGEST_ROW, Text, open_text, suffix, too_long

_WRAPPERS = ("data", "rows", "records", "examples", "train")
_SPACE = re.compile(r"[\s\ufeff]*")  # Files that were joined have a byte-order mark each.
_DECODER = json.JSONDecoder()
_CHUNK, _LONGEST_TOKEN = 2**16, 32


def json_rows(file: Path) -> Iterator[Row]:
    """One value after another, or one list, which may stand under a key of its own."""
    is_lines = suffix(file) != ".json"
    with open_text(file) as text:
        values = _Values(text, file.name)
        while start := values.peek():
            place = f"Line {values.line}"
            if start.startswith("[\n" if is_lines else "["):  # A list on a line of its own is a conversation.
                value: Any = values.items()
            elif isinstance(value := values.take(), dict) and not is_lines:
                value = next((iter(value[key]) for key in _WRAPPERS if isinstance(value.get(key), list)), value)
            if isinstance(value, Iterator):
                yield from ((f"Row {at}", as_cells(item)) for at, item in enumerate(value, 1))
            elif isinstance(value, dict) and len(value) > 1 and all(isinstance(cell, dict) for cell in value.values()):
                raise UserError(
                    f"{file.name} holds objects in an object. Save it as a list, with an object for each row."
                )
            else:
                yield place, as_cells(value)


def as_cells(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {"text": value}


class _Values:
    """Hands a window of the file to `json`. Streaming parsers refuse NaN or a lone surrogate, and name no line."""

    def __init__(self, text: Text, name: str) -> None:
        self.text, self.name, self.buffer, self.at, self.line = text, name, "", 0, 1

    def peek(self) -> str:
        """The next two characters after any space."""
        while True:
            self._advance(_SPACE.match(self.buffer, self.at).end())  # type: ignore[union-attr]
            if self.at + 1 < len(self.buffer) or not self._read_more():
                return self.buffer[self.at : self.at + 2]

    def take(self) -> Any:
        while True:
            try:
                value, end = _DECODER.raw_decode(self.buffer, self.at)
            except json.JSONDecodeError as error:
                is_cut = error.pos + _LONGEST_TOKEN > len(self.buffer) or error.msg.startswith("Unterminated")
                if not (is_cut and self._read_more()):
                    below = self.buffer.count("\n", self.at, error.pos)
                    raise self._error(error.msg + f" on line {self.line + below}" * bool(below)) from None
            except (RecursionError, ValueError) as error:
                raise self._error("it is nested too deeply" if isinstance(error, RecursionError) else error) from None
            else:
                if end + _LONGEST_TOKEN <= len(self.buffer) or not self._read_more():
                    self._advance(end)
                    return value

    def items(self) -> Iterator[Any]:
        """Those of the list that starts here."""
        for mark in itertools.chain("[", itertools.repeat(",")):
            if not self.peek().startswith(mark):
                break
            self.at += 1
            if not self.peek().startswith("]"):
                yield self.take()
        if not self.peek().startswith("]"):
            raise self._error("Expecting ',' or ']'")
        self.at += 1

    def _advance(self, to: int) -> None:
        self.line, self.at = self.line + self.buffer.count("\n", self.at, to), to

    def _read_more(self) -> bool:
        if (pending := len(self.buffer) - self.at) > LONGEST_ROW:
            raise too_long(f"The value on line {self.line} of {self.name}")
        if more := self.text.read(min(max(_CHUNK, pending), LONGEST_ROW + 1 - pending)):
            self.buffer, self.at = self.buffer[self.at :] + more, 0
        return bool(more)

    def _error(self, cause: object) -> UserError:
        return UserError(f"Line {self.line} of {self.name} is not JSON that can be read: {cause}.")
