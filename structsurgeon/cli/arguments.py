"""The commands and their options."""

import argparse
import dataclasses
from typing import Any

from .. import __version__
from ..recipes.effort import EFFORTS
from ..recipes.recipe import DTYPES, INSERTIONS, NO_MIXER, PRUNING_CORE, Recipe
from ..recipes.training import LEARNING_RATES, PRECISIONS, Options
from ..registry import CORES, MIXERS
from .examples import examples_of

_DATA = "a text file, a table, a folder or archive of those or of images or sounds, or a Hub data set"


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="structsurgeon", description="Make a pretrained Hugging Face model smaller.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, *, device: str | None = "cpu") -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        added.epilog, added.formatter_class = examples_of(name), argparse.RawDescriptionHelpFormatter
        added.add_argument("--json", action="store_true", help="print one JSON object on standard output")
        if name != "patches":
            added.add_argument("model", metavar="MODEL", help="a Hub id or a folder")
        if name not in ("patches", "push", "add-loader"):
            added.add_argument("--revision", help="the model's branch, tag or commit on the Hub")
            added.add_argument("--dtype", help=f"{', '.join(DTYPES)} (default: auto, the model's own)")
            added.add_argument("--trust-remote-code", action="store_true", help="run code that comes with the model")
            added.add_argument("--device", default=device, help=f"such as cuda (default: {device or 'the fastest'})")
        return added

    convert = command("convert", "quantize a model or replace its projections, and save the result")
    _conversion_options(convert)
    least = "in place of --bits: find the smallest model"
    convert.add_argument("--max-perplexity-ratio", type=float, metavar="R", help=f"{least} within this, such as 1.1")
    convert.add_argument("--max-accuracy-drop", type=float, metavar="P", help=f"{least} that loses at most P points")
    inspect = command("inspect", "show what convert would replace, save and cost, without reading weights")
    _conversion_options(inspect)
    inspect.add_argument("--diagnose", action="store_true", help="measure each mixer of a converted checkpoint")
    _training_options(command("finetune", "train a converted model, to win back quality", device=None))

    run = command("run", "try a model on its own task: a chat, a completion, labels, entities, a ranking, a transcript")
    run.add_argument("inputs", nargs="*", metavar="INPUT", help="texts or a file (default: a chat, or an example)")
    other = "also show this model's answer (default: the original's)"
    run.add_argument("--against", nargs="?", const="", metavar="MODEL", help=other)
    run.add_argument("--max-new-tokens", type=int, default=128, metavar="N", help="for each answer (default: 128)")

    evaluate = command("evaluate", "measure a model's perplexity, or its accuracy and F1")
    evaluate.add_argument("--data", required=True, help=_DATA)
    evaluate.add_argument("--against", metavar="MODEL", help="compare with this model, such as the original")
    evaluate.add_argument("--max-tokens", type=int, metavar="N", help="stop after about N tokens (default: use all)")
    _reading_options(evaluate, held_out=False)

    bench = command("bench", "time a converted model, or its ONNX export, against the original")
    bench.add_argument("--against", metavar="MODEL", help="the original (default: the one it was converted from)")
    bench.add_argument("--compile", action="store_true", help="also time compiled decoding, with a static cache")
    export = command("export", "save a converted model as a plain dense checkpoint, or as ONNX")
    export.add_argument("--format", default="dense", help="dense or onnx (default: dense)")
    export.add_argument("--products", help="onnx's matmuls: low-bit (default), or int8, which is faster at prefill")
    last = "onnx: compute only the last token's logits, which is all that generation needs"
    export.add_argument("--last-logits", action="store_true", default=None, help=last)
    _output_options(export, default=None)
    command("add-loader", "let tools that take only a name open a checkpoint folder")
    push = command("push", "upload a checkpoint folder to the Hub")
    push.add_argument("repo", metavar="REPO", help="such as your-name/gpt2-bidiag")
    push.add_argument("--private", action="store_true", help="create the repository as private")
    _add_file_option(push, "upload")
    patches = command("patches", "list the recipes that --patch takes by name")
    patches.add_argument("name", nargs="?", metavar="NAME", help="print this recipe")
    return parser


def given(arguments: argparse.Namespace, kind: type) -> dict[str, Any]:
    """The flags that were passed, of those named like the fields of the dataclass `kind`."""
    values = {field.name: getattr(arguments, field.name, None) for field in dataclasses.fields(kind)}
    return {name: tuple(v) if isinstance(v, list) else v for name, v in values.items() if v is not None}


class _OneOrMore(argparse.Action):
    """A flag's one value as it is, and a tuple where the flag is repeated with others."""

    def __call__(self, parser: object, namespace: argparse.Namespace, value: object, flag: object = None) -> None:
        before = getattr(namespace, self.dest) or ()
        values = tuple(dict.fromkeys([*([before] if isinstance(before, str) else before), value]))
        setattr(namespace, self.dest, values if len(values) > 1 else value)


def _reading_options(parser: argparse.ArgumentParser, *, held_out: bool = True) -> None:
    add = parser.add_argument
    add("--data-config", metavar="NAME", help="a Hub data set's config")
    add("--split", metavar="NAME", help="the split of a Hub data set, folder or archive (default: train)")
    if held_out:
        add("--eval-split", metavar="NAME", help="the split to measure on, of --eval-data or else of --data")
    add("--text-column", action=_OneOrMore, metavar="NAME", help="a table's text column, if not found; twice for pairs")
    add("--label-column", metavar="NAME", help="a table's label column, if it is not found")


