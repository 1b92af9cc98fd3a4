"""The screens of `evaluate`, `inspect` and `bench`."""

import itertools
import re
import textwrap
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from ..report.schema import Layer, Report
from ..report.screen import (
    TIMED,
    change_row,
    describe_intervals,
    describe_kl_divergence,
    describe_machine,
    show_bytes,
    show_count,
    show_milliseconds,
    speed_rows,
    table,
)


def evaluation_table(result: dict[str, Any]) -> str:
    against = result.get("against")
    rows = [("", "model", "against" if against else "")]
    for name, value in result["metrics"].items():
        rows.append((name, f"{value:.4f}", f"{against['metrics'][name]:.4f}" if against else ""))
    lines = [f"{result['predictions']:,} predictions on {result['data']}", table(rows)]
    lines += describe_intervals(result["figures"])
    if against:
        interval = against["interval"]
        spread = "95% interval {:+.4f} to {:+.4f}".format(*interval) if interval else "too little data for an interval"
        lines.append(f"Difference in {result['metric']}: {against['difference']:+.4f} ({spread}).")
        if against["divergence"] is not None:
            lines.append(describe_kl_divergence(against))
        lines += [f"Warning: {warning}" for warning in result["warnings"]]
    return "\n".join(lines)


def layer_table(report: Report) -> str:
    """The layers, with those that repeat from block to block on one line."""
    groups: dict[tuple, list[Layer]] = defaultdict(list)
    for layer in report["layers"]:
        groups[re.sub(r"(?<![^.])\d+(?=\.)", "*", layer["name"]), *layer["shape"]].append(layer)
    rows = [("Layer", "count", "shape", "parameters each", "bits")]
    for (pattern, out_features, in_features), layers in groups.items():
        name = pattern if len(layers) > 1 else layers[0]["name"]
        bits = f"{layers[0]['bits']:.2f}" if "bits" in layers[0] else ""
        rows.append((name, str(len(layers)), f"{out_features} x {in_features}", show_count(layers[0]["values"]), bits))
    return table(rows)


def describe_costs(report: Report) -> str:
    if (costs := report.get("forecast")) is None:
        return ""
    parts = [f"{show_bytes(costs['disk'])} of disk"]
    if costs["memory"] is not None:
        parts.insert(0, f"{show_bytes(costs['memory'])} of memory")
    if (seconds := costs["seconds"]) is not None:
        minutes = max(1, round(seconds / 60))
        parts.insert(0, f"{minutes / 60:.1f} hours" if minutes > 90 else f"{minutes} minute{'s' * (minutes > 1)}")
    return f"\n\nConverting it here takes about {', '.join(parts)}."


def diagnosis_table(mixers: Sequence[dict[str, Any]]) -> str:
    """One line for each mixer."""
    headings = list(dict.fromkeys(name for mixer in mixers for name in mixer["figures"]))
    wrapped = [textwrap.wrap(heading, 11) for heading in ("Layer", "side", "depth", *headings)]
    rows: list[Sequence[str]] = list(itertools.zip_longest(*wrapped, fillvalue=""))
    for mixer in mixers:
        cells = (f"{mixer['figures'][name]:.4g}" if name in mixer["figures"] else "" for name in headings)
        rows.append((mixer["name"], mixer["side"], str(mixer["depth"]), *cells))
    return table(rows)


def bench_table(result: dict[str, Any]) -> str:
    speed, limit = result["speed"], result["limit"]
    labels = {
        "weights": "Weights",
        "resident": "Memory added by loading and running",
        "peak": "Peak memory, whole process",
        "device_peak": "Peak memory on the device",
    }
    rows = [(describe_machine(speed), "original", "converted", "")]
    verdicts = [_verdict(speed[key]) for key in TIMED if key in speed]
    rows += [(*row[:3], verdict) for row, verdict in zip(speed_rows(speed), verdicts, strict=True)]
    if limit:
        rate = limit["bytes_per_second"]
        floor = {moment: size / rate for moment, size in limit["bytes"].items()}
        label = f"Limit per token, at {rate / 1e9:.0f} GB/s"
        rows.append((*change_row(label, floor, show_milliseconds)[:3], _verdict(floor)))
    rows += [change_row(labels[name], change, show_bytes) for name, change in result["memory"].items()]
    paths = {
        "fused": "The blocks ran in the fused step.",
        "plain": f"The blocks ran on the plain path, without the fused step: {result['why_plain']}.",
        "onnx": "The model ran in ONNX Runtime.",
    }
    return f"{table(rows)}\n\n{paths[result['path']]}"


def _verdict(times: dict[str, float]) -> str:
    gain = times["before"] / times["after"]
    return f"{gain:.2f}x faster" if gain >= 1 else f"{1 / gain:.2f}x SLOWER"
