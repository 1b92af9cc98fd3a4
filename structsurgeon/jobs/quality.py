"""Compare a converted model with its original on held-out data."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch

from ..data.calibration import Split
from ..data.sampling import generate
from ..data.tasks import CausalTask, Task
from ..errors import UserError
from .scores import Scores, Variant, collect, mean

UNMEASURED = dict.fromkeys(("metric", "data", "before", "after", "divergence", "agreement"))
_PROMPT = "The most surprising thing about the old town is"
_QUESTION = "Why is the sky blue?"
_SAMPLE_TOKENS = 32
_RUINOUS_NATS, _RUINOUS_LIKENESS, _RUINOUS_ERROR = math.log(3), 0.6, 0.4
RUINED = "This model is too damaged to use without training."


def compare_quality(original: Variant, converted: Variant, task: Task, held_out: Split) -> dict[str, Any]:
    """The task's metric for both models, the mean KL divergence from the original, and their top-1 agreement."""
    scores = collect(converted, original, task, held_out.batches, "Measuring")
    metric, before, after = headline(scores, task)
    shared = {name: mean(scores, name) for name in ("divergence", "agreement")}
    return {"metric": metric, "data": held_out.name, "before": before, "after": after, **shared}


def headline(scores: Scores, task: Task) -> tuple[str, float | None, float]:
    """The metric's name, the reference's value if there is a reference, and the model's value."""
    if "loss" not in scores:
        metric = "agreement" if "agreement" in scores else "similarity"
        return metric, 1.0, float(scores[metric].double().mean())

    def value(whose: str) -> float:
        if task.predicts_tokens:
            return float(scores[f"{whose}loss"].double().mean().exp())
        return float((scores[f"{whose}prediction"] == scores["label"]).double().mean())

    metric = "perplexity" if task.predicts_tokens else "accuracy"
    return metric, value("reference_") if "reference_loss" in scores else None, value("")


def quality_warnings(quality: dict[str, Any], layer_errors: Sequence[float] = ()) -> list[str]:
    """Where there was nothing to measure on, the layers' errors decide. A NaN counts as ruin."""
    if quality["before"]:
        ratio = quality["after"] / quality["before"]
        usable = math.log(ratio) < _RUINOUS_NATS if quality["metric"] == "perplexity" else ratio > _RUINOUS_LIKENESS
        usable = usable and (quality["divergence"] or 0) < _RUINOUS_NATS
    else:
        usable = sum(layer_errors) <= _RUINOUS_ERROR * len(layer_errors)
    return [] if usable else [RUINED]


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
