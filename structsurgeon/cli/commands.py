"""Each command: from its arguments to a job, and from the job's result to a screen."""

import shlex
import sys
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from ..checkpoint.hub import push, require_access
from ..jobs.bench import bench
from ..jobs.convert_folder import convert_to_folder, default_folder
from ..jobs.diagnose import diagnose
from ..jobs.evaluate import evaluate
from ..jobs.export import export
from ..jobs.finetune import finetune
from ..jobs.inspect import inspect
from ..jobs.training.options import Options
from ..recipe import Recipe
from ..summary import (
    describe_machine,
    describe_training,
    diagnosis_table,
    evaluation_table,
    layer_table,
    speed_rows,
    summarize,
    table,
)
from .arguments import choices_from, columns_from


class Outcome(NamedTuple):
    result: dict[str, Any]
    screen: str


def _convert(arguments: Namespace) -> Outcome:
    recipe = choices_from(arguments, Recipe)
    out = Path(arguments.out) if arguments.out else default_folder(arguments.model, recipe)
    _before_work(arguments)
    options = _picked(arguments, "data", "eval_data", "overwrite", "device", "cache")
    report = convert_to_folder(arguments.model, recipe, out, columns=columns_from(arguments), **options)
    saved = _after_work(arguments, out)
    return Outcome(report, f"{summarize(report)}\n\n{saved} Next:\n  {_next_command(report, out)}")


def _next_command(report: dict[str, Any], out: Path) -> str:
    if report["samples"]:
        use = f"transformers.pipeline('text-generation', {str(out)!r})('Once upon a time', max_new_tokens=30)"
    else:
        use = f"transformers.AutoModel.from_pretrained({str(out)!r})"
    code = f"import structsurgeon, transformers; print({use})"
    plain = not set(code) & set('"$`\\!')
    return f"{shlex.quote(sys.executable)} -c " + (f'"{code}"' if plain else shlex.quote(code))


def _inspect(arguments: Namespace) -> Outcome:
    recipe = choices_from(arguments, Recipe)
    if arguments.diagnose:
        result = diagnose(arguments.model, recipe)
        return Outcome(result, diagnosis_table(result["mixers"]))
    report = inspect(arguments.model, recipe)
    return Outcome(report, f"A dry run of {summarize(report)}\n\n{layer_table(report)}")


def _finetune(arguments: Namespace) -> Outcome | None:
    choices, out = choices_from(arguments, Options), Path(arguments.out)
    _before_work(arguments)
    options = _picked(arguments, "eval_data", "teacher", "overwrite", "device", "log_with")
    report = finetune(arguments.model, arguments.data, out, choices, columns=columns_from(arguments), **options)
    if report is None:
        return None
    summary = summarize(report) if "layers" in report else describe_training(report["training"][-1])
    return Outcome(report, f"{summary}\n\n{_after_work(arguments, out)}")


def _evaluate(arguments: Namespace) -> Outcome:
    options = _picked(arguments, "against", "max_tokens", "device")
    result = evaluate(arguments.model, arguments.data, columns=columns_from(arguments), **options)
    return Outcome(result, evaluation_table(result))


def _bench(arguments: Namespace) -> Outcome:
    result = bench(arguments.model, arguments.against, arguments.device)
    speed = result["speed"]
    return Outcome(result, table([(describe_machine(speed), "original", "converted", ""), *speed_rows(speed)]))


def _export(arguments: Namespace) -> Outcome:
    _before_work(arguments)
    report = export(arguments.model, Path(arguments.out), overwrite=arguments.overwrite)
    return Outcome(report, f"{_after_work(arguments, Path(arguments.out))} It loads without structsurgeon.")


def _push(arguments: Namespace) -> Outcome:
    require_access(arguments.repo)
    result = push(Path(arguments.model), arguments.repo, private=arguments.private)
    return Outcome(result, f"Pushed: {result['url']}")


def _before_work(arguments: Namespace) -> None:
    if arguments.push_to_hub:
        require_access(arguments.push_to_hub)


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
    "evaluate": _evaluate,
    "bench": _bench,
    "export": _export,
    "push": _push,
}
