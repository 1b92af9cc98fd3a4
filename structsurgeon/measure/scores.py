"""Per-prediction scores of one model, or of a model against a reference."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..data.tasks import IGNORED, Batch, Metric, Outputs, Task
from ..errors import UnsuitableData
from ..progress import progress

_CHUNK = 64  # predictions that are scored together
_CANCELLING = 1e-4  # nats: below this, float32's rounding of log probabilities shows in their plain sum

Variant = Callable[[], AbstractContextManager[PreTrainedModel]]
"""Gives a model for a while. In a conversion, the original and the result share all but their swapped layers."""


class Scores(dict[str, Tensor]):
    """One entry for each prediction, under whichever of these names apply.

    `group` numbers the units that are independent of each other: examples, or windows of running text.
    `label`, `loss` and `prediction` are the model's, and `reference_loss` and `reference_prediction` the reference's.
    `distance` compares the two, as do `divergence` (KL, in nats) and `agreement` or, where there are no logits,
    `similarity` and `explained_variance`.
    """

    metrics: Sequence[Metric] = ()  # the task's own


def as_is(model: nn.Module) -> Variant:
    return lambda: nullcontext(model)


@torch.no_grad()
def collect(
    model: Variant, reference: Variant | None, task: Task, batches: Sequence[Batch], label: str | None
) -> Scores:
    parts, groups = defaultdict(list), 0
    predicted: list[Any] = []
    wanted: list[Any] = []
    moments = torch.zeros((), dtype=torch.float64)  # Of the reference's features: the sums of 1, x and x^2.
    with progress(label, sum(batch.tokens for batch in batches)) as bar:
        for batch in batches:
            with model() as module:
                own = task.run(module, batch)
                predicted += task.predictions(module, batch, own)
            other = None
            if reference is not None:
                with reference() as module:
                    other = task.run(module, batch)
                    wanted += task.predictions(module, batch, other)
                if other.rows.shape != own.rows.shape:
                    raise UnsuitableData("The two models' outputs cannot be compared, since their sizes differ.")
                if not other.are_logits and other.rows.shape[1:] == (moments.shape[1:] or other.rows.shape[1:]):
                    features = other.rows.cpu().double()
                    moments = moments + torch.stack([(features**power).sum(0) for power in range(3)])
            count = len(own.rows)
            group = torch.arange(count) * (len(batch.media) or len(batch.inputs["input_ids"])) // count
            rows = torch.arange(count)
            if own.are_logits and own.labels is not None:
                rows = rows[own.labels.cpu() != IGNORED]
            parts["group"].append(groups + group[rows])
            groups += int(group[-1]) + 1
            for at in range(0, len(rows), _CHUNK):
                for name, score in _score(task, own, other, rows[at : at + _CHUNK]).items():
                    if not at:  # One tensor for the batch: small ones between the chunks would fragment the heap.
                        parts[name].append(torch.empty(len(rows), dtype=score.dtype))
                    parts[name][-1][at : at + _CHUNK] = score
            bar.update(batch.tokens)
        for variant, made in ((model, predicted), (reference, wanted)):
            if variant is not None:
                with variant() as module:
                    made += task.generations(module, batches)
    scores = Scores({name: torch.cat(chunks) for name, chunks in parts.items()})
    scores.metrics = task.metrics(predicted, None if reference is None else wanted)
    if (errors := scores.pop("squared_error", None)) is not None:
        squares, centre = moments[2] / moments[0], moments[1] / moments[0]
        if (variance := (squares - centre**2).sum()) > 1e-12 * squares.sum():
            scores["explained_variance"] = 1 - errors / variance
    return scores


def mean(scores: Scores, name: str) -> float | None:
    return float(scores[name].double().mean()) if name in scores else None


def kl_divergence(log_p: Tensor, reference_log_p: Tensor) -> Tensor:
    """KL(reference, p) along the last axis. A class that the reference rules out adds nothing."""
    p = reference_log_p.exp()
    gaps = (reference_log_p - log_p).masked_fill(p == 0, 0)
    sums = (p * gaps).sum(-1)
    # Both distributions sum to 1, so p (exp(-gap) - 1) adds up to 0. With it no term is negative, and none cancel.
    small = sums < _CANCELLING
    close = gaps[small].clamp_min(-50)
    return sums.masked_scatter(small, (p[small] * (close + torch.expm1(-close)).clamp_min(0)).sum(-1))


def similarity(rows: Tensor, reference: Tensor) -> Tensor:
    """1 for equal rows. Unlike the cosine it also sees a change of scale, and works on a single score."""
    return 1 - (rows - reference).square().sum(-1) / (rows.square() + reference.square()).sum(-1).clamp_min(1e-30)


def comparable(rows: Tensor, are_logits: bool) -> Tensor:
    """Log probabilities, or the features where there are no logits."""
    return rows.float().log_softmax(-1) if are_logits else rows.float()


def distance(rows: Tensor, reference: Tensor, are_logits: bool) -> Tensor:
    """Between `comparable` rows: the KL divergence, the squared error of a single score, or the dissimilarity."""
    if are_logits:
        return kl_divergence(rows, reference)
    return (rows - reference).square().sum(-1) if rows.shape[-1] == 1 else 1 - similarity(rows, reference)


def _score(task: Task, own: Outputs, other: Outputs | None, rows: Tensor) -> dict[str, Tensor]:
    sides = {"": own} if other is None else {"": own, "reference_": other}
    values = {whose: comparable(side.rows[rows], own.are_logits) for whose, side in sides.items()}
    scores = {f"{whose}prediction": each.argmax(-1) for whose, each in values.items() if own.are_logits}
    if own.labels is not None:
        scores["label"] = own.labels[rows]
        scores |= {f"{whose}loss": task.losses(each, scores["label"]) for whose, each in values.items()}
    if other is None:
        return scores
    ours, theirs = values.values()
    scores["distance"] = distance(ours, theirs, own.are_logits)
    if own.are_logits:
        agreement = scores["prediction"] == scores["reference_prediction"]
        return scores | {"divergence": scores["distance"], "agreement": agreement}
    return scores | {"similarity": similarity(ours, theirs), "squared_error": (ours - theirs).square().sum(-1)}
