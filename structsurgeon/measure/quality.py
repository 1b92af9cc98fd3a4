"""Compare a converted model with its original on held-out data."""

import math
from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor

from ..data.calibration import Split
from ..data.corpus import UNLIKE_REAL_DATA
from ..data.sampling import generate
from ..data.tasks import CausalTask, Metric, Task
from ..data.tasks.metrics import ratio
from ..errors import UserError
from ..report.schema import RUINED, Estimate, Quality, estimates_of
from .intervals import estimate
from .scores import Scores, Variant, collect, mean

_PROMPT = "The most surprising thing about the old town is"
_QUESTION = "Why is the sky blue?"
_SAMPLE_TOKENS = 32
_PREDICTIONS = "prediction", "reference_prediction"
_RUINOUS_NATS, _RUINOUS_LIKENESS, _RUINOUS_ERROR = math.log(3), 0.6, 0.4
_NOISE = 0.25  # A metric that starts below this can lose most of itself by luck.


def compare_quality(original: Variant, converted: Variant, task: Task, held_out: Split) -> Quality:
    return quality_of(collect(converted, original, task, held_out.batches, "Measuring"), task, held_out.name)


def quality_of(scores: Scores, task: Task, data: str) -> Quality:
    """The task's metrics for the reference and the model, the mean KL divergence, and their top-1 agreement."""
    identical = "distance" in scores and not scores["distance"].any()
    headline, *others = (estimate(metric, identical=identical) for metric in _metrics(scores, task))
    divergence, agreement = mean(scores, "divergence"), mean(scores, "agreement")
    return {**headline, "data": data, "divergence": divergence, "agreement": agreement, "figures": others}


def _metrics(scores: Scores, task: Task) -> list[Metric]:
    """The headline comes first."""
    metrics = [*scores.metrics]
    if task.predicts_tokens and "loss" in scores:
        losses = _grouped("perplexity", scores, scores["loss"], scores.get("reference_loss"))
        metrics.insert(0, losses._replace(of_totals=lambda totals: ratio(totals).exp(), lower_is_better=True))
    elif not metrics and "prediction" in scores:
        truth = scores["label"] if "label" in scores else scores["reference_prediction"]
        own, other = (scores[name] == truth if name in scores else None for name in _PREDICTIONS)
        matches = _grouped("accuracy" if "label" in scores else "agreement", scores, own, other)
        metrics.append(matches._replace(chance=int(truth.bincount().max()) / len(truth)))
    # A large offset that all outputs share keeps them similar, whatever happens to the part that varies.
    for name in ("explained_variance",) if metrics else ("similarity", "explained_variance"):
        if name in scores:
            metrics.append(_grouped(name, scores, scores[name], torch.ones_like(scores[name])))
    return metrics


def _grouped(name: str, scores: Scores, own: Tensor | None, other: Tensor | None) -> Metric:
    """A mean over the predictions, with their groups as the samples."""
    groups, places = scores["group"].unique(return_inverse=True)

    def sums(terms: Tensor) -> Tensor:
        counted = torch.stack([terms.double(), torch.ones_like(terms, dtype=torch.float64)], 1)
        return counted.new_zeros(len(groups), 2).index_add_(0, places, counted)

    assert own is not None
    return Metric(name, sums(own), None if other is None else sums(other))


def quality_warnings(quality: Quality, layer_errors: Sequence[float] = ()) -> list[str]:
    """Where there was no real data to measure on, the layers' errors decide. A NaN counts as ruin."""
    usable = (quality["divergence"] or 0) < _RUINOUS_NATS
    if compared := [each for each in estimates_of(quality) if each["before"] is not None and each.get("samples", 1)]:
        if quality["metric"] == "accuracy":  # It cannot fall where the original is no better than chance.
            usable &= (quality["agreement"] or 0) > _RUINOUS_LIKENESS
        usable = _beats_the_original(quality) or (usable and all(map(_is_usable, compared)))
    if not compared or str(quality["data"]).endswith(UNLIKE_REAL_DATA):
        usable &= sum(layer_errors) <= _RUINOUS_ERROR * len(layer_errors)
    return [] if usable else [RUINED]


def _beats_the_original(quality: Quality) -> bool:
    """On the labels, and beyond doubt. A model that was trained on them may then differ from it as it likes."""
    gain, own = quality.get("difference_interval") or [0.0], quality.get("interval") or [0.0]
    return not quality.get("lower_is_better") and gain[0] > 0 and own[0] > quality.get("chance", 0)


def _is_usable(score: Estimate) -> bool:
    """Whether it keeps enough of the original's score and, if the loss is beyond doubt, of its lead over chance."""
    before, after, chance = score["before"] or 0, score["after"], score.get("chance", 0)
    if after is None or not math.isfinite(after):
        return False
    if score["metric"] == "perplexity":
        return math.log(after / before) < _RUINOUS_NATS
    low, high = score.get("difference_interval") or (0, 0)
    if score.get("lower_is_better"):
        before, after, high = 1 - before, 1 - after, -low
    if before > _NOISE and after <= _RUINOUS_LIKENESS * before:
        return False
    return high >= 0 or before <= chance or after - chance > _RUINOUS_LIKENESS * (before - chance)


def compare_samples(original: Variant, converted: Variant, task: CausalTask) -> dict[str, str] | None:
    """Each model's greedy continuation of one prompt."""
    text, before = _PROMPT, task.special_tokens()[0]
    if task.tokenizer.chat_template:
        with suppress(UserError):
            text, before = task.chat(("user", _QUESTION), unanswered=True), []
    ids = (before + task.tokenizer(text, add_special_tokens=False).input_ids)[: task.window // 2]
    if not ids or max(ids) >= task.vocabulary:
        return None
    samples = {"prompt": task.tokenizer.decode(ids, skip_special_tokens=True) if text == _PROMPT else _QUESTION}
    for name, variant in (("before", original), ("after", converted)):
        with variant() as model:
            prompt = torch.tensor([ids], device=model.device)
            tokens = generate(model, prompt, min(_SAMPLE_TOKENS, task.window - len(ids)), no_repeat_ngram_size=3)
        samples[name] = task.tokenizer.decode(tokens[0, len(ids) :], skip_special_tokens=True)
    return samples
