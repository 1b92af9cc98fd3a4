"""Stream the rows of a file or of a Hub data set.

CSV and JSON do not go through `datasets`, whose readers guess one type for each column and so change some cells.
"""

import csv
import glob
import io
import itertools
import json
import lzma
import re
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import IO, Any

import fsspec

from ..errors import UserError, explained
from .columns import Columns, Row, Table

DELIMITED = {".csv": ",;\t|", ".tsv": "\t;,"}
TABLES = {*DELIMITED, ".json", ".jsonl", ".ndjson", ".parquet"}
_COMPRESSED = {".gz", ".bz2", ".xz", ".zst"}
_HEADER_LINES = 20
_WRAPPERS = ("data", "rows", "records", "examples", "train")
_QUOTED = re.compile(r'"((?:[^"]|"")*)"')


def suffix(file: Path) -> str:
    """That of the contents, under any compression."""
    return (Path(file.stem) if file.suffix.lower() in _COMPRESSED else file).suffix.lower()


@contextmanager
def open_text(file: Path) -> Iterator[IO[str]]:
    """Decompressed, with no byte-order mark, and with every line end as a newline."""
    try:
        with fsspec.filesystem("file").open(str(file.absolute()), "rb", compression="infer") as stream:
            yield io.TextIOWrapper(stream, "utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise UserError(f"Cannot read {file}: {getattr(error, 'strerror', None) or error}.") from None


def file_table(file: Path, columns: Columns) -> Table:
    if suffix(file) != ".parquet":
        return Table(
            file.name, _delimited(file, columns) if suffix(file) in DELIMITED else _json(file), None, file.parent
        )
    import datasets  # It takes seconds to import, and most commands do not need it.

    with _reading(file.name), tempfile.TemporaryDirectory() as scratch:
        stream = datasets.IterableDataset.from_parquet(glob.escape(str(file.absolute())), cache_dir=scratch)
        return streamed(file.name, stream)._replace(folder=file.parent)


def hub_table(name: str, config: str | None, split: str | None) -> Table:
    import datasets

    try:
        splits = datasets.load_dataset(name, config, streaming=True)
    except Exception as error:  # Those of the HTTP client too.
        cause = " ".join(str(error).splitlines()[:2]).replace("Config name is missing.", "It needs --data-config.")
        raise UserError(f"There is no file {name}, and it cannot be opened as a Hub data set: {cause}") from None
    split = split or ("train" if len(splits) > 1 else next(iter(splits)))
    if split not in splits:
        raise UserError(f"{name} has no split {split!r}, only {', '.join(splits)}.")
    return streamed(f"{name} ({', '.join(filter(None, (config, split)))})", splits[split])


def streamed(name: str, stream: Any) -> Table:
    features = stream.features or {}

    def rows() -> Iterator[Row]:
        with _reading(name):
            # As Arrow tables, images and sounds stay undecoded bytes.
            batches = (batch.to_pylist() for batch in stream.with_format("arrow").iter(batch_size=256))
            for number, row in enumerate(itertools.chain.from_iterable(batches), 1):
                yield f"Row {number}", row

    kinds = {column: getattr(kind, "feature", kind) for column, kind in features.items()}  # Tags are lists of classes.
    return Table(name, rows(), {column: kind.names for column, kind in kinds.items() if hasattr(kind, "names")})


def _reading(name: str) -> AbstractContextManager[None]:
    # Arrow, pandas, the decompressors and the HTTP client each have errors of their own.
    return explained(f"Cannot read {name} as a table", Exception)


def _json(file: Path) -> Iterator[Row]:
    """One value a line, or one list, which may stand under a key of its own."""
    with open_text(file) as text:
        for number, line in enumerate(text, 1):
            if not line.strip():
                continue
            listed = suffix(file) == ".json" or line.strip() == "["
            whole = listed and not re.fullmatch(r"\s*\{.*\}\s*", line)
            try:
                value = json.loads(line + text.read() if whole else line.rstrip())
            except json.JSONDecodeError as error:
                raise UserError(f"Line {number - 1 + error.lineno} of {file.name} is not JSON: {error.msg}.") from None
            if isinstance(value, dict) and suffix(file) == ".json":
                value = next((value[key] for key in _WRAPPERS if isinstance(value.get(key), list)), value)
            if isinstance(value, list) and listed:
                yield from ((f"Row {at}", as_cells(item)) for at, item in enumerate(value, 1))
            elif isinstance(value, dict) and value and all(isinstance(cell, dict) for cell in value.values()):
                raise UserError(
                    f"{file.name} holds objects in an object. Save it as a list, with one object for each row."
                )
            else:
                yield f"Line {number}", as_cells(value)


def as_cells(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {"text": value}


def _delimited(file: Path, columns: Columns) -> Iterator[Row]:
    csv.field_size_limit(2**31 - 1)
    with open_text(file) as text:
        head = list(itertools.islice(text, 2**12))
        start, delimiter = _header(head[:_HEADER_LINES], DELIMITED[suffix(file)], columns)
        # In a TSV file a quote is just a character, unless every quote stands where a spreadsheet would put one.
        tabs, quoted = (
            delimiter == "\t",
            [cell for line in head for cell in line.rstrip("\n").split("\t") if '"' in cell],
        )
        raw = tabs and not (quoted and all(map(_QUOTED.fullmatch, quoted)))
        quoting: Any = csv.QUOTE_NONE if raw else csv.QUOTE_MINIMAL
        lines = itertools.chain(head[start:], text)
        reader = csv.reader(lines, delimiter=delimiter, quoting=quoting, strict=True, skipinitialspace=not tabs)
        place = f"Line {start + 1}"
        try:
            names = next(reader, [])
            if repeated := [name for name in names if names.count(name) > 1 and columns.recognises(name)]:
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
                if row != names:  # Files that were joined repeat their header.
                    yield place, {name: cell for name, cell in zip(names, row, strict=False) if name.strip()}
        except csv.Error as error:
            raise UserError(f"{place} of {file.name} has a stray quote ({error}).") from None


def _header(lines: list[str], delimiters: str, columns: Columns) -> tuple[int, str]:
    """The header's line and the delimiter. A line above it is a title only if it cannot be a header itself."""
    candidates = [((0, 0, 0), 0, delimiters[0])]
    for delimiter in delimiters:
        rows = [[cell for cell in next(csv.reader([line], delimiter=delimiter), []) if cell.strip()] for line in lines]
        for at, row in enumerate(rows):
            known, widest_above = sum(map(columns.recognises, row)), max(map(len, rows[:at]), default=0)
            unmistakable = 0 < known == len(row) and (known > 1 or not rows[at - 1])
            plausible = known or delimiter == "\t" or delimiters[0] != "\t"  # The cells of a TSV file hold commas.
            if plausible and (len(row) > widest_above or unmistakable):
                alike = sum(len(below) == len(row) > 1 for below in rows[at:])
                # After a row of two cells or more, a wider one is more likely data than a header.
                if widest_above < 2 or unmistakable or (known and alike > len(rows) / 2 and len(rows[at - 1]) < 2):
                    candidates.append(((known, alike, 1), at, delimiter))
    return max(candidates, key=lambda candidate: candidate[0])[1:]
