"""The frontier's plots."""

import itertools
import math
from collections import defaultdict
from typing import NamedTuple

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

LABELS = {
    "trellis": "structsurgeon --bits",
    "low-bit": "structsurgeon --bits, --core low-bit",
    "llama.cpp": "llama.cpp, with an importance matrix*",
    "hqq": "HQQ, no data",
    "int8": "8-bit weights, no data",
    "bidiag": "structsurgeon --keep",
    "none": "structsurgeon --keep, no mixer",
    "sparsegpt": "SparseGPT",
    "magnitude": "magnitude pruning, no data",
    "svd": "truncated SVD, no data",
}
NOTES = {"llama.cpp": "* Measured through dense equivalents, with float activations."}
_PLAIN = {"color": "black", "markerfacecolor": "white", "linestyle": ":"}  # once the colours have run out
TEXTS = {"wiki": "WikiText-2", "web": "Web text"}


class Plot(NamedTuple):
    column: str
    label: str
    ratios: tuple[float, ...]  # the ticks; a method with no point below the last is left out


BYTES = Plot("bytes", "Size of the whole model, MB", (1, 1.05, 1.1, 1.25, 1.5, 2, 3))
VALUES = Plot("values", "Parameters in the whole model, millions", (1, 1.1, 1.25, 1.5, 2, 3, 10, 100, 1500))


def draw(rows, plot, file):
    """Most ratios lie near 1 and a few far above, so the axis is logarithmic in the added loss."""
    original = next(row for row in rows if row["method"] == "original")
    methods = _shown(rows, plot, original)
    styles = zip(dict.fromkeys([*LABELS, *sorted({row["method"] for row in rows})]), _styles(), strict=False)
    figure = Figure(figsize=(10, 5.5), layout="constrained")
    panels = figure.subplots(1, len(TEXTS), sharex=True, sharey=True)
    for name, style in styles:
        for panel, text in zip(panels, TEXTS, strict=True):
            if name in methods:
                sizes = [int(row[plot.column]) / 1e6 for row in methods[name]]
                ratios = [float(row[text]) / float(original[text]) for row in methods[name]]
                panel.plot(sizes, _height(ratios), label=LABELS.get(name, name), **style)
    for panel, title in zip(panels, TEXTS.values(), strict=True):
        panel.set(title=title, xlabel=plot.label, ylabel="Perplexity over the original's", xscale="log")
        panel.xaxis.set_major_locator(LogLocator(subs=(1, 1.5, 2, 3, 4, 5, 6, 8)))
        panel.xaxis.set_major_formatter("{x:g}")
        panel.xaxis.set_minor_formatter(NullFormatter())
        panel.set_yticks(_height(plot.ratios), [f"x{ratio:,}" for ratio in plot.ratios])
        panel.set_ylim(_height([0.99, plot.ratios[-1]]))
        panel.label_outer()
        panel.grid(alpha=0.3)
    figure.legend(handles=panels[0].lines, loc="outside upper center", ncols=3, frameon=False)
    figure.supxlabel(" ".join(note for name, note in NOTES.items() if name in methods), fontsize="small")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "frontier"}):  # The same bytes on every run.
        figure.savefig(file, metadata={"Date": None})


def _shown(rows, plot, original):
    """The rows of each method that lowers the plot's size and comes within its ratios, from the smallest."""
    methods = defaultdict(list)
    for row in sorted((row for row in rows if row[plot.column]), key=lambda row: int(row[plot.column])):
        if row is original or int(row[plot.column]) < int(original[plot.column]):
            methods[row["method"]].append(row)
    limit = plot.ratios[-1] * float(original["wiki"])
    return {name: own for name, own in methods.items() if any(float(row["wiki"]) < limit for row in own)}


def _styles():
    """A method has the same in both plots."""
    for at, marker in enumerate(itertools.cycle("osv^<DP*Xh")):
        yield {"marker": marker, "color": f"C{at}"} if at < 10 else {"marker": marker, **_PLAIN}


def _height(ratios):
    return [math.asinh(math.log(ratio) / 0.1) for ratio in ratios]
