"""A report as plain text, for the terminal and the model card."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from ..recipes.recipe import DEFAULT_BITS
from ..registry import FORMATS, RUNTIME_FORMATS
from .schema import Onnx, Report, estimates_of
from .verdict import verdict

TIMED = ("prompt", "token", "batch", "compiled")
_FEW = 20  # samples
_LEAST_ONNX_RUNTIME = "1.23"  # the first with the operators of opset 23
NOT_QUALITY = "Similarity compares raw outputs. It is not the task's quality: test the model on its task."


def summarize(report: Report) -> str:
    """One screen. A dry run's report has only the sizes."""
    parts = [describe_change(report), table(result_rows(report)), describe_verdict(report), "\n".join(notes_of(report))]
    parts += [describe_samples(report), describe_skipped(report)]
    parts += [f"Warning: {warning}" for warning in report.get("warnings", ())]
    if "low_bit_bytes" in report and not report.get("exported"):
        parts.append(f"--bits {DEFAULT_BITS:g} in place of --keep would give {show_bytes(report['low_bit_bytes'])}.")
    return "\n\n".join(filter(None, parts))


def describe_change(report: Report) -> str:
    recipe = report["recipe"]
    mixers, cores = (
        " and ".join(dict.fromkeys(str(layer[key]) for layer in report["layers"])) for key in ("mixer", "core")
    )
    change = f"--insert {recipe['insert']}" if recipe["insert"] else f"--core {cores}"
    change = f"--runtime {recipe['runtime']}" if has_types(report) else f"--mixer {mixers} {change}"
    return f"{change}, in {len(report['layers'])} of the model's layers"


def describe_verdict(report: Report) -> str:
    return f"Verdict: {verdict(report)}." if "quality" in report else ""


def result_rows(report: Report) -> list[tuple[str, str, str, str]]:
    """The headings, and then the size, the quality and the speed."""
    quality: Any = report.get("quality") or {}
    targeted = "added" if report["recipe"]["insert"] else "replaced layers"
    rows = [
        ("", "before", "after", ""),
        change_row("Bytes on disk", report["bytes"], show_bytes),
        change_row("Parameters, whole model", report["values"], show_count),
        change_row(f"Parameters, {targeted}", report["targeted_values"], show_count),
    ]
    if report["recipe"]["core"] in FORMATS and "bits" in report:
        rows[3:] = [change_row("Bits per parameter", report["bits"], "{:.2f}".format)]
    whose = " of the checkpoint" * ("onnx" in report)
    for score in estimates_of(quality):
        if None not in (score.get("before"), score.get("after")) and score.get("samples", 1):
            rows.append(change_row(_capitalized(metric_name(score["metric"])) + whose, score, "{:.4g}".format))
    return rows + speed_rows(report.get("speed"))


def describe_training(run: dict[str, Any]) -> str:
    quality = run["quality"]
    done = f"Fine-tuned ({run['options']['method']}) on {run['tokens']:,} tokens of {run['data']}"
    if not run["best_step"]:
        return f"{done}. No state was better than the start, so the start was kept."
    if None in (quality["before"], quality["after"]):
        return f"{done}."
    change = f"{metric_name(quality['metric'])} went from {quality['before']:.4g} to {quality['after']:.4g}"
    return f"{done}: {change}, at step {run['best_step']} of {run['steps']}."


def describe_onnx(onnx: Onnx) -> str:
    sizes = table([("", "checkpoint", "ONNX", ""), change_row("Bytes on disk", onnx["bytes"], show_bytes)])
    return "\n".join([sizes, "", *onnx_lines(onnx)])


def onnx_lines(onnx: Onnx) -> list[str]:
    def listed(names: list[str]) -> str:
        """A cache's tensors, two for each layer, stand as one."""
        return ", ".join(dict.fromkeys(re.sub(r"\.\d+\..*", ".*", name) for name in names))

    differences = ", ".join(f"{name} by {difference:.2g}" for name, difference in onnx["differences"].items())
    return [
        f"Inputs: {listed(onnx['inputs'])}. Outputs: {listed(onnx['outputs'])}.",
        f"It needs ONNX Runtime {_LEAST_ONNX_RUNTIME} or later.",
        f"In ONNX Runtime it differs from the checkpoint, relative to each output's norm: {differences}.",
        *onnx["notes"],
    ]


def describe_kl_divergence(quality: Mapping[str, Any]) -> str:
    """Where a task has scores of its own, most top predictions are easy ones, such as the tag for no entity."""
    said = f"KL divergence: {quality['divergence']:.3f} nats"
    if quality.get("metric", "agreement") not in ("perplexity", "accuracy", "agreement"):
        return f"{said}."
    return f"{said}, with the same top prediction {quality['agreement']:.1%} of the time."


def describe_intervals(scores: Iterable[Mapping[str, Any]]) -> Iterator[str]:
    """A line for each score. Reports of earlier releases have no intervals."""
    for score in scores:
        name, interval, change = metric_name(score["metric"]), *map(score.get, ("interval", "difference_interval"))
        if interval and None not in interval:
            line = f"95% interval of {name}: {interval[0]:.4g} to {interval[1]:.4g}"
            if change and None not in change and score["before"] != 1:
                line += f", and of its change: {change[0]:+.3g} to {change[1]:+.3g}"
            few = ", too few to rely on" * (score["samples"] < _FEW and name != "perplexity")
            yield f"{line} ({score['samples']:,} samples{few})."
        elif score.get("samples") == 0:
            yield f"The data holds nothing to measure {name} on, so that is not known."
        elif score.get("samples") == 1:
            yield f"Too little data for an interval of {name}: do not rely on that score."
        if score["metric"] == "similarity":
            yield NOT_QUALITY


