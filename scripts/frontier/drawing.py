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
    "magnitude": "magnitude pruning, no data",
    "svd": "truncated SVD, no data",
    "int8": "8-bit weights, no data",
}
AXES = {"values": "Values in the whole model, millions", "bytes": "Size of the whole model, MB"}
TEXTS = {"wiki": "WikiText-2", "web": "Web text"}
RATIOS = 1, 1.1, 1.25, 1.5, 2, 3, 10, 100, 1000


def draw(rows, file):
    """The ratios span three orders of magnitude and most lie near 1, so the axis is logarithmic in the added loss."""
    methods = defaultdict(list)
    for row in sorted(rows, key=lambda row: int(row["values"])):
        methods[row["method"]].append(row)
    names = [name for name in LABELS if name in methods] + sorted(methods.keys() - LABELS.keys())
    figure = Figure(figsize=(10, 7.5), layout="constrained")
    panels = figure.subplots(len(TEXTS), len(AXES), sharex="col", sharey=True)
    for panel, (text, size) in zip(panels.flat, itertools.product(TEXTS, AXES), strict=True):
        for name, marker in zip(names, itertools.cycle("osv^<DP*Xh")):
            sizes = [int(row[size]) / 1e6 for row in methods[name]]
            ratios = [float(row[text]) / float(methods["original"][0][text]) for row in methods[name]]
            panel.plot(sizes, _height(ratios), marker=marker, label=LABELS.get(name, name))
        panel.set_yticks(_height(RATIOS), [f"x{ratio:,}" for ratio in RATIOS])
        panel.set(xlabel=AXES[size], ylabel=f"{TEXTS[text]}: perplexity over the original's")
        panel.label_outer()
        panel.grid(alpha=0.3)
    figure.legend(handles=panels[0, 0].lines, loc="outside upper center", ncols=4, frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "frontier"}):  # The same bytes on every run.
        figure.savefig(file, metadata={"Date": None})


def _height(ratios):
    return [math.asinh(math.log(ratio) / 0.1) for ratio in ratios]
