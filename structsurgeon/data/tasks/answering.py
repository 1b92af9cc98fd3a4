"""Extractive question answering: where in a context the answer starts and ends."""

import logging
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from ..corpus import PAIR, Corpus, Example
from .base import Batch, Outputs
from .metrics import Metric
from .text import Encoded, TextTask

logger = logging.getLogger(__name__)

_LONGEST_ANSWER = 30  # tokens
_OUTSIDE = (-1, -1)  # the characters of a token that is not in the context


class AnsweringTask(TextTask):
    """A sequence makes two predictions. A long context is read in windows that overlap."""

    may_abstain = False  # Whether the data has questions with no answer, as SQuAD 2 has.

    def examples(self, corpus: Corpus) -> list[Example]:
        examples = [*dict.fromkeys(example._replace(label=None) for example in super().examples(corpus))]
        if examples and not examples[0].other_texts:
            logger.warning("%s has no questions with contexts, so the metrics say little of answers.", corpus.name)
        self.may_abstain |= any(example.answers == () for example in examples)
        return examples

    def settings(self, batches: Sequence[Batch]) -> list[Any]:
        return [*super().settings(batches), self.may_abstain]

    def _groups(self, examples: Sequence[Example], size: int) -> Iterator[list[Encoded]]:
        return ([(inputs, example) for inputs in self._windows(example)] for example in examples)

    def _windows(self, example: Example) -> Iterator[dict[str, Any]]:
        encoded = self.tokenizer(**example.texts, return_offsets_mapping=True, verbose=False)
        halves, own = encoded.sequence_ids(), len(example.other_texts)
        context = [at for at, half in enumerate(halves) if half == own]
        question = [at for at, half in enumerate(halves) if half not in (own, None)][: self.window // 3]
        rest = question + [at for at, half in enumerate(halves) if half is None]
        room = max(1, self.window - len(rest))
        starts = range(0, max(1, len(context) - room // 4), room - room // 4) if context else ()
        for start in starts if example.other_texts else starts[:1]:
            kept = sorted(rest + context[start : start + room])
            names = encoded.keys() & {"input_ids", "token_type_ids"}
            inputs = {name: [encoded[name][at] for at in kept] for name in sorted(names)}
            inputs["marks"] = [encoded.offset_mapping[at] if halves[at] == own else _OUTSIDE for at in kept]
            yield inputs if example.answers is None else inputs | {"labels": _span(inputs["marks"], example)}

    def run(self, model: nn.Module, batch: Batch) -> Outputs:
        output = self._call(model, batch)
        rows = torch.stack([output["start_logits"], output["end_logits"]], 1).flatten(0, 1)
        return Outputs(rows, True, None if batch.labels is None else batch.labels.flatten().to(rows.device))

    def predictions(self, model: nn.Module, batch: Batch, outputs: Outputs) -> list[Any]:
        """For each window: its example, its best answer with that one's score, and the score of giving none."""
        assert batch.marks is not None
        found, logits = [], outputs.rows.float().cpu().unflatten(0, (-1, 2))
        for example, characters, (starts, ends) in zip(batch.examples, batch.marks, logits, strict=True):
            inside = characters[:, 0] >= 0
            allowed = (inside[:, None] & inside).triu().tril(_LONGEST_ANSWER - 1)
            score, best = (starts[:, None] + ends).masked_fill(~allowed, -torch.inf).flatten().max(0)
            first, last = divmod(int(best), len(ends))
            answer = example.texts.get(PAIR, example.text)[characters[first, 0] : characters[last, 1]]
            found.append((example, float(score), answer, float(starts[0] + ends[0])))
        return found

    def metrics(self, own: list[Any], reference: list[Any] | None) -> list[Metric]:
        ours, theirs = self._answers(own), None if reference is None else self._answers(reference)
        metrics = []
        if own[0][0].answers is not None:
            truths = [[text for _, text in example.answers or ()] or [""] for example in ours]
            after, before = (_squad([*side.values()], truths) if side else {} for side in (ours, theirs))
            for name, key in (("answer_f1", "f1"), ("exact_match", "exact_match")):
                metrics.append(Metric.mean(name, after[key], before.get(key)))
        if theirs is not None:
            same = _squad([*ours.values()], [[answer] for answer in theirs.values()])["exact_match"]
            metrics.append(Metric.mean("answer_agreement", same, 1))
        return metrics

    def _answers(self, windows: list[Any]) -> dict[Example, str]:
        best: dict[Example, tuple[float, str]] = {}
        none: dict[Example, float] = {}
        for example, score, answer, abstaining in windows:
            best[example] = max(best.get(example, (score, answer)), (score, answer))
            none[example] = min(none.get(example, abstaining), abstaining)
        return {each: "" if self.may_abstain and none[each] > score else text for each, (score, text) in best.items()}


def _span(characters: list[tuple[int, int]], example: Example) -> list[int]:
    """The first and the last token of the first answer. A window that lacks it points at its own first token."""
    for start, text in (example.answers or ())[:1]:
        start, end = start + len(text) - len(text.lstrip()), start + len(text.rstrip())
        tokens = [at for at, (first, last) in enumerate(characters) if last > start and first < end]
        if tokens and characters[tokens[0]][0] <= start and end <= characters[tokens[-1]][1]:
            return [tokens[0], tokens[-1]]
    return [0, 0]


def _squad(answers: list[str], truths: list[list[str]]) -> dict[str, list[float]]:
    """SQuAD's own scores (Rajpurkar et al., 2016, arXiv:1606.05250), for each question."""
    from torchmetrics.functional.text import squad  # It takes seconds to import.

    scores = [
        squad({"prediction_text": answer, "id": ""}, {"answers": {"text": texts}, "id": ""})
        for answer, texts in zip(answers, truths, strict=True)
    ]
    return {key: [float(each[key]) / 100 for each in scores] for key in ("f1", "exact_match")}
