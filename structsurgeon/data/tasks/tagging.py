"""Token classification: named entities, or any other tag for each word."""

import itertools
import logging
import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ...errors import UserError
from ..corpus import Corpus, Example
from .base import IGNORED, Batch, Outputs
from .metrics import Metric
from .text import Encoded, TextTask, unpaired

logger = logging.getLogger(__name__)

_PREFIXES = {"B-": "B-", "I-": "I-", "E-": "E-", "S-": "S-", "L-": "E-", "U-": "S-"}  # BILOU, by its BIOES names


class TaggingTask(TextTask):
    """The model is fitted for every token. A word's tag is that of its first."""

    def __init__(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
        super().__init__(model, tokenizer)
        self.tags = dict(self.config.id2label)

    def examples(self, corpus: Corpus) -> list[Example]:
        examples = super().examples(unpaired(corpus))
        if not (tags := {tag for example in examples for tag in example.tags}):
            return examples
        named = self.config.id2label[0] != "LABEL_0"
        if not named and len(corpus.classes) == len(self.tags):
            self.tags = dict(enumerate(corpus.classes))
        names = {str(at): name for at, name in enumerate(corpus.classes) if named}
        if named and not names and all(map(str.isdecimal, tags)):
            own = list(self.config.id2label.values())[:5]
            logger.warning("The tags of %s are bare numbers. They are taken for the model's %s.", corpus.name, own)
        try:
            numbers = self._numbered({names.get(tag, tag) for tag in tags}, ())
        except UserError as error:
            self._set_labels_aside(corpus, error)
            return [example._replace(tags=()) for example in examples]
        return [each._replace(tags=tuple(numbers[names.get(tag, tag)] for tag in each.tags)) for each in examples]

    def _sequences(self, examples: Sequence[Example], size: int) -> Iterator[Encoded]:
        for example in examples:
            text = " ".join(example.words) or example.text
            encoded = self.tokenizer(text, truncation=True, max_length=self.window)
            if example.words:
                starts = itertools.accumulate((len(word) + 1 for word in example.words), initial=0)
                firsts = [_first_token(encoded, start) for start, _ in zip(starts, example.words, strict=False)]
            else:
                words = encoded.word_ids()
                firsts = [words.index(word) for word in {*words} - {None}]
            if places := {at: word for word, at in enumerate(firsts) if at is not None}:
                tokens = range(len(encoded.input_ids))
                inputs = {"input_ids": encoded.input_ids, "marks": [at in places for at in tokens]}
                if example.tags:
                    inputs["labels"] = [int(example.tags[places[at]]) if at in places else IGNORED for at in tokens]
                yield inputs, example

    def run(self, model: nn.Module, batch: Batch) -> Outputs:
        return super().run(model, batch._replace(labels=None if batch.labels is None else batch.labels.flatten()))

    def predictions(self, model: nn.Module, batch: Batch, outputs: Outputs) -> list[Any]:
        """For each sentence, the entities that the model finds, and the true ones."""
        assert batch.marks is not None
        if "O" not in self.tags.values():  # No tag stands for nothing, so accuracy tells the truth.
            return []
        chosen = outputs.rows.argmax(-1).cpu().view(batch.marks.shape)
        return [
            [None if side is None else self._entities(side[at, firsts].tolist()) for side in (chosen, batch.labels)]
            for at, firsts in enumerate(batch.marks)
        ]

    def metrics(self, own: list[Any], reference: list[Any] | None) -> list[Metric]:
        if not own:
            return []
        (ours, truths), metrics = zip(*own, strict=True), []
        theirs = None if reference is None else [found for found, _ in reference]
        if truths[0] is not None:
            metrics.append(_f1("entity_f1", truths, ours, theirs))
        if theirs is not None:
            metrics.append(_f1("entity_agreement", theirs, ours, theirs))
        return metrics

    def _entities(self, tags: list[int]) -> set[tuple[str, int, int]]:
        from seqeval.metrics.sequence_labeling import get_entities  # It takes seconds to import.

        names = (re.sub("^([BIESLU])_", r"\1-", self.tags[tag]) for tag in tags)
        plain = [n if n == "O" else _PREFIXES[n[:2]] + n[2:] if n[:2] in _PREFIXES else f"I-{n}" for n in names]
        return {*get_entities(plain)}


def _first_token(encoded: Any, start: int) -> int | None:
    """Of the word at this character. Some tokenizers begin a word with the space before it."""
    with_space = encoded.char_to_token(max(0, start - 1))
    return encoded.char_to_token(start) if with_space is None else with_space


def _f1(name: str, truths: Sequence[set], ours: Sequence[set], theirs: Sequence[set] | None) -> Metric:
    """Over all entities. A sentence in which there is none, and none is found, is no evidence."""
    own, other = (
        torch.tensor([[2 * len(a & b), len(a) + len(b)] for a, b in zip(side, truths, strict=True)])
        for side in (ours, theirs or ours)
    )
    counted = own[:, 1] + other[:, 1] > 0
    return Metric(name, own[counted], None if theirs is None else other[counted])
