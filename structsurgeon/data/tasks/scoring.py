"""A model that gives one number for a text or a pair: a reranker, or a regression."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ...errors import UserError
from ..corpus import PAIR, Corpus, Example
from .base import Batch, Outputs
from .metrics import Metric, rank_correlation
from .text import Encoded, TextTask

_CANDIDATES = 5
_POOL = 1024  # the queries among whose passages rivals are sought


class ScoringTask(TextTask):
    measuring = 3  # A query takes several sequences.

    def __init__(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
        super().__init__(model, tokenizer)
        self.gives_logits = getattr(self.config, "problem_type", None) != "regression"

    def examples(self, corpus: Corpus) -> list[Example]:
        examples = super().examples(corpus)
        try:
            scores = {label: _number(label) for label in {example.label for example in examples} if label is not None}
        except UserError as error:
            self._set_labels_aside(corpus, error)
            scores = {}
        scores = scores if len({*scores.values()}) > 1 else {}  # A file of right answers alone ranks nothing.
        self.gives_logits &= all(0 <= score <= 1 for score in scores.values())
        return [example._replace(label=repr(scores[example.label or ""]) if scores else None) for example in examples]

    def _classes(self, examples: Sequence[Example]) -> Tensor | None:
        scores = [float(example.label) for example in examples if example.label is not None]
        return torch.tensor(scores) if scores else None

    def losses(self, rows: Tensor, labels: Tensor) -> Tensor:
        loss = nn.functional.binary_cross_entropy_with_logits if self.gives_logits else nn.functional.mse_loss
        return loss(rows[:, 0], labels, reduction="none")

    def _groups(self, examples: Sequence[Example], size: int) -> Iterator[list[Encoded]]:
        by_query = defaultdict(list)
        for example in examples:
            by_query[example.text].append(example)
        queries = [*by_query.values()]
        for start in range(0, len(queries), _POOL):
            for pairs in _with_rivals(queries[start : start + _POOL]):
                yield [*self._sequences(pairs, size)]

    def predictions(self, model: nn.Module, batch: Batch, outputs: Outputs) -> list[Any]:
        return [*zip(batch.examples, outputs.rows[:, 0].tolist(), strict=True)]

    def metrics(self, own: list[Any], reference: list[Any] | None) -> list[Metric]:
        examples, places = [example for example, _ in own], defaultdict(list)
        for at, example in enumerate(examples):
            places[example.text].append(at)
        queries, ours = [*places.values()], [score for _, score in own]
        theirs = None if reference is None else [score for _, score in reference]
        metrics = []
        if (truth := self._classes(examples)) is not None:
            metrics.append(rank_correlation("rank_correlation", truth.tolist(), ours, theirs, queries))
        if theirs is None:
            return metrics
        if contests := [each for each in queries if len({examples[at].other_texts for at in each}) > 1]:
            same = [_same_best(each, ours, theirs) for each in contests]
            chance = sum(1 / len(each) for each in contests) / len(contests)
            metrics.append(Metric.mean("best_passage_agreement", same, 1, chance=chance))
        if len({*theirs}) < 2:
            return [*metrics, Metric.mean("rank_agreement", [], 1)]
        return [*metrics, rank_correlation("rank_agreement", theirs, ours, theirs, queries)]


def _with_rivals(queries: list[list[Example]]) -> Iterator[list[Example]]:
    """Each query's pairs. One with a single passage and no label also meets the passages that share most words."""
    passages = [*dict.fromkeys(pairs[0].texts[PAIR] for pairs in queries if pairs[0].other_texts)]
    if queries[0][0].label is not None or len(passages) < 2:
        yield from queries
        return
    from sklearn.feature_extraction.text import TfidfVectorizer

    vectorizer = TfidfVectorizer(analyzer="char_wb", ngram_range=(4, 4), sublinear_tf=True)  # In any script.
    vectors = vectorizer.fit_transform([pairs[0].text for pairs in queries] + passages)
    likeness = (vectors[: len(queries)] @ vectors[len(queries) :].T).toarray()
    for pairs, row in zip(queries, likeness, strict=True):
        rivals = (passages[at] for at in (-row).argsort(kind="stable") if passages[at] != pairs[0].texts[PAIR])
        wanted = _CANDIDATES - 1 if len(pairs) == 1 else 0
        yield pairs + [Example(pairs[0].text, other_texts=((PAIR, each),)) for each in itertools.islice(rivals, wanted)]


def _same_best(places: list[int], ours: list[float], theirs: list[float]) -> float:
    """Where the model's best are tied, the share of them that the original holds best."""
    best, wanted = ({at for at in places if side[at] == max(side[at] for at in places)} for side in (ours, theirs))
    return len(best & wanted) / max(1, len(best))


def _number(label: str) -> float:
    with suppress(ValueError):
        if math.isfinite(score := float({"true": "1", "false": "0"}.get(label.lower(), label))):
            return score
    raise UserError(f"This model gives a score, and the label {label[:50]!r} is not a number.")
