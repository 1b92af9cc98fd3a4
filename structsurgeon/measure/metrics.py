"""F1 as an `evaluate` metric. `evaluate.load` would download code, and this needs no network."""

import tempfile

import datasets
import evaluate
import numpy as np


class _F1(evaluate.Metric):
    def _info(self) -> evaluate.MetricInfo:
        features = datasets.Features(dict.fromkeys(("predictions", "references"), datasets.Value("int64")))
        return evaluate.MetricInfo("F1, as a mean over the classes that occur.", "", features)

    def _compute(self, predictions: list[int], references: list[int]) -> dict[str, float]:
        given, true = np.asarray(predictions), np.asarray(references)
        classes = [(given == each, true == each) for each in {*given, *true}]
        return {"f1": float(np.mean([2 * (a & b).sum() / (a.sum() + b.sum()) for a, b in classes]))}


def f1(predictions: list[int], references: list[int]) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as scratch:
        return _F1(keep_in_memory=True, cache_dir=scratch).compute(predictions=predictions, references=references)
