"""Compare a converted model with its original on held-out data."""

import math
from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor

from ..data.calibration import Split
from ..data.sampling import generate
from ..data.tasks import CausalTask, Task
from ..errors import UserError
from ..report.schema import Quality
from .scores import Scores, Variant, collect, mean

_RESAMPLES = 2000
_PROMPT = "The most surprising thing about the old town is"
_QUESTION = "Why is the sky blue?"
_SAMPLE_TOKENS = 32
_RUINOUS_NATS, _RUINOUS_LIKENESS, _RUINOUS_ERROR = math.log(3), 0.6, 0.4
RUINED = "This model is too damaged to use without training."


def compare_quality(original: Variant, converted: Variant, task: Task, held_out: Split) -> Quality:
    return quality_of(collect(converted, original, task, held_out.batches, "Measuring"), task, held_out.name)


def quality_of(scores: Scores, task: Task, data: str) -> Quality:
    """The task's metric for the reference and the model, the mean KL divergence, and their top-1 agreement."""
    if "loss" in scores:
        metric = "perplexity" if task.predicts_tokens else "accuracy"
    else:
        metric = "agreement" if "agreement" in scores else "similarity"

    def value(whose: str) -> float:
        return float(_from_mean(metric, _terms(scores, metric, whose).double().mean()))

    before = None if "loss" in scores and "reference_loss" not in scores else value("reference_")
    divergence, agreement = mean(scores, "divergence"), mean(scores, "agreement")
    return Quality(metric=metric, data=data, before=before, after=value(""), divergence=divergence, agreement=agreement)


def _terms(scores: Scores, metric: str, whose: str) -> Tensor:
    """What each prediction adds to the metric."""
    if metric == "perplexity":
        return scores[f"{whose}loss"]
    if metric == "accuracy":
        return scores[f"{whose}prediction"] == scores["label"]
    return torch.ones_like(scores[metric]) if whose else scores[metric]


def _from_mean(metric: str, means: Tensor) -> Tensor:
    return means.exp() if metric == "perplexity" else means


def interval(scores: Scores, metric: str) -> list[float] | None:
    """95%, for the model's metric less the reference's: a bootstrap that draws whole groups, for both at once."""
    count = int(scores["group"].max()) + 1
    if count < 2:
        return None
    own, other = (_terms(scores, metric, whose).double() for whose in ("", "reference_"))
    sums = own.new_zeros(count, 3).index_add_(0, scores["group"], torch.stack([own, other, torch.ones_like(own)], 1))
    generator = torch.Generator().manual_seed(0)
    totals = torch.stack([sums[torch.randint(count, (count,), generator=generator)].sum(0) for _ in range(_RESAMPLES)])
    means = _from_mean(metric, totals[:, :2] / totals[:, 2:])
    return (means[:, 0] - means[:, 1]).quantile(means.new_tensor([0.025, 0.975])).tolist()


def quality_warnings(quality: Quality, layer_errors: Sequence[float] = ()) -> list[str]:
    """Where there was nothing to measure on, the layers' errors decide. A NaN counts as ruin."""
    if quality["before"]:
        ratio = (quality["after"] or 0) / quality["before"]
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
