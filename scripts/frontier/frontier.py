"""Draw quality against whole-model size, for structsurgeon and its rivals.

Each point is added to the table as soon as it is measured. A second run measures only those that the table lacks.
"""

import argparse
import csv
import functools
import itertools
import math
import sys
import tempfile
from pathlib import Path

import torch
from drawing import draw
from rivals import by_magnitude, by_rounding, by_sparsegpt, by_svd

from structsurgeon import UserError
from structsurgeon.checkpoint.folder import digest
from structsurgeon.checkpoint.size import size_of
from structsurgeon.cli.main import main as structsurgeon
from structsurgeon.effort import EFFORTS
from structsurgeon.models.source import Source

METHODS = "bidiag", "none", "sparsegpt", "magnitude", "svd", "int8"
COLUMNS = "method", "keep", "values", "bytes", "wiki", "web", "inputs"
WINDOW, COUNTS = 1024, {"wiki": 12, "web": 6}


def arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--train", required=True, help="the text to calibrate on")
    for name in COUNTS:
        parser.add_argument(f"--{name}", required=True, help="a text to measure on")
    parser.add_argument("--table", type=Path, default=Path("frontier.csv"), help="the plot goes beside it, as SVG")
    parser.add_argument("--methods", nargs="*", choices=METHODS, default=METHODS)
    parser.add_argument("--keep", nargs="+", type=float, default=(0.25, 0.35, 0.5, 0.7))
    parser.add_argument("--peer", help="the Python of an environment with llm-compressor 0.14, for sparsegpt")
    parser.add_argument("--cache", help="a folder that keeps convert's statistics between runs")
    parser.add_argument(
        "--also", nargs=2, action="append", default=[], metavar=("NAME", "MODEL"), help="a finished model, as a point"
    )
    options = parser.parse_args()
    if "sparsegpt" in options.methods and not options.peer:
        parser.error("sparsegpt needs --peer. Pass it, or leave sparsegpt out of --methods.")
    return options


def spaced_windows(tokenizer, file, length, count):
    ids = torch.tensor(tokenizer(Path(file).read_text(encoding="utf-8-sig"), verbose=False).input_ids)
    if len(ids) < length * count:
        raise SystemExit(f"{file} is too short for {count} windows of {length} tokens.")
    return ids.unfold(0, length, length)[torch.linspace(0, len(ids) // length - 1, count).long()]


@torch.no_grad()
def perplexity(model, windows):
    losses = [model(ids, labels=ids, use_cache=False).loss for ids in windows.split(1)]
    return math.exp(torch.stack(losses).double().mean())


def finished(name):
    model = Source(str(name), dtype="float32").model()
    return model, size_of(model)


def converted(options, scratch, mixer, keep):
    out = Path(scratch, f"{mixer}-{keep}")
    choices = {"mixer": mixer, "keep": keep, "data": options.train, "cache": options.cache or Path(scratch, "cache")}
    flags = [f"--{name}={value}" for name, value in {**choices, "dtype": "float32", "out": out}.items()]
    if status := structsurgeon(["convert", options.model, *flags]):
        raise SystemExit(status)
    return finished(out)


def wanted(options, tokenizer, calibration, scratch):
    """For each point its method, its keep, and a function that gives its model and that model's size."""
    source = Source(options.model, dtype="float32")
    makers = {
        "bidiag": functools.partial(converted, options, scratch, "bidiag"),
        "none": functools.partial(converted, options, scratch, "none"),
        "sparsegpt": lambda keep: by_sparsegpt(source.model(), keep, tokenizer, calibration, options.peer),
        "magnitude": lambda keep: by_magnitude(source.model(), keep),
        "svd": lambda keep: by_svd(source.model(), keep),
    }
    for name, model in [("original", options.model), *options.also]:
        yield name, kept_by(model), functools.partial(finished, model)
    if "int8" in options.methods:
        yield "int8", "", lambda: by_rounding(source.model())
    for method, keep in itertools.product(options.methods, options.keep):
        if method in makers:
            yield method, keep, functools.partial(makers[method], keep)


def kept_by(model):
    try:
        return Source(model).record()["recipe"]["keep"]
    except UserError:  # It is not one of ours.
        return ""


def read(table):
    return list(csv.DictReader(table.read_text(encoding="utf-8-sig").splitlines()))


def add(table, row):
    with table.open("a", encoding="utf-8", newline="") as file:
        csv.writer(file, lineterminator="\n").writerow(row)


def main():
    options = arguments()
    tokenizer = Source(options.model).processor()
    texts = [spaced_windows(tokenizer, getattr(options, name), WINDOW, count) for name, count in COUNTS.items()]
    calibration = spaced_windows(tokenizer, options.train, WINDOW, EFFORTS["default"].tokens // WINDOW)
    inputs = digest(options.model, tensors=[calibration, *texts])[:8]
    if not options.table.exists():
        add(options.table, COLUMNS)
    if any(row.get("inputs") != inputs for row in read(options.table)):
        raise SystemExit(f"{options.table} holds points of another model or other texts. Pass another --table.")
    with tempfile.TemporaryDirectory() as scratch:
        for method, keep, make in wanted(options, tokenizer, calibration, scratch):
            if (method, str(keep)) not in {(row["method"], row["keep"]) for row in read(options.table)}:
                model, size = make()
                figures = [f"{perplexity(model, windows):.2f}" for windows in texts]
                add(options.table, [method, keep, *size, *figures, inputs])
                print(f"Measured: {method} {keep}", file=sys.stderr)
    draw(read(options.table), options.table.with_suffix(".svg"))


if __name__ == "__main__":
    main()
