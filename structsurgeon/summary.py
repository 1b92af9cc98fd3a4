"""A report as plain text, for the terminal and the model card."""

import itertools
import json
import re
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

Report = dict[str, Any]
_TIMED = ("prompt", "token", "batch")


def summarize(report: Report) -> str:
    """One screen. A dry run's report has only the sizes."""
    recipe = report["recipe"]
    mixers, cores = (
        " and ".join(dict.fromkeys(str(layer[key]) for layer in report["layers"])) for key in ("mixer", "core")
    )
    change = f"--insert {recipe['insert']}" if recipe["insert"] else f"--core {cores}"
    title = f"--mixer {mixers} {change}, in {len(report['layers'])} of the model's layers"
    quality = report.get("quality") or {}
    rows = [
        ("", "before", "after", ""),
        _change("Values, whole model", report["values"], _count),
        _change("Values, added" if recipe["insert"] else "Values, replaced layers", report["targeted_values"], _count),
        _change("Bytes on disk", report["bytes"], _bytes),
    ]
    if None not in (quality.get("before"), quality.get("after")):
        rows.append(_change(quality["metric"].capitalize(), quality, "{:.4g}".format))
    rows += speed_rows(report.get("speed"))
    parts = [title, table(rows), "\n".join(_notes(report)), _samples(report.get("samples")), _skipped(report)]
    parts += [f"Warning: {warning}" for warning in report.get("warnings", ())]
    return "\n\n".join(filter(None, parts))


def describe_training(run: dict[str, Any]) -> str:
    quality = run["quality"]
    done = f"Fine-tuned ({run['options']['method']}) on {run['tokens']:,} tokens of {_printable(run['data'])}"
    if not run["best_step"]:
        return f"{done}. No state was better than the start, so the start was kept."
    change = f"{quality['metric']} went from {quality['before']:.4g} to {quality['after']:.4g}"
    return f"{done}: {change}, at step {run['best_step']} of {run['steps']}."


def evaluation_table(result: dict[str, Any]) -> str:
    against = result.get("against")
    rows = [("", "model", "against" if against else "")]
    for name, value in result["metrics"].items():
        rows.append((name, f"{value:.4f}", f"{against['metrics'][name]:.4f}" if against else ""))
    lines = [f"{result['predictions']:,} predictions on {_printable(result['data'])}", table(rows)]
    if against:
        interval = against["interval"]
        spread = "too little data for an interval" if interval is None else "95% interval {:+.4f} to {:+.4f}"
        lines.append(
            f"Difference in {result['metric']}: {against['difference']:+.4f} ({spread.format(*interval or ())})."
        )
        if against["divergence"] is not None:
            lines.append(_divergence(against))
    return "\n".join(lines)


def _divergence(figures: dict[str, Any]) -> str:
    return (
        f"Divergence: {figures['divergence']:.3f} nats, "
        f"with the same top prediction {figures['agreement']:.1%} of the time."
    )


def layer_table(report: Report) -> str:
    """The layers, with those that repeat from block to block on one line."""
    groups = defaultdict(list)
    for layer in report["layers"]:
        groups[re.sub(r"(?<![^.])\d+(?=\.)", "*", layer["name"]), *layer["shape"]].append(layer)
    rows = [("Layer", "count", "shape", "values each")]
    for (pattern, height, width), layers in groups.items():
        name = pattern if len(layers) > 1 else layers[0]["name"]
        rows.append((name, str(len(layers)), f"{height} x {width}", _count(layers[0]["values"])))
    return table(rows)


def diagnosis_table(mixers: Sequence[dict[str, Any]]) -> str:
    """One line for each mixer."""
    headings = list(dict.fromkeys(name for mixer in mixers for name in mixer["figures"]))
    wrapped = [textwrap.wrap(heading, 11) for heading in ("Layer", "side", "depth", *headings)]
    rows: list[Sequence[str]] = list(itertools.zip_longest(*wrapped, fillvalue=""))
    for mixer in mixers:
        figures = (f"{mixer['figures'][name]:.4g}" if name in mixer["figures"] else "" for name in headings)
        rows.append((mixer["name"], mixer["side"], str(mixer.get("depth", 1)), *figures))
    return table(rows)


def describe_machine(speed: dict[str, Any]) -> str:
    kernels = f" ({speed['kernels'] or 'no kernels'})" if speed["device"] == "cpu" else ""
    return f"{speed['device']}{kernels}, {speed['dtype']}, {speed['threads']} threads"


