"""Per-prediction scores of one model, or of a model against a reference."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..data.tasks import IGNORED, Batch, Outputs, Task
from ..progress import progress

_CHUNK = 64  # predictions that are scored together

Variant = Callable[[], AbstractContextManager[PreTrainedModel]]
"""Gives a model for a while. In a conversion, the original and the result share all but their swapped layers."""

Scores = dict[str, Tensor]
"""One entry for each prediction, under whichever of these names apply.

`group` numbers the units that are independent of each other: examples, or windows of running text.
`label`, `loss` and `prediction` are the model's, and `reference_loss` and `reference_prediction` the reference's.
`divergence` (KL, in nats), `agreement` and, where there are no logits, `similarity` compare the two.
"""


def as_is(model: nn.Module) -> Variant:
    return lambda: nullcontext(model)


@torch.no_grad()
def collect(
    model: Variant, reference: Variant | None, task: Task, batches: Sequence[Batch], label: str | None
) -> Scores:
    parts, groups = defaultdict(list), 0
    with progress(label, sum(batch.tokens for batch in batches)) as bar:
        for batch in batches:
            with model() as module:
                own = task.run(module, batch)
            other = None
            if reference is not None:
                with reference() as module:
                    other = task.run(module, batch)
            count = len(own.rows)
            group = torch.arange(count) * (len(batch.media) or len(batch.inputs["input_ids"])) // count
            rows = torch.arange(count) if own.labels is None else (own.labels != IGNORED).nonzero()[:, 0].cpu()
            parts["group"].append(groups + group[rows])
            groups += int(group[-1]) + 1
            for at in range(0, len(rows), _CHUNK):
                for name, score in _score(own, other, rows[at : at + _CHUNK]).items():
                    if not at:  # One tensor for the batch: small ones between the chunks would fragment the heap.
                        parts[name].append(torch.empty(len(rows), dtype=score.dtype))
                    parts[name][-1][at : at + _CHUNK] = score
            bar.update(batch.tokens)
    return {name: torch.cat(chunks) for name, chunks in parts.items()}


def mean(scores: Scores, name: str) -> float | None:
    return float(scores[name].double().mean()) if name in scores else None


def divergence(log_p: Tensor, reference_log_p: Tensor) -> Tensor:
    """KL(reference, p) along the last axis. A class that the reference rules out adds nothing."""
    p = reference_log_p.exp()
    return (p * (reference_log_p - log_p).masked_fill(p == 0, 0)).sum(-1)


def similarity(rows: Tensor, reference: Tensor) -> Tensor:
    """1 for equal rows. Unlike the cosine it also sees a change of scale, and works on a single score."""
    return 1 - (rows - reference).square().sum(-1) / (rows.square() + reference.square()).sum(-1).clamp_min(1e-30)


def comparable(rows: Tensor, are_logits: bool) -> Tensor:
    """Log probabilities, or the features where there are no logits."""
    return rows.float().log_softmax(-1) if are_logits else rows.float()


def distance(rows: Tensor, reference: Tensor, are_logits: bool) -> Tensor:
    """Between `comparable` rows: the divergence, or else the dissimilarity."""
    return divergence(rows, reference) if are_logits else 1 - similarity(rows, reference)


def _score(own: Outputs, other: Outputs | None, rows: Tensor) -> Scores:
    if not own.are_logits:
        return {} if other is None else {"similarity": similarity(own.rows[rows].float(), other.rows[rows].float())}
    log_ps = {"": own.rows[rows].float().log_softmax(-1)}
    if other is not None:
        log_ps["reference_"] = other.rows[rows].float().log_softmax(-1)
    scores = {f"{whose}prediction": log_p.argmax(-1) for whose, log_p in log_ps.items()}
    if own.labels is not None:
        scores["label"] = own.labels[rows]
        for whose, log_p in log_ps.items():
            scores[f"{whose}loss"] = nn.functional.nll_loss(log_p, scores["label"], reduction="none")
    if other is not None:
        scores["divergence"] = divergence(*log_ps.values())
        scores["agreement"] = scores["prediction"] == scores["reference_prediction"]
    return scores
