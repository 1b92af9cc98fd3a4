"""Draw quality against whole-model size, for structsurgeon and its rivals.

Each point is added to the table as soon as it is measured. A second run measures only those that the table lacks.
"""

import argparse
import csv
import functools
import importlib.util
import math
import sys
import tempfile
from pathlib import Path

import torch
from drawing import BYTES, VALUES, draw
from rivals import by_hqq, by_magnitude, by_rounding, by_sparsegpt, by_svd

from structsurgeon import UserError
from structsurgeon.checkpoint.folder import digest
from structsurgeon.checkpoint.size import size_of
from structsurgeon.cli.main import main as structsurgeon
from structsurgeon.models.source import Source
from structsurgeon.recipes.effort import EFFORTS

METHODS = "trellis", "bidiag", "none", "hqq", "sparsegpt", "magnitude", "svd", "int8"
COLUMNS = "method", "setting", "values", "bytes", "wiki", "web", "inputs"
WINDOW, COUNTS = 1024, {"wiki": 12, "web": 6}


def arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--train", required=True, help="the text to calibrate on")
    for name in COUNTS:
        parser.add_argument(f"--{name}", required=True, help="a text to measure on")
    parser.add_argument("--table", type=Path, default=Path("frontier.csv"), help="the plots go beside it, as SVG")
    parser.add_argument("--methods", nargs="*", choices=METHODS, default=METHODS)
    parser.add_argument("--keep", nargs="+", type=float, default=(0.25, 0.35, 0.5, 0.7))
    parser.add_argument("--bits", nargs="+", type=float, default=(3, 4), help="for trellis and hqq")
    parser.add_argument("--peer", help="the Python of an environment with llm-compressor 0.14, for sparsegpt")
    parser.add_argument("--cache", help="a folder that keeps convert's statistics between runs")
    parser.add_argument(
        "--also", nargs=2, action="append", default=[], metavar=("NAME", "MODEL"), help="a finished model, as a point"
    )
    parser.add_argument(
        "--given",
        nargs=5,
        action="append",
        default=[],
        metavar=("NAME", "SETTING", "MB", "WIKI", "WEB"),
        help="a point measured elsewhere on the same windows, with its perplexities as ratios to the original's",
    )
    options = parser.parse_args()
    if "hqq" in options.methods and not importlib.util.find_spec("hqq"):
        parser.error("hqq needs `pip install hqq`. Install it, or leave hqq out of --methods.")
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
    """One of ours counts with its files. Another model counts in float32, since its files may hold unused tensors."""
    source = Source(str(name), dtype="float32")
    size = size_of(model := source.model())
    return model, size._replace(bytes=source.stored_bytes()) if recipe_of(name) else size


def converted(options, scratch, mixer, option, setting):
    out = Path(scratch, f"{mixer}-{option}-{setting}")
    choices = {"mixer": mixer, option: setting, "data": options.train, "cache": options.cache or Path(scratch, "cache")}
    flags = [f"--{name}={value}" for name, value in {**choices, "dtype": "float32", "out": out}.items()]
    if status := structsurgeon(["convert", options.model, *flags]):
        raise SystemExit(status)
    return finished(out)


def wanted(options, tokenizer, calibration, scratch):
    """For each point its method, its setting, and a function that gives its model and that model's size."""
    source = Source(options.model, dtype="float32")
    by_keep = {
        "bidiag": functools.partial(converted, options, scratch, "bidiag", "keep"),
        "none": functools.partial(converted, options, scratch, "none", "keep"),
        "sparsegpt": lambda keep: by_sparsegpt(source.model(), keep, tokenizer, calibration, options.peer),
        "magnitude": lambda keep: by_magnitude(source.model(), keep),
        "svd": lambda keep: by_svd(source.model(), keep),
    }
    by_bits = {
        "trellis": functools.partial(converted, options, scratch, "bidiag", "bits"),
        "hqq": lambda bits: by_hqq(source.model(), int(bits) if bits == int(bits) else bits),
    }
    for name, model in [("original", options.model), *options.also]:
        yield name, setting_of(model), functools.partial(finished, model)
    if "int8" in options.methods:
        yield "int8", "", lambda: by_rounding(source.model())
    for method in options.methods:
        for makers, settings in ((by_keep, options.keep), (by_bits, options.bits)):
            for setting in settings if method in makers else ():
                yield method, f"{setting:g}", functools.partial(makers[method], setting)


def recipe_of(model):
    try:
        return Source(str(model)).record()["recipe"]
    except UserError:  # It is not one of ours.
        return {}


def setting_of(model):
    recipe = recipe_of(model)
    setting = recipe.get("size") or recipe.get("bits") or recipe.get("keep") or ""
    return f"{setting:g}" if isinstance(setting, float) else str(setting)


def read(table):
    return list(csv.DictReader(table.read_text(encoding="utf-8-sig").splitlines()))


def add(table, row):
    with table.open("a", encoding="utf-8", newline="") as file:
        csv.writer(file, lineterminator="\n").writerow(row)


def holds(table, method, setting):
    return any((row["method"], row["setting"]) == (method, setting) for row in read(table))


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
        for method, setting, make in wanted(options, tokenizer, calibration, scratch):
            if not holds(options.table, method, setting):
                model, size = make()
                figures = [f"{perplexity(model, windows):.2f}" for windows in texts]
                add(options.table, [method, setting, *size, *figures, inputs])
                print(f"Measured: {method} {setting}", file=sys.stderr)
    original = next(row for row in read(options.table) if row["method"] == "original")
    for method, setting, megabytes, *ratios in options.given:
        if not holds(options.table, method, setting):
            figures = [
                f"{float(ratio) * float(original[name]):.2f}" for name, ratio in zip(COUNTS, ratios, strict=True)
            ]
            add(options.table, [method, setting, "", round(1e6 * float(megabytes)), *figures, inputs])
    draw(read(options.table), BYTES, options.table.with_suffix(".svg"))
    draw(read(options.table), VALUES, options.table.with_name(f"{options.table.stem}-values.svg"))


if __name__ == "__main__":
    main()