def _output_options(parser: argparse.ArgumentParser, default: str | None) -> None:
    add = parser.add_argument
    add("--out", metavar="DIR", required=not default, help="where to save" + f" (default: {default})" * bool(default))
    add("--overwrite", action="store_true", help="replace an earlier checkpoint in --out")
    add("--push-to-hub", metavar="REPO", help="then upload the result")
    add("--private", action="store_true", help="create that repository as private")
    _add_file_option(parser, "copy, and later upload,")


def _add_file_option(parser: argparse.ArgumentParser, verb: str) -> None:
    text = f"also {verb} this file, folder or glob of MODEL's; may be repeated (default: only what a model needs)"
    parser.add_argument("--add-file", action="append", default=[], dest="add_files", metavar="PATTERN", help=text)


def _training_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--data", help=f"{_DATA} (default: for a causal model, the teacher's samples)")
    add("--eval-data", metavar="DATA", help="data that chooses the best state (default: a held-out part of --data)")
    _reading_options(parser)
    _output_options(parser, default=None)
    add("--method", help=f"{', '.join(LEARNING_RATES)} (default: {Options.method})")
    add("--max-tokens", type=int, metavar="N", help="a limit; with none, the run is one pass over the data")
    add("--max-steps", type=int, metavar="N", help="a limit")
    add("--max-minutes", type=float, metavar="M", help="a limit")
    rates = ", ".join(f"{rate:g} for {method}" for method, rate in LEARNING_RATES.items())
    rates += "; full on a quantized model as for mixers"
    add("--learning-rate", type=float, metavar="RATE", help=f"Adam's peak rate (default: {rates})")
    add("--batch-tokens", type=int, metavar="N", help=f"tokens in one forward pass (default: {Options.batch_tokens})")
    add("--batches-per-step", type=int, metavar="N", help="over all processes (default: 2, or one for each)")
    add("--teacher", metavar="MODEL", help="the model to distil from (default: the original)")
    add("--task-weight", type=float, metavar="W", help="the task loss's share (default: 0.5 with labels, else 0)")
    add("--lora-rank", type=int, metavar="R", help=f"for --method lora (default: {Options.lora_rank})")
    add("--evaluations", type=int, metavar="N", help=f"how often to measure (default: {Options.evaluations} times)")
    add("--gradient-checkpointing", action="store_true", help="recompute activations, to save memory")
    add("--mixed-precision", help=f"{', '.join(PRECISIONS)} (default: as Accelerate is configured)")
    add("--log-with", metavar="TRACKER", help="one of Accelerate's trackers, such as tensorboard")
    add("--seed", type=int, metavar="N", help=f"for the order of the data (default: {Options.seed})")


def _conversion_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--patch", metavar="NAME_OR_FILE", help="a recipe, which the other options override")
    add("--mixer", help=f"{', '.join([*MIXERS, NO_MIXER])} (default: {Recipe.mixer})")
    add("--core", help=f"{', '.join(CORES)} (default: {Recipe.core}, or with --keep {PRUNING_CORE})")
    add("--bits", type=float, metavar="B", help=f"the mean bits per weight, up to 8 (default: {Recipe.bits:g})")
    add("--keep", type=float, help="in place of --bits: prune, and keep this share of the parameters, such as 0.5")
    add("--size", metavar="SIZE", help="in place of --bits: the most that the weight files may take, such as 60MB")
    add(
        "--runtime",
        help="gguf: write a file for llama.cpp, Ollama and LM Studio (default: 4.5 bits); vllm: write a checkpoint "
        "for vLLM; onnx: use only the codes that ONNX Runtime multiplies by",
    )
    add("--like", metavar="FILE", help="a float GGUF file of MODEL, for an architecture that is not built in")
    add("--depth", type=int, metavar="N", help="the most factors in one mixer (default: set by --effort)")
    add(
        "--targets",
        action="append",
        metavar="PATTERN",
        help="a name suffix, a glob, attention, attention-output, mlp, experts, convolutions, embeddings or head; "
        "may be repeated (default: the projections in the blocks, and except with --keep the last four too)",
    )
    add("--exclude", action="append", metavar="PATTERN", help="layers to leave alone; may be repeated")
    add("--insert", metavar="WHERE", help=f"add mixers and replace nothing: {', '.join(INSERTIONS)}")
    add("--data", help=f"{_DATA}, to calibrate on (default: a causal model's own samples, or built-in text)")
    add("--eval-data", metavar="DATA", help="data to measure on (default: a tenth to a half of that, or new samples)")
    _reading_options(parser)
    add("--effort", help=f"{', '.join(EFFORTS)} (default: {Recipe.effort})")
    add("--calibration-tokens", type=int, metavar="N", help="how much to fit on, or 0 for none (default: by --effort)")
    shares = "default: 0.5 at --effort best, 0.125 at the default effort when quantizing, else 0"
    add("--sample-share", type=float, metavar="F", help=f"how much of that a causal model writes itself ({shares})")
    add("--stream", action="store_true", help="hold one block on the device at a time (default: if the model is large)")
    _output_options(parser, default="<model name>-<mixer>, or -gguf or -vllm")
    add("--seed", type=int, metavar="N", help=f"for the choice of calibration data (default: {Recipe.seed})")
    add("--cache", metavar="DIR", help="keep the Hessians and Fisher factors here, and reuse them for the same data")
