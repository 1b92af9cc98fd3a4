"""The text and label columns of a table."""

import csv
import glob
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import UserError, suggest

_DELIMITED = {"encoding": "utf-8-sig", "na_filter": False}  # "NA" and "null" are text.
TABLES: dict[str, tuple[str, dict[str, Any]]] = {
    ".csv": ("from_csv", _DELIMITED),
    ".tsv": ("from_csv", {**_DELIMITED, "sep": "\t", "quoting": csv.QUOTE_NONE}),
    ".json": ("from_json", {}),
    ".jsonl": ("from_json", {}),
    ".parquet": ("from_parquet", {}),
}
_TEXTS = {"text", "text_a", "text_b", "sentence", "sentence1", "sentence2", "content", "document", "source", "input"}
_LABELS = {"label", "labels", "class", "target", "output", "summary"}


class Columns(NamedTuple):
    text: str | None = None
    label: str | None = None


def read_table(file: Path, columns: Columns) -> tuple[list[str], list[str] | None]:
    import datasets  # It takes seconds to import, and most commands do not need it.

    reader, options = TABLES[file.suffix.lower()]
    try:
        with tempfile.TemporaryDirectory() as scratch:
            read = getattr(datasets.Dataset, reader)
            table = read(glob.escape(str(file)), cache_dir=scratch, keep_in_memory=True, **options).to_dict()
    except (datasets.exceptions.DatasetsError, OSError, ValueError, StopIteration) as error:
        raise UserError(f"Cannot read {file} as a table: {str(error.__cause__ or error).strip()}") from None
    names = [name for name in table if not name.startswith("__index_level")]
    if len(names) < len(table) and reader == "from_csv":
        raise UserError(f"The rows of {file} have more cells than its first line, which must be the header.")
    label = _choose(file, names, "--label-column", columns.label, _LABELS, taken=columns.text)
    text = _choose(file, names, "--text-column", columns.text, _TEXTS, taken=label)
    if text is None:
        raise UserError(f"{file} has the columns {names}. Say which holds the text with --text-column.")
    chosen = [text] if label is None else [text, label]
    rows = []
    for number, cells in enumerate(zip(*(table[name] for name in chosen), strict=True), 1):
        if any(isinstance(cell, list | dict) for cell in cells):
            raise UserError(f"Row {number} of {file} holds a list or an object in {' or '.join(chosen)}.")
        row = ["" if cell is None else str(cell).strip() for cell in cells]
        if all(row):
            rows.append(row)
        elif any(row):
            raise UserError(f"Row {number} of {file} has nothing in the column {chosen[row.index('')]}.")
    return [row[0] for row in rows], None if label is None else [row[1] for row in rows]


def _choose(
    file: Path, names: Sequence[str], flag: str, asked: str | None, usual: set[str], taken: str | None
) -> str | None:
    wanted = usual if asked is None else {asked.strip().lower()}
    free = [name for name in names if name.strip().lower() != (taken or "").strip().lower()]
    found = [name for name in free if name.strip().lower() in wanted]
    if asked is not None and not found:
        raise UserError(f"{file} has no column {asked!r}, only {[*names]}.{suggest(asked, names)}")
    if len(found) > 1:
        raise UserError(f"{file} has the columns {found}. Choose one with {flag}.")
    return found[0] if found else None