def metric_name(metric: str | None) -> str:
    return str(metric).replace("_", " ").replace("f1", "F1").replace("chrf", "chrF")


def _capitalized(name: str) -> str:
    return name[0].upper() + name[1:] if name.split()[0].islower() else name


def describe_machine(speed: dict[str, Any]) -> str:
    kernels = f" ({speed['kernels'] or 'no kernels'})" if speed["device"] == "cpu" else ""
    return f"{speed['device']}{kernels}, {speed['dtype']}, {speed['threads']} threads"


def speed_rows(speed: dict[str, Any] | None) -> list[tuple[str, str, str, str]]:
    if speed is None:
        return []
    prompt = f"Prefill, {speed['prompt_tokens']} tokens" if speed["prompt_tokens"] else "Time for one input"
    batch = "Decode, per token, batch of 8" if "token" in speed else "Time for a batch of 8"
    labels = prompt, "Decode, per token", batch, "Decode, per token, compiled"
    labelled = zip(TIMED, labels, strict=True)
    return [change_row(label, speed[key], show_milliseconds) for key, label in labelled if key in speed]


def table(rows: Sequence[Sequence[str]]) -> str:
    """The first column flush left, and the others flush right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows)
    return "\n".join(line.rstrip() for line in lines)


def _doubts(search: Mapping[str, Any], quality: Any) -> Iterator[str]:
    if quality["metric"] == "similarity":
        yield "That limit held for the raw outputs, so the task's accuracy may have dropped by more."
    score = next((each for each in estimates_of(quality) if each["metric"] != "perplexity"), None)
    if search["option"] == "--max-accuracy-drop" and score and (change := score.get("difference_interval")):
        worst = 100 * (change[1] if score.get("lower_is_better") else -change[0])
        if worst > search["limit"]:
            yield f"Within its interval the drop may be {worst:.2g} points. Confirm it on more data, with `evaluate`."


def has_types(report: Report) -> bool:
    return report["recipe"].get("runtime") in RUNTIME_FORMATS


def _types(report: Report) -> str:
    weights = Counter[str | None]()
    for layer in report["layers"]:
        weights[layer["core"]] += layer["values"]
    shares = (f"{name} {count / weights.total():.0%}" for name, count in weights.most_common())
    return f"Types, by their share of the weights: {', '.join(shares)}."


def notes_of(report: Report) -> Iterable[str]:
    if "quality" not in report:
        return
    quality, calibration, contribution = report["quality"], report["calibration"], report["mixer_contribution"]
    if "onnx" in report:
        yield "All scores and samples here are the checkpoint's, not the ONNX file's. `evaluate` measures the file."
    if has_types(report):
        yield _types(report)
    if calibration:
        yield f"Fitted on {calibration['tokens']:,} tokens of {calibration['data']}."
    if quality["metric"] is None:
        yield "Quality was not measured: there was no data to measure it on."
    else:
        yield f"Measured on {quality['data']} (held out)."
        yield from describe_intervals(estimates_of(quality))
    if quality["divergence"] is not None:
        yield describe_kl_divergence(quality)
    if search := report.get("search"):
        found = f"--bits {search['bits']}" if "bits" in search else f"--keep {search['keep']}"
        yield (
            f"{found} is the least that met {search['option']} {search['limit']:g} on that data, "
            f"in {len(search['tries'])} tries."
        )
        yield from _doubts(search, quality)
    for run in report.get("training", ()):
        yield describe_training(run)
    if report["recipe"]["insert"] and "training" not in report:
        yield "The inserted mixers change no output until they are trained."
    if contribution:
        gain, count = 1 - contribution["error_ratio"], len(contribution["layers"])
        change = f"{abs(gain):.1%} {'less' if gain >= 0 else 'more'} layer error than --mixer none"
        size = "at equal parameters" if contribution.get("equal_values", True) else "which has fewer parameters"
        if report["recipe"]["core"] in FORMATS:
            size = "at equal bytes"
        said = "The mixer contributed nothing" if gain < 0.005 else "The mixer helped"
        yield f"{said}: {change}, {size} ({count} layers fitted both ways)."
    if speed := report["speed"]:
        yield f"Timed on {describe_machine(speed)}."


def describe_samples(report: Report) -> str:
    samples = report.get("samples") or {}
    return "\n".join(f"{name.title():<8}{json.dumps(text, ensure_ascii=False)}" for name, text in samples.items())


def describe_skipped(report: Report) -> str:
    groups = defaultdict(list)
    for entry in report["skipped"]:
        groups[entry["reason"]].append(entry)
    lines = []
    for reason, entries in groups.items():
        share = sum(entry["values"] for entry in entries) / report["values"]["before"]
        more = f" and {len(entries) - 1} more" if len(entries) > 1 else ""
        lines.append(f"Skipped {entries[0]['name']}{more} ({share:.1%} of the model): {reason}.")
    return "\n".join(lines)


def change_row(label: str, change: Mapping[str, Any], show: Any) -> tuple[str, str, str, str]:
    before, after = change["before"], change["after"]
    return label, show(before), show(after), f"x{after / before:.3f}" if before else ""


def show_count(number: int) -> str:
    return f"{number:,}"


def show_bytes(number: int) -> str:
    return f"{number / 1e6:,.1f} MB" if number >= 1e6 else f"{number / 1e3:.1f} kB"


def show_milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:,.1f} ms"
