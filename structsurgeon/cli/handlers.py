"""Each command: from its arguments to its function, and from the result to a screen."""

import shlex
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from ..checkpoint.hub import push, require_access
from ..checkpoint.save import read_report
from ..commands.add_loader import add_loader
from ..commands.bench import bench
from ..commands.convert import convert_to_folder, default_folder
from ..commands.diagnose import diagnose
from ..commands.evaluate import evaluate
from ..commands.export import FORMATS
from ..commands.finetune import finetune
from ..commands.inspect import inspect
from ..commands.run import run, use_for
from ..errors import UserError, require_choice
from ..models.source import Source
from ..pipeline.search import Limit
from ..recipes.file import read_recipe, shipped
from ..recipes.recipe import Inputs, Recipe
from ..recipes.training import Options
from ..registry import RUNTIME_FORMATS
from ..report.schema import Report
from ..report.screen import describe_onnx, describe_training, summarize
from ..report.usage import runtime_commands
from .arguments import given
from .screens import bench_table, describe_costs, diagnosis_table, evaluation_table, layer_table


class Outcome(NamedTuple):
    result: Mapping[str, Any]
    screen: str


def _source(arguments: Namespace) -> Source:
    return Source(arguments.model, **given(arguments, Source))


def _source_and_recipe(arguments: Namespace) -> tuple[Source, Recipe]:
    recipe = read_recipe(arguments.patch).overridden(**given(arguments, Recipe))
    return Source(arguments.model, recipe.revision, recipe.dtype, arguments.trust_remote_code), recipe


def _convert(arguments: Namespace) -> Outcome | None:
    source, recipe = _source_and_recipe(arguments)
    out = Path(arguments.out) if arguments.out else default_folder(source, recipe)
    limit = Limit.given(arguments.max_perplexity_ratio, arguments.max_accuracy_drop, recipe, vars(arguments))
    _before_work(arguments)
    options = _picked(arguments, "overwrite", "device", "stream", "cache", "add_files", "like")
    report = convert_to_folder(source, recipe, out, limit=limit, **options)
    if report is None:
        return None
    saved = _after_work(arguments, out)
    return Outcome(report, f"{summarize(report)}\n\n{saved} Next:\n  {_next_command(report, out, source)}")


def _next_command(report: Report, out: Path, source: Source) -> str:
    if commands := runtime_commands(report, str(out)):
        return "\n  ".join(commands)
    folder = f"./{out}" if str(out).startswith("-") else str(out)
    trust = ["--trust-remote-code"] * source.trust_remote_code
    if report["recipe"].get("runtime") == "onnx":
        exported = f"{folder if out.name else out.resolve()}-onnx"
        return shlex.join(["structsurgeon", "export", folder, "--format", "onnx", "--out", exported, *trust])
    try:
        use = use_for(Source(folder, trust_remote_code=source.trust_remote_code))
        command = ["run", folder, *use.example * use.reads_files]
    except UserError:
        command = ["evaluate", folder, "--against", source.name, "--data", "YOUR_DATA"]
    return shlex.join(["structsurgeon", *command, *trust])


def _run(arguments: Namespace) -> Outcome | None:
    typed, write = _typed() if sys.stdin.isatty() else None, (lambda _: None) if arguments.json else arguments.write
    options = _picked(arguments, "against", "device")
    result = run(
        _source(arguments), arguments.inputs, write, typed=typed, new_tokens=arguments.max_new_tokens, **options
    )
    return Outcome(result, "") if arguments.json else None


def _typed() -> Iterator[str]:
    print("Type a message. Ctrl-D ends the chat.", file=sys.stderr)
    with suppress(EOFError):
        while True:
            print("> ", end="", file=sys.stderr, flush=True)
            yield input()


def _inspect(arguments: Namespace) -> Outcome:
    source, recipe = _source_and_recipe(arguments)
    if arguments.diagnose:
        result = diagnose(source, recipe)
        return Outcome(result, diagnosis_table(result["mixers"]))
    report = inspect(source, recipe, arguments.like, arguments.device, arguments.stream)
    return Outcome(report, f"A dry run of {summarize(report)}\n\n{layer_table(report)}{describe_costs(report)}")


