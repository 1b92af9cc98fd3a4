"""The `structsurgeon` command."""

import argparse
import contextlib
import json
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from ..errors import UserError
from ..jobs.bench import bench
from ..jobs.convert_folder import convert_to_folder, default_folder
from ..jobs.diagnose import diagnose
from ..jobs.inspect import inspect
from ..summary import Report, diagnosis_table, layer_table, speed_rows, summarize, table
from .arguments import build_parser, recipe_from


def main(argv: Sequence[str] | None = None) -> int:
    arguments = build_parser().parse_args(argv)
    try:
        with contextlib.redirect_stdout(sys.stderr):  # Standard output is for the result alone.
            result, screen = _COMMANDS[arguments.command](arguments)
    except UserError as error:
        print(f"structsurgeon: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("structsurgeon: interrupted.", file=sys.stderr)
        return 130
    print(json.dumps(result) if arguments.json else screen)
    return 0


def _convert(arguments: argparse.Namespace) -> tuple[Report, str]:
    recipe = recipe_from(arguments)
    out = Path(arguments.out) if arguments.out else default_folder(arguments.model, recipe)
    options = {name: getattr(arguments, name) for name in ("data", "eval_data", "overwrite", "device", "cache")}
    report = convert_to_folder(arguments.model, recipe, out, **options)
    return report, f"{summarize(report)}\n\nSaved in {out}. Next:\n  {_next_command(report, out)}"


def _next_command(report: Report, out: Path) -> str:
    if report["samples"]:
        use = f"transformers.pipeline('text-generation', {str(out)!r})('Once upon a time', max_new_tokens=30)"
    else:
        use = f"transformers.AutoModel.from_pretrained({str(out)!r})"
    code = f"import structsurgeon, transformers; print({use})"
    plain = not set(code) & set('"$`\\!')
    return f"{shlex.quote(sys.executable)} -c " + (f'"{code}"' if plain else shlex.quote(code))


def _inspect(arguments: argparse.Namespace) -> tuple[Report, str]:
    if arguments.diagnose:
        result = diagnose(arguments.model, recipe_from(arguments))
        return result, diagnosis_table(result["mixers"])
    report = inspect(arguments.model, recipe_from(arguments))
    return report, f"A dry run of {summarize(report)}\n\n{layer_table(report)}"


def _bench(arguments: argparse.Namespace) -> tuple[Report, str]:
    result = bench(arguments.model, arguments.against, arguments.device)
    speed = result["speed"]
    heading = f"{speed['device']}, {speed['dtype']}, {speed['threads']} threads"
    return result, table([(heading, "original", "converted", ""), *speed_rows(speed)])


_COMMANDS = {"convert": _convert, "inspect": _inspect, "bench": _bench}
