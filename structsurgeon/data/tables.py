"""Stream the rows of a file or of a Hub data set."""

import csv
import glob
import io
import itertools
import lzma
import re
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import fsspec

from ..errors import UserError, first_line
from .columns import Columns, Row, Table

DELIMITED = {".csv": ",;\t", ".tsv": "\t"}
TABLES = {*DELIMITED, ".json", ".jsonl", ".ndjson", ".parquet"}
_COMPRESSED = {".gz", ".bz2", ".xz", ".zst"}
_HEADER_LINES = 20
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
    if suffix(file) in DELIMITED:
        return Table(file.name, _delimited(file, columns), folder=file.parent)
    import datasets  # It takes seconds to import, and most commands do not need it.

    path = glob.escape(str(file.absolute()))
    with _reading(file.name), tempfile.TemporaryDirectory() as scratch:
        if suffix(file) == ".parquet":
            stream = datasets.IterableDataset.from_parquet(path, cache_dir=scratch)
        else:
            with open_text(file) as text:
                text.read(2**16)  # Text that is not UTF-8 gets the same message as elsewhere.
            stream = datasets.IterableDataset.from_json(path, cache_dir=scratch, encoding="utf-8-sig")
        return _streamed(file.name, stream)._replace(folder=file.parent)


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
    return _streamed(f"{name} ({', '.join(filter(None, (config, split)))})", splits[split])


def _streamed(name: str, stream: Any) -> Table:
    features = stream.features or {}

    def rows() -> Iterator[Row]:
        with _reading(name):
            # As Arrow tables, images and sounds stay undecoded bytes.
            batches = (batch.to_pylist() for batch in stream.with_format("arrow").iter(batch_size=256))
            for number, row in enumerate(itertools.chain.from_iterable(batches), 1):
                yield f"Row {number}", row

    return Table(name, rows(), {column: kind.names for column, kind in features.items() if hasattr(kind, "names")})


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # Arrow, pandas, the decompressors and the HTTP client each have their own.
        raise UserError(f"Cannot read {name} as a table: {first_line(error)}") from None


def _delimited(file: Path, columns: Columns) -> Iterator[Row]:
    """Not through `datasets`, whose reader guesses a type for each column, and takes surplus cells for an index."""
    csv.field_size_limit(2**31 - 1)
    with open_text(file) as text:
        head = list(itertools.islice(text, 2**12))
        start, delimiter = _header(head[:_HEADER_LINES], DELIMITED[suffix(file)], columns)
        # In a TSV file a quote is just a character, unless every quote stands where a spreadsheet would put one.
        cells = (cell for line in head for cell in line.rstrip("\n").split("\t") if '"' in cell)
        raw = delimiter == "\t" and not all(map(_QUOTED.fullmatch, cells))
        quoting: Any = csv.QUOTE_NONE if raw else csv.QUOTE_MINIMAL
        lines = itertools.chain(head[start:], text)
        reader = csv.reader(
            lines, delimiter=delimiter, quoting=quoting, strict=True, skipinitialspace=delimiter != "\t"
        )
        place = f"Line {start + 1}"
        try:
            names = next(reader, [])
            if repeated := [name for name in names if names.count(name) > 1 and columns.recognises(name)]:
                raise UserError(f"{file.name} has two columns named {repeated[0]}.")
            while True:
                place, ended = f"Line {start + reader.line_num + 1}", reader.line_num
                if (row := next(reader, None)) is None:
                    return
                if delimiter == "\t" and reader.line_num > ended + 1:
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
    """The line and the delimiter that give the most known column names, so that a title above does no harm."""
    filled = [at for at, line in enumerate(lines) if line.strip(f"{delimiters}\n ")] or [0]

    def known(choice: tuple[int, str]) -> tuple[int, int]:
        cells = "".join(lines[choice[0] : choice[0] + 1]).split(choice[1])
        names = {cell for cell in cells if columns.recognises(cell.strip(' "\n'))}
        return len(names), len(cells) if names or choice[0] == filled[0] else 0

    return max(itertools.product(filled, delimiters), key=known)