def _finetune(arguments: Namespace) -> Outcome | None:
    choices, out = Options(**given(arguments, Options)), Path(arguments.out)
    _before_work(arguments)
    options = _picked(arguments, "teacher", "overwrite", "device", "log_with", "add_files")
    report = finetune(_source(arguments), Inputs(**given(arguments, Inputs)), out, choices, **options)
    if report is None:
        return None
    summary = summarize(report) if "layers" in report else describe_training(report["training"][-1])
    return Outcome(report, f"{summary}\n\n{_after_work(arguments, out)}")


def _evaluate(arguments: Namespace) -> Outcome:
    options = _picked(arguments, "against", "max_tokens", "device")
    result = evaluate(_source(arguments), Inputs(**given(arguments, Inputs)), **options)
    return Outcome(result, evaluation_table(result))


def _bench(arguments: Namespace) -> Outcome:
    result = bench(_source(arguments), arguments.against, arguments.device, compiled=arguments.compile)
    return Outcome(result, bench_table(result))


def _export(arguments: Namespace) -> Outcome:
    if arguments.format in RUNTIME_FORMATS:
        source = _source(arguments)
        original = source.original(None, read_report(source)) or source
        command = ["structsurgeon", "convert", original.name, "--runtime", arguments.format]
        command += ["--revision", original.revision] if original.revision else []
        raise UserError(
            f"That runtime has types of its own, which are fitted to the original:\n  {shlex.join(command)}"
        )
    require_choice("--format", arguments.format, FORMATS)
    options = _picked(arguments, "overwrite", "device", "add_files")
    for name, value in _picked(arguments, "products", "last_logits").items():
        if value is not None:
            if arguments.format != "onnx":
                raise UserError(f"--{name.replace('_', '-')} is for --format onnx.")
            options[name] = value
    _before_work(arguments)
    out = Path(arguments.out)
    report = FORMATS[arguments.format](_source(arguments), out, **options)
    saved = f"{_after_work(arguments, out)} It loads without structsurgeon."
    return Outcome(report, f"{describe_onnx(report['onnx'])}\n\n{saved}" if "onnx" in report else saved)


def _add_loader(arguments: Namespace) -> Outcome:
    result = add_loader(Source(arguments.model))
    return Outcome(result, f"Added {result['file']}. Tools now open {arguments.model} with trust_remote_code.")


def _push(arguments: Namespace) -> Outcome:
    result = push(Path(arguments.model), arguments.repo, private=arguments.private, add_files=arguments.add_files)
    return Outcome(result, f"Pushed: {result['url']}")


def _patches(arguments: Namespace) -> Outcome:
    """A recipe's first line is a comment that says what it is for."""
    texts = shipped()
    if arguments.name is not None:
        require_choice("The recipe", arguments.name, texts)
        return Outcome({"name": arguments.name, "text": texts[arguments.name]}, texts[arguments.name].rstrip())
    summaries = {name: text.partition("\n")[0].removeprefix("# ") for name, text in texts.items()}
    return Outcome({"patches": summaries}, "\n".join(f"{name:<18}{line}" for name, line in summaries.items()))


def _before_work(arguments: Namespace) -> None:
    if arguments.push_to_hub:
        require_access(arguments.push_to_hub, private=arguments.private)


def _after_work(arguments: Namespace, out: Path) -> str:
    if not arguments.push_to_hub:
        return f"Saved in {out}."
    push(out, arguments.push_to_hub, private=arguments.private)
    return f"Saved in {out}, and pushed to {arguments.push_to_hub}."


def _picked(arguments: Namespace, *names: str) -> dict[str, Any]:
    return {name: getattr(arguments, name) for name in names}


COMMANDS: dict[str, Callable[[Namespace], Outcome | None]] = {
    "convert": _convert,
    "inspect": _inspect,
    "finetune": _finetune,
    "run": _run,
    "evaluate": _evaluate,
    "bench": _bench,
    "export": _export,
    "add-loader": _add_loader,
    "push": _push,
    "patches": _patches,
}
