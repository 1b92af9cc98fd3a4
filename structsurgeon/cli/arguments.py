"""The commands and their options."""

import argparse
import dataclasses

from ..cores import CORES
from ..fitting.effort import EFFORTS
from ..mixers import MIXERS
from ..recipe import INSERTIONS, NO_MIXER, Recipe


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="structsurgeon", description="Make a pretrained Hugging Face model smaller.", allow_abbrev=False
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        added.add_argument("model", metavar="MODEL", help="a Hub id or a folder")
        added.add_argument("--device", default="cpu", help="a torch device, such as cuda (default: cpu)")
        added.add_argument("--json", action="store_true", help="print one JSON object on standard output")
        return added

    _conversion_options(command("convert", "replace a model's projections, and save the result"))
    inspect = command("inspect", "show what convert would replace and save, without reading weights")
    _conversion_options(inspect)
    inspect.add_argument("--diagnose", action="store_true", help="measure each mixer of a converted checkpoint")
    bench = command("bench", "time a converted model against its original")
    bench.add_argument("--against", metavar="MODEL", help="the original (default: the one it was converted from)")
    return parser


def recipe_from(arguments: argparse.Namespace) -> Recipe:
    given = {field.name: getattr(arguments, field.name) for field in dataclasses.fields(Recipe)}
    given |= {name: tuple(given[name] or ()) for name in ("targets", "exclude")}
    return Recipe(**{name: value for name, value in given.items() if value is not None})


def _conversion_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--mixer", help=f"{', '.join([*MIXERS, NO_MIXER])} (default: {Recipe.mixer})")
    add("--core", help=f"{', '.join(CORES)} (default: {Recipe.core})")
    add("--keep", type=float, help=f"the fraction of the targeted layers' values that remains (default: {Recipe.keep})")
    add(
        "--targets",
        action="append",
        metavar="PATTERN",
        help="a name suffix, a glob, attention or mlp; may be repeated (default: every projection in the blocks)",
    )
    add("--exclude", action="append", metavar="PATTERN", help="layers to leave alone; may be repeated")
    add("--insert", metavar="WHERE", help=f"add mixers and replace nothing: {', '.join(INSERTIONS)}")
    add("--data", help="a text file, or a folder of .txt files, to calibrate on (default: the model's own samples)")
    add("--eval-data", metavar="DATA", help="text to measure on (default: the last tenth of --data)")
    add("--effort", help=f"{', '.join(EFFORTS)} (default: {Recipe.effort})")
    add("--out", metavar="DIR", help="where to save (default: <model name>-<mixer>)")
    add("--overwrite", action="store_true", help="replace an earlier checkpoint in --out")
    add("--seed", type=int, metavar="N", help=f"for the choice of calibration data (default: {Recipe.seed})")
    add("--cache", metavar="DIR", help="keep the calibration statistics here, and reuse them for the same data")
