"""The frontier's plot."""

import itertools
import math
from collections import defaultdict

import matplotlib
from matplotlib.figure import Figure

LABELS = {
    "bidiag": "structsurgeon",
    "none": "structsurgeon, no mixer",
    "sparsegpt": "SparseGPT",
    "magnitude": "magnitude pruning",
    "svd": "truncated SVD",
    "int8": "8-bit weights",
}
AXES = {"values": "Values in the whole model, millions", "bytes": "Size of the whole model, MB"}
RATIOS = 1, 1.1, 1.25, 1.5, 2, 3, 10, 100, 1000


def draw(rows, file):
    """The ratios span three orders of magnitude and most lie near 1, so the axis is logarithmic in the added loss."""
    methods = defaultdict(list)
    for row in sorted(rows, key=lambda row: int(row["values"])):
        methods[row["method"]].append(row)
    original = float(methods["original"][0]["wiki"])
    names = [name for name in LABELS if name in methods] + sorted(methods.keys() - LABELS.keys())
    figure = Figure(figsize=(10, 4.6), layout="constrained")
    panels = figure.subplots(1, len(AXES), sharey=True)
    for panel, (size, title) in zip(panels, AXES.items(), strict=True):
        for name, marker in zip(names, itertools.cycle("osv^<DP*Xh")):
            sizes = [int(row[size]) / 1e6 for row in methods[name]]
            ratios = [float(row["wiki"]) / original for row in methods[name]]
            panel.plot(sizes, _height(ratios), marker=marker, label=LABELS.get(name, name))
        panel.set_yticks(_height(RATIOS), [f"x{ratio:,}" for ratio in RATIOS])
        panel.set_xlabel(title)
        panel.grid(alpha=0.3)
    panels[0].set_ylabel("WikiText-2 perplexity, over the original's")
    figure.legend(handles=panels[0].lines, loc="outside right center", frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "frontier"}):  # The same bytes on every run.
        figure.savefig(file, metadata={"Date": None})


def _height(ratios):
    return [math.asinh(math.log(ratio) / 0.1) for ratio in ratios]
