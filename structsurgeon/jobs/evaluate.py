"""`structsurgeon evaluate`: a model's own metric on some data, alone or against another model."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..checkpoint.source import Source, require_alike
from ..data.calibration import make_split, shuffled
from ..data.reading import Inputs, characters_for
from ..data.tasks import task_for
from ..errors import UserError
from .placement import require_device
from .scores import Scores, as_is, collect, mean

_RESAMPLES = 2000


def evaluate(
    source: Source, inputs: Inputs, *, against: str | None = None, max_tokens: int | None = None, device: str = "cpu"
) -> dict[str, Any]:
    require_device(device)
    if max_tokens is not None and max_tokens < 1:
        raise UserError(f"--max-tokens must be above 0, not {max_tokens}.")
    corpus, _ = inputs.read(characters_for(max_tokens))
    assert corpus is not None
    models = [each.model(device) for each in (source, against and source.original(against)) if each]
    if against is not None:
        require_alike(*models)
    if device == "cpu":
        models = [model.float() for model in models]
    task = task_for(models[-1], source.processor(), corpus)
    examples = task.examples(corpus)
    with torch.random.fork_rng():
        torch.manual_seed(0)  # The same tokens are masked, and the same examples chosen, on every run.
        examples = examples if task.predicts_tokens else shuffled(examples)
        split = make_split(task, corpus.name, examples, max_tokens or math.inf)
    if against is None and (
        split.batches[0].labels is None or (task.media and task.predicts_tokens and not examples[0].text)
    ):
        raise UserError(f"{corpus.name} has no labels for this model. Give labelled data, or pass --against MODEL.")
    model, *reference = map(as_is, models)
    scores = collect(model, reference[0] if reference else None, task, split.batches, "Evaluating")

    result: dict[str, Any] = {"model": source.name, "data": corpus.name, "predictions": len(scores["group"])}
    own, others = (_metrics(scores, whose, task.predicts_tokens) for whose in ("", "reference_"))
    metric = next(iter(own))
    result |= {"metric": metric, "value": own[metric], "metrics": own}
    if against is not None:
        result["against"] = {
            "model": against,
            "value": others[metric],
            "metrics": others,
            "divergence": mean(scores, "divergence"),
            "agreement": mean(scores, "agreement"),
            "difference": own[metric] - others[metric],
            "interval": _interval(scores, metric),
        }
    return result


def _metrics(scores: Scores, whose: str, predicts_tokens: bool) -> dict[str, float]:
    from . import metrics  # `evaluate` takes seconds to import.

    if f"{whose}loss" not in scores:
        name = "agreement" if "agreement" in scores else "similarity"
        return {name: 1.0 if whose else float(scores[name].double().mean())}
    if predicts_tokens:
        return metrics.compute(metrics.Perplexity, predictions=scores[f"{whose}loss"].tolist())
    predictions, labels = scores[f"{whose}prediction"].tolist(), scores["label"].tolist()
    return metrics.compute(metrics.Classification, predictions=predictions, references=labels)


def _interval(scores: Scores, metric: str) -> list[float] | None:
    if metric == "perplexity":
        return paired_bootstrap(scores["loss"], scores["reference_loss"], scores["group"], torch.exp)
    if metric == "accuracy":
        right = (scores[f"{whose}prediction"] == scores["label"] for whose in ("", "reference_"))
        return paired_bootstrap(next(right), next(right), scores["group"])
    return paired_bootstrap(scores[metric], torch.ones_like(scores[metric]), scores["group"])


def paired_bootstrap(
    own: Tensor, other: Tensor, groups: Tensor, finish: Callable[[Tensor], Tensor] = torch.clone
) -> list[float] | None:
    """A 95% interval for `finish(mean(own)) - finish(mean(other))`, with whole groups resampled for both at once."""
    count = int(groups.max()) + 1
    if count < 2:
        return None
    columns = torch.stack([own.double(), other.double(), torch.ones_like(own).double()], 1)
    sums = columns.new_zeros(count, 3).index_add_(0, groups, columns)
    generator = torch.Generator().manual_seed(0)
    totals = torch.stack([sums[torch.randint(count, (count,), generator=generator)].sum(0) for _ in range(_RESAMPLES)])
    means = finish(totals[:, :2] / totals[:, 2:])
    return (means[:, 0] - means[:, 1]).quantile(means.new_tensor([0.025, 0.975])).tolist()