def bench_table(result: dict[str, Any]) -> str:
    speed, limit = result["speed"], result["limit"]
    labels = {
        "weights": "Weights",
        "resident": "Memory added by loading and running",
        "peak": "Peak memory, whole process",
        "device_peak": "Peak memory on the device",
    }
    rows = [(describe_machine(speed), "original", "converted", "")]
    verdicts = [_verdict(speed[key]) for key in _TIMED if key in speed]
    rows += [(*row[:3], verdict) for row, verdict in zip(speed_rows(speed), verdicts, strict=True)]
    if limit:
        rate = limit["bytes_per_second"]
        floor = {moment: size / rate for moment, size in limit["bytes"].items()}
        rows.append((*_change(f"Limit per token, at {rate / 1e9:.0f} GB/s", floor, _milliseconds)[:3], _verdict(floor)))
    return table(rows + [_change(labels[name], figure, _bytes) for name, figure in result["memory"].items()])


def _verdict(times: dict[str, float]) -> str:
    gain = times["before"] / times["after"]
    return f"{gain:.2f}x faster" if gain >= 1 else f"{1 / gain:.2f}x SLOWER"


def to_json(result: dict[str, Any], indent: int | None = None) -> str:
    """Strict JSON, in which a figure that is not finite becomes null."""
    return json.dumps(json.loads(json.dumps(result), parse_constant=lambda _: None), indent=indent)


def speed_rows(speed: dict[str, Any] | None) -> list[tuple[str, str, str, str]]:
    if speed is None:
        return []
    prompt = f"Time for {speed['prompt_tokens']} tokens in" if speed["prompt_tokens"] else "Time for one input"
    labels = prompt, "Time per new token", f"Time {'per new token, ' if 'token' in speed else 'for a '}batch of 8"
    return [
        _change(label, speed[key], _milliseconds) for key, label in zip(_TIMED, labels, strict=True) if key in speed
    ]


def table(rows: Sequence[Sequence[str]]) -> str:
    """The first column flush left, and the others flush right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows)
    return "\n".join(line.rstrip() for line in lines)


def _notes(report: Report) -> Iterable[str]:
    if "quality" not in report:
        return
    quality, calibration, contribution = report["quality"], report["calibration"], report["mixer_contribution"]
    if calibration:
        yield f"Fitted on {calibration['tokens']:,} tokens of {_printable(calibration['data'])}."
    if quality["metric"] is None:
        yield "Quality was not measured: there was no data to measure it on."
    else:
        yield f"Measured on {_printable(quality['data'])} (held out)."
    if quality["divergence"] is not None:
        yield _divergence(quality)
    if search := report.get("search"):
        yield (
            f"--keep {search['keep']} is the least that met {search['option']} {search['limit']:g} on that data, "
            f"in {len(search['tries'])} tries."
        )
    for run in report.get("training", ()):
        yield describe_training(run)
    if report["recipe"]["insert"] and "training" not in report:
        yield "The inserted mixers change no output until they are trained."
    if contribution:
        gain, count = 1 - contribution["error_ratio"], len(contribution["layers"])
        change = f"{abs(gain):.1%} {'less' if gain >= 0 else 'more'} layer error than the core alone"
        values = "at equal values" if contribution.get("equal_values", True) else "which has fewer values"
        verdict = "The mixer contributed nothing" if gain < 0.005 else "The mixer helped"
        yield f"{verdict}: {change}, {values} ({count} layers fitted both ways)."
    if speed := report["speed"]:
        yield f"Timed on {describe_machine(speed)}."


def _samples(samples: dict[str, str] | None) -> str:
    return "\n".join(
        f"{name.capitalize():<8}{_printable(json.dumps(text, ensure_ascii=False))}"
        for name, text in (samples or {}).items()
    )


def _skipped(report: Report) -> str:
    groups = defaultdict(list)
    for entry in report["skipped"]:
        groups[entry["reason"]].append(entry)
    lines = []
    for reason, entries in groups.items():
        share = sum(entry["values"] for entry in entries) / report["values"]["before"]
        more = f" and {len(entries) - 1} more" if len(entries) > 1 else ""
        lines.append(f"Skipped {entries[0]['name']}{more} ({share:.1%} of the model): {reason}.")
    return "\n".join(lines)


def _change(label: str, figure: dict[str, Any], show: Any) -> tuple[str, str, str, str]:
    before, after = figure["before"], figure["after"]
    return label, show(before), show(after), f"x{after / before:.3f}" if before else ""


def _count(number: int) -> str:
    return f"{number:,}"


def _bytes(number: int) -> str:
    return f"{number / 1e6:,.1f} MB" if number >= 1e6 else f"{number / 1e3:.1f} kB"


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:,.1f} ms"


def _printable(text: str) -> str:
    """A model's output or a file's name must not steer the terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
