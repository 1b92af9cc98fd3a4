"""The tasks' metrics as `evaluate` metrics. `evaluate.load` would download code, and these need no network."""

import math
import tempfile
from typing import Any

import datasets
import evaluate
import numpy as np


class Perplexity(evaluate.Metric):
    def _info(self) -> evaluate.MetricInfo:
        features = datasets.Features({"predictions": datasets.Value("float64")})
        return evaluate.MetricInfo("The exponential of the mean of the tokens' losses.", "", features)

    def _compute(self, predictions: list[float]) -> dict[str, float]:
        return {"perplexity": float(np.exp(math.fsum(predictions) / len(predictions)))}


class Classification(evaluate.Metric):
    def _info(self) -> evaluate.MetricInfo:
        features = datasets.Features(dict.fromkeys(("predictions", "references"), datasets.Value("int64")))
        return evaluate.MetricInfo("Accuracy, and F1 as a mean over the classes that occur.", "", features)

    def _compute(self, predictions: list[int], references: list[int]) -> dict[str, float]:
        given, true = np.asarray(predictions), np.asarray(references)
        f1 = [
            2 * ((given == c) & (true == c)).sum() / ((given == c).sum() + (true == c).sum()) for c in {*given, *true}
        ]
        return {"accuracy": float((given == true).mean()), "f1": float(np.mean(f1))}


def compute(metric: type[evaluate.Metric], **columns: Any) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as scratch:
        return metric(keep_in_memory=True, cache_dir=scratch).compute(**columns)
