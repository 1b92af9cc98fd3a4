"""Compare a converted model with its original on held-out data."""

import math
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..data.calibration import Split
from ..data.sampling import generate
from ..data.tasks import IGNORED, CausalTask, Outputs, Task
from ..progress import progress

Variant = Callable[[], AbstractContextManager[PreTrainedModel]]
"""Gives a model for a while. The original and the converted one share all but their swapped layers."""

UNMEASURED = dict.fromkeys(("metric", "data", "before", "after", "divergence", "agreement"))
_PROMPT = "The most surprising thing about the old town is"
_SAMPLE_TOKENS = 32


@torch.no_grad()
def compare_quality(original: Variant, converted: Variant, task: Task, held_out: Split) -> dict[str, Any]:
    """The task's metric for both models, the mean KL divergence from the original, and their top-1 agreement."""
    scores = defaultdict(list)
    with progress("Measuring", len(held_out.batches)) as bar:
        for batch in held_out.batches:
            with original() as model:
                before = task.run(model, batch)
            with converted() as model:
                after = task.run(model, batch)
            for rows in torch.arange(len(before.rows)).split(64):
                for name, score in _scores(before, after, rows).items():
                    scores[name].append(score)
            bar.update()
    mean = {name: float(torch.cat(parts).double().mean()) for name, parts in scores.items()}
    if "loss_before" in mean:
        metric, old, new = "perplexity", math.exp(mean["loss_before"]), math.exp(mean["loss_after"])
    else:
        metric = "agreement" if "agreement" in mean else "similarity"
        old, new = 1.0, mean[metric]
    shared = {name: mean.get(name) for name in ("divergence", "agreement")}
    return {"metric": metric, "data": held_out.name, "before": old, "after": new, **shared}


def _scores(before: Outputs, after: Outputs, rows: Tensor) -> dict[str, Tensor]:
    old, new = before.rows[rows].float(), after.rows[rows].float()
    if not before.are_logits:
        # 1 for equal outputs. Unlike the cosine it also sees a change of scale, and works on a single score.
        return {"similarity": 2 * (old * new).sum(-1) / (old.square() + new.square()).sum(-1).clamp_min(1e-30)}
    old, new = old.log_softmax(-1), new.log_softmax(-1)
    scores = {"divergence": (old.exp() * (old - new)).nansum(-1), "agreement": old.argmax(-1) == new.argmax(-1)}
    if before.labels is not None:
        labels = before.labels[rows]
        for name, log_p in (("loss_before", old), ("loss_after", new)):
            scores[name] = torch.nn.functional.nll_loss(log_p, labels, reduction="none")[labels != IGNORED]
    return scores


def compare_samples(original: Variant, converted: Variant, task: CausalTask) -> dict[str, str] | None:
    """Each model's greedy continuation of one prompt."""
    ids = task.tokenizer(_PROMPT, add_special_tokens=False).input_ids
    ids = (task.special_tokens()[0] + ids)[: task.window // 2]
    if not ids or max(ids) >= task.vocabulary:
        return None
    samples = {"prompt": task.tokenizer.decode(ids, skip_special_tokens=True)}
    for name, variant in (("before", original), ("after", converted)):
        with variant() as model:
            prompt = torch.tensor([ids], device=model.device)
            tokens = generate(model, prompt, min(_SAMPLE_TOKENS, task.window - len(ids)), no_repeat_ngram_size=3)
        samples[name] = task.tokenizer.decode(tokens[0, len(ids) :], skip_special_tokens=True)
    return samples
