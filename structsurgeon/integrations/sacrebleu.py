"""The two halves of a sacreBLEU metric, between which its own bootstrap resamples."""

from collections.abc import Sequence
from typing import Any

from .guard import private


def sentence_counts(metric: Any, text: str, truth: str) -> list[int]:
    return private("sacrebleu", metric, "_extract_corpus_statistics", "chrF")([text], [[truth]])[0]


def score_of_counts(metric: Any, counts: Sequence[float]) -> float:
    return private("sacrebleu", metric, "_compute_score_from_stats", "chrF")(counts).score
