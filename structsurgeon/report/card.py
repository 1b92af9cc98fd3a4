"""The model card."""

import re
from collections.abc import Iterator
from html import escape
from pathlib import Path

import yaml

from ..registry import STUB
from .escapes import harmless
from .schema import Layer, Report
from .screen import (
    describe_change,
    describe_samples,
    describe_skipped,
    describe_verdict,
    notes_of,
    onnx_lines,
    result_rows,
)
from .usage import example_of, javascript_example, runtime_commands, usage_of

CARD, PLOT = "README.md", "layers.svg"
_MARKUP = re.compile(r"[][\\`*_<>|&#~$@]|:(?=\S)|(?<=www)\.", re.IGNORECASE)


def write_card(folder: Path, report: Report, name: str) -> None:
    (folder / CARD).write_text(model_card(report, folder, name), encoding="utf-8")
    if _has_errors(report):
        (folder / PLOT).write_text(_plot(report["layers"]), encoding="utf-8")


def model_card(report: Report, folder: Path, name: str) -> str:
    """Whatever came from a user or a model is escaped or stands inside a code fence, so it stays text."""
    library, imports, call = ("gguf", "", "") if "gguf" in report else usage_of(report, folder, name)
    usage = "" if "gguf" in report else f"{imports}\n\nmodel = {call}{example_of(report, folder, name)}"
    metadata = {"library_name": library, "tags": ["structsurgeon"], **report.get("source_card", {})}
    if "gguf" in report:
        metadata["library_name"] = library
    if "base_model" in metadata:  # Of the Hub's four relations, this one stands for any kind of compression.
        metadata["base_model_relation"] = "finetune" if report["recipe"].get("insert") else "quantized"
    original = metadata.get("base_model") or Path(report["source"] or "a model").name
    paragraphs = [f"---\n{yaml.safe_dump(metadata)}---", f"# {_text(Path(name).name or folder.resolve().name)}"]
    paragraphs.append(f"This is {_text(original)}, converted by structsurgeon.")
    if "layers" not in report:
        paragraphs.append("It was saved without its report, so its quality is not known.")
    paragraphs.append("## Use")
    if "onnx" in report:
        paragraphs += _onnx_usage(report, folder, name)
    elif "gguf" in report:
        commands = _fenced("\n".join(runtime_commands(report, ".")), "sh")
        paragraphs += ["This is a GGUF file, for Ollama, llama.cpp and LM Studio. In its folder:", commands]
    elif commands := "\n".join(runtime_commands(report, name)):
        paragraphs += ["This is a compressed-tensors checkpoint, for vLLM.", _fenced(commands, "sh")]
        paragraphs += ["transformers opens it too, after `pip install compressed-tensors`.", _fenced(usage, "python")]
    elif report.get("exported"):
        paragraphs += ["This is a dense export, for any runtime.", _fenced(usage, "python")]
    else:
        paragraphs += [
            "Install structsurgeon with `pip install .` in a clone of its repository. It is not on PyPI.",
            _fenced(f"import structsurgeon  # lets transformers load this checkpoint\n{usage}", "python"),
        ]
    if (folder / STUB).exists():
        paragraphs.append(f"A tool that takes only a name needs `trust_remote_code`: `{STUB}` then does that import.")
    return "\n\n".join([*paragraphs, *(_results(report) if "layers" in report else ())]) + "\n"


def _onnx_usage(report: Report, folder: Path, name: str) -> Iterator[str]:
    file = "onnx/model.onnx" if "version" in report["onnx"] else "model.onnx"
    yield "This is an ONNX export, which needs nothing of structsurgeon."
    if "version" in report["onnx"] and (example := javascript_example(report, folder, name)):
        yield from ("In JavaScript, after `npm install @huggingface/transformers`:", _fenced(example, "js"))
    yield "In Python, in the model's folder, after `pip install onnxruntime`:"
    yield _fenced(f'import onnxruntime\n\nsession = onnxruntime.InferenceSession("{file}")', "python")
    yield "\n".join(f"- {_text(line)}" for line in onnx_lines(report["onnx"]))


def _results(report: Report) -> Iterator[str]:
    rows = [("", "Original", "This model", "Ratio"), *result_rows(report)[1:]]
    lines = [f"| {' | '.join(map(_text, row))} |" for row in rows]
    notes = [f"Warning: {warning}" for warning in report.get("warnings", ())]
    notes += [f"Converted with {describe_change(report)}.", *notes_of(report), *describe_skipped(report).splitlines()]
    yield "## Results"
    yield "\n".join([lines[0], "|---|---:|---:|---:|", *lines[1:]])
    yield _text(describe_verdict(report))
    yield "\n".join(f"- {_text(note)}" for note in notes)
    if samples := describe_samples(report):
        yield _fenced(samples, "text")
    yield "`report.json` has each layer's details."
    if _has_errors(report):
        yield f"![The error of each layer at conversion]({PLOT})"


def _text(text: object) -> str:
    """On one line, with nothing that Markdown would take for markup or turn into a link."""
    return _MARKUP.sub(r"\\\g<0>", harmless(" ".join(str(text).split())))


def _has_errors(report: Report) -> bool:
    return any(layer["error"] for layer in report.get("layers", ()))


def _plot(layers: list[Layer]) -> str:
    """One bar for each layer."""
    row, left, span = 14, 20 + 7 * max(len(layer["name"]) for layer in layers), 300
    largest = max(layer["error"] for layer in layers)
    width, height = left + span + 70, row * (len(layers) + 3)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" font-family="monospace" '
        'font-size="11"><rect width="100%" height="100%" fill="white"/>',
        f'<text x="10" y="{row}" font-weight="bold">Weighted squared error, as a share of the weight\'s own</text>',
    ]
    for at, layer in enumerate(layers, 2):
        y, length = row * at, span * max(0, layer["error"]) / largest
        parts.append(
            f'<text x="10" y="{y + 9}">{escape(layer["name"])}</text>'
            f'<rect x="{left}" y="{y}" width="{length:.1f}" height="10" fill="#4878a8"/>'
            f'<text x="{left + length + 5:.1f}" y="{y + 9}">{layer["error"]:.2%}</text>'
        )
    return "\n".join([*parts, "</svg>\n"])


def _fenced(text: str, language: str) -> str:
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}{language}\n{harmless(text)}\n{fence}"
