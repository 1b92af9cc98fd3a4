"""The rows of a JSON file: one value after another, or one list, which may stand under a key of its own."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...errors import UserError
from .columns import Row
from .files import open_text, suffix

_LONGEST = 10**9  # characters of a file that is not one value a line, and so is read whole
_WRAPPERS = ("data", "rows", "records", "examples", "train")
_START = re.compile(r"[^\s\ufeff]")  # Files that were joined have a byte-order mark each.


def json_rows(file: Path) -> Iterator[Row]:
    is_lines = suffix(file) != ".json"
    for line, value, spans_lines in _values(file, is_lines):
        if isinstance(value, dict) and not is_lines:
            value = next((value[key] for key in _WRAPPERS if isinstance(value.get(key), list)), value)
        if isinstance(value, list) and (spans_lines or not is_lines):  # A list on a line of its own is a conversation.
            yield from ((f"Row {at}", as_cells(item)) for at, item in enumerate(value, 1))
        elif isinstance(value, dict) and len(value) > 1 and all(isinstance(cell, dict) for cell in value.values()):
            raise UserError(f"{file.name} holds objects in an object. Save it as a list, with an object for each row.")
        else:
            yield f"Line {line}", as_cells(value)


def as_cells(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {"text": value}


def _values(file: Path, is_lines: bool) -> Iterator[tuple[int, Any, bool]]:
    """Line by line for as long as each line is a whole value. From the first that is not, the rest is one text."""
    with open_text(file) as text:
        line, rest = 1, ""
        for line, rest in enumerate(text.lines(file.name) if is_lines else (), 1):
            try:
                values = [json.loads(rest.removeprefix("\ufeff"))] if rest.strip() else []
            except (ValueError, RecursionError):
                break
            yield from ((line, value, False) for value in values)
            rest = ""
        if len(rest := rest + text.read(_LONGEST)) >= _LONGEST:
            advice = f"Line {line} must be one whole JSON value" if is_lines else "Save it as .jsonl, one row a line"
            raise UserError(f"{file.name} is over {_LONGEST:,} characters long. {advice}.")
    seen = end = 0
    while found := _START.search(rest, end):
        line, seen = line + rest.count("\n", seen, found.start()), found.start()
        try:
            value, end = json.JSONDecoder().raw_decode(rest, seen)
        except (ValueError, RecursionError) as error:
            cause = "it is nested too deeply" if isinstance(error, RecursionError) else error
            if isinstance(error, json.JSONDecodeError):
                cause = f"{error.msg} on line {line + rest.count(chr(10), seen, error.pos)}"
            raise UserError(f"Line {line} of {file.name} is not JSON that can be read: {cause}.") from None
        yield line, value, "\n" in rest[seen:end]
