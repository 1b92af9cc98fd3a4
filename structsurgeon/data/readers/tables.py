"""Stream the rows of a file or of a Hub data set.

CSV and JSON do not go through `datasets`, whose readers guess one type for each column and so change some cells.
"""

import functools
import glob
import itertools
import math
import tempfile
from collections.abc import Generator, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from ...errors import UserError, explained
from .columns import Columns, Row, Table
from .delimited import DELIMITERS, delimited_rows
from .files import suffix
from .json_rows import json_rows
from .spread import PARTS, spread_order

TABLES = {*DELIMITERS, ".json", ".jsonl", ".ndjson", ".parquet", ".arrow"}


def file_table(file: Path, columns: Columns) -> Table:
    if suffix(file) not in (".parquet", ".arrow"):
        rows = delimited_rows(file, columns) if suffix(file) in DELIMITERS else json_rows(file)
        return Table(file.name, rows, None, file.parent)
    import datasets  # It takes seconds to import, and most commands do not need it.

    with _reading(file.name), tempfile.TemporaryDirectory() as scratch:
        if suffix(file) == ".arrow":
            stream = datasets.Dataset.from_file(str(file))
        else:
            stream = datasets.IterableDataset.from_parquet(glob.escape(str(file.absolute())), cache_dir=scratch)
        return streamed(file.name, stream)._replace(folder=file.parent)


def hub_table(name: str, config: str | None, split: str | None) -> Table:
    import datasets

    try:
        builder = datasets.load_dataset_builder(name, config)
        builder.config.decode_num_threads = 0  # Loose images and sounds are fetched only when they are used.
        splits = builder.as_streaming_dataset()
    except Exception as error:  # Those of the HTTP client too.
        cause = " ".join(str(error).splitlines()[:2]).replace("Config name is missing.", "It needs --data-config.")
        raise UserError(f"There is no file {name}, and it cannot be opened as a Hub data set: {cause}") from None
    split = split or ("train" if len(splits) > 1 else next(iter(splits)))
    if split not in splits:
        raise UserError(f"{name} has no split {split!r}, only {', '.join(splits)}.")
    table = streamed(f"{name} ({', '.join(filter(None, (config, split)))})", stream := splits[split])
    if any(isinstance(kind, datasets.Audio) for kind in (stream.features or {}).values()):
        stream.info.features = None  # Giving even a sound's address its type needs torchcodec.
    return table._replace(thinned=functools.partial(_thinned, table, stream))


def _thinned(table: Table, stream: Any, count: int) -> Iterator[Row]:
    """The start of files or row groups from all over a data set that has many. One that has few is read whole."""
    assert isinstance(table.rows, Generator)
    table.rows.close()  # Arrow downloads ahead for as long as a file is open, and so a part is read by row groups too.
    with _reading(table.name):
        stream = stream if stream.num_shards >= PARTS else stream.reshard()
    total, taken = stream.num_shards, 0
    share = math.ceil(count / PARTS) if total >= PARTS else None
    for visited, at in enumerate(spread_order(total)):
        if share and visited >= PARTS and taken >= count:
            return
        with _reading(table.name):
            part = stream.shard(total, at).reshard()
        for place, row in itertools.islice(streamed(table.name, part).rows, share):
            taken += 1
            yield f"{place} of a part", row


def streamed(name: str, stream: Any) -> Table:
    """From a `Dataset` or an `IterableDataset`."""
    features = stream.features or {}

    def rows() -> Iterator[Row]:
        with _reading(name):
            # As Arrow tables, images and sounds stay undecoded, and so need no torchcodec.
            batches = (batch.to_pylist() for batch in stream.with_format("arrow").iter(batch_size=256))
            for number, row in enumerate(itertools.chain.from_iterable(batches), 1):
                yield f"Row {number}", {column: _without_nulls(cell) for column, cell in row.items()}

    kinds = {column: getattr(kind, "feature", kind) for column, kind in features.items()}  # Tags are lists of classes.
    return Table(name, rows(), {column: kind.names for column, kind in kinds.items() if hasattr(kind, "names")})


def _without_nulls(cell: Any) -> Any:
    """Arrow gives each object in a column the keys of all the others, as nulls."""
    if isinstance(cell, dict):
        return {key: _without_nulls(value) for key, value in cell.items() if value is not None}
    return [*map(_without_nulls, cell)] if isinstance(cell, list) else cell


def _reading(name: str) -> AbstractContextManager[None]:
    # Arrow, pandas, the decompressors and the HTTP client each have errors of their own.
    return explained(f"Cannot read {name} as a table", Exception)
