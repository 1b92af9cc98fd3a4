"""The rows of a CSV or TSV file."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from ...errors import UserError
from .columns import Columns, Row
from .files import LONGEST_ROW, open_text, suffix, too_long

DELIMITERS = {".csv": ",;\t|", ".tsv": "\t;,"}
_HEADER_LINES, _HEAD = 20, 2**19
_QUOTED = re.compile(r'"(?:[^"]++|"")*+"')


def delimited_rows(file: Path, columns: Columns) -> Iterator[Row]:
    csv.field_size_limit(LONGEST_ROW)
    with open_text(file) as text:
        rest, head, size = text.lines(file.name), [], 0
        while size < _HEAD and (line := next(rest, "")):
            head.append(line)
            size += 64 + len(line)
        start, delimiter = _header(head, DELIMITERS.get(suffix(file), "\t,;|"), columns)
        # In a TSV file a quote is just a character, unless every quote stands where a spreadsheet would put one.
        tabs = delimiter == "\t"
        quoted = [cell for line in head for cell in line.rstrip("\n").split("\t") if '"' in cell]
        raw = tabs and not (quoted and all(map(_QUOTED.fullmatch, quoted)))
        reader = csv.reader(
            itertools.chain(head[start:], rest),
            delimiter=delimiter,
            quoting=csv.QUOTE_NONE if raw else csv.QUOTE_MINIMAL,
            strict=True,
            skipinitialspace=not tabs,
        )
        place = f"Line {start + 1}"
        try:
            names = next(reader, [])
            lone = [line.strip() for line in head[start:_HEADER_LINES] if columns.recognises(line)]
            if len(names) == 1 and lone and not columns.recognises(names[0]):
                advice = "Put an empty line below a title, or name the header with --text-column."
                raise UserError(f"The header of {file.name} may be {names[0]!r} or {lone[0]!r}. {advice}")
            if repeated := [name for name, count in Counter(names).items() if count > 1 and columns.recognises(name)]:
                raise UserError(f"{file.name} has two columns named {repeated[0]}.")
            while True:
                place, ended = f"Line {start + reader.line_num + 1}", reader.line_num
                if (row := next(reader, None)) is None:
                    return
                if tabs and reader.line_num > ended + 1:
                    raise csv.Error("a quote is not closed on its line")
                if any(map(str.strip, row[len(names) :])) or (len(row) < len(names) and any(map(str.strip, row))):
                    raise UserError(
                        f"{place} of {file.name} has {len(row)} cells, and the header {names} has {len(names)}."
                    )
                if row and [row[0].lstrip("\ufeff"), *row[1:]] != names:  # Files that were joined repeat their header.
                    yield place, {name: cell for name, cell in zip(names, row, strict=False) if name.strip()}
        except csv.Error as error:
            if "field limit" in str(error):
                raise too_long(f"{place} of {file.name}") from None
            raise UserError(f"{place} of {file.name} has a stray quote ({error}).") from None


def is_delimited(head: list[str], columns: Columns) -> bool:
    """Whether a text file starts with a header of known columns, and has as many cells in most lines below it."""
    start, delimiter = _header(head, "\t,;|", columns)
    names, *rows = [*filter(None, (_cells(line, delimiter) for line in head[start:][:_HEADER_LINES]))] or [[]]
    is_header = len(names) > 1 and any(map(columns.recognises, names)) and all(len(name.split()) < 4 for name in names)
    if is_header and delimiter != "\t" and any(name.startswith(" ") for name in names):  # as in prose and Markdown
        is_header = any(columns) or (delimiter != "|" and all(map(columns.recognises, names)))
    return is_header and sum(len(row) == len(names) for row in rows) > len(rows) / 2


def _cells(line: str, delimiter: str) -> list[str]:
    return [cell for cell in next(csv.reader([line[: 2**16]], delimiter=delimiter), []) if cell.strip()]


def _header(lines: list[str], delimiters: str, columns: Columns) -> tuple[int, str]:
    """The header's line and the delimiter. A line above it is a title only if it cannot be a header itself."""
    candidates = [((0, 0, 0), 0, delimiters[0])]
    for delimiter in delimiters:
        rows = [_cells(line, delimiter) for line in lines[:_HEADER_LINES]]
        for at, row in enumerate(rows):
            known, widest_above = sum(map(columns.recognises, row)), max(map(len, rows[:at]), default=0)
            unmistakable = 0 < known == len(row) and (known > 1 or not rows[at - 1])
            plausible = known or delimiter == "\t" or delimiters[0] != "\t"  # The cells of a TSV file hold commas.
            if plausible and (len(row) > widest_above or unmistakable):
                alike = sum(len(below) == len(row) > 1 for below in rows[at:])
                # After a row of two cells or more, a wider one is more likely data than a header.
                is_first = widest_above < 2 and (known or not widest_above or alike > len(rows) / 2)
                if is_first or unmistakable or (known and alike > len(rows) / 2 and len(rows[at - 1]) < 2):
                    candidates.append(((known, alike, 1), at, delimiter))
    return max(candidates, key=lambda candidate: candidate[0])[1:]
