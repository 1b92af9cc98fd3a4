"""One sentence on whether a converted model is good enough to use. docs/converting.md gives the thresholds."""

import math
from collections.abc import Iterator
from typing import Any

from ..data.corpus import BUILT_IN_IMAGES, RANDOM_TOKENS
from .schema import AGREEMENTS, RUINED, Quality, Report, estimates_of

# The most that is lost in the first two verdicts. Neighbours are often nearly tied, so any noise changes some.
_AGAINST_ORIGINAL, _AGAINST_LABELS, _OF_NEIGHBOURS = (0.05, 0.15), (0.01, 0.05), (0.1, 0.25)
_VERDICTS = (
    "close to the original",
    "somewhat worse than the original. Check it on your own task",
    "clearly worse than the original. A larger size or `finetune` will lose less",
)


def verdict(report: Report) -> str:
    quality = report["quality"]
    if RUINED in report.get("warnings", ()):
        return "too damaged to use without training"
    if (worst := max(_grades(quality), default=None)) is None or str(quality["data"]).endswith(RANDOM_TOKENS):
        return "not known. Measure it with `evaluate --against`, on your own data"
    if str(quality["data"]).endswith(BUILT_IN_IMAGES):
        return "not known for real images. Measure it with `evaluate --against`, on a folder of yours"
    return _VERDICTS[worst]


def _grades(quality: Quality) -> Iterator[int]:
    """For each score. A loss that is not a number is the worst."""
    score: Any
    for score in estimates_of(quality):
        name, before, after = score["metric"], score["before"], score["after"]
        if None in (before, after) or not score.get("samples", 1):
            continue
        loss = after - before if score.get("lower_is_better") else before - after
        if name == "perplexity":  # On text that does not suit the model, only the KL divergence shows the loss.
            loss = max(after / before - 1, math.expm1(min(quality["divergence"] or 0, 1)))
        limits = _AGAINST_ORIGINAL if name.endswith(("perplexity", "similarity", *AGREEMENTS)) else _AGAINST_LABELS
        yield sum(not round(loss, 9) <= limit for limit in (_OF_NEIGHBOURS if "overlap" in name else limits))
