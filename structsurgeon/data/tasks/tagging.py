"""Token classification: named entities, or any other tag for each word."""

import itertools
import logging
import re
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from typing import Any

from torch import nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ...errors import UserError
from ..corpus import Corpus, Example
from .base import IGNORED, Batch, Outputs
from .metrics import Metric, f1
from .text import Encoded, TextTask, unpaired

logger = logging.getLogger(__name__)

_PREFIXES = {"B-": "B-", "I-": "I-", "E-": "E-", "S-": "S-", "L-": "E-", "U-": "S-"}  # BILOU, by its BIOES names
_NO_WORD = -1


class TaggingTask(TextTask):
    """The model is fitted for every token. A word's tag is that of its first. A long sentence takes several windows."""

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

    def settings(self, batches: Sequence[Batch]) -> list[Any]:
        return [*super().settings(batches), self.tags]

    def _groups(self, examples: Sequence[Example], size: int) -> Iterator[list[Encoded]]:
        return ([(inputs, example) for inputs in self._windows(example, at)] for at, example in enumerate(examples))

    def _windows(self, example: Example, sentence: int) -> Iterator[dict[str, Any]]:
        """A token's marks are the number of its sentence, and that of the word which it begins, if any."""
        cut = {"truncation": True, "max_length": self.window} if self.is_outdated else {}
        encoded = self.tokenizer(" ".join(example.words) or example.text, verbose=False, **cut)
        if example.words:
            starts = itertools.accumulate((len(word) + 1 for word in example.words[:-1]), initial=0)
            words = {at: word for word, start in enumerate(starts) if (at := _first_token(encoded, start)) is not None}
        else:
            firsts = {word: at for at, word in reversed([*enumerate(encoded.word_ids())]) if word is not None}
            words = {at: word for word, at in firsts.items()}
        ids, halves = encoded.input_ids, encoded.sequence_ids()
        own, special = ([at for at, half in enumerate(halves) if (half is None) == wanted] for wanted in (False, True))
        for part in _cut_between_words(own, words, max(1, self.window - len(special))):
            if words.keys() & part:
                kept = sorted(special + part)
                inputs = {
                    "input_ids": [ids[at] for at in kept],
                    "marks": [(sentence, words.get(at, _NO_WORD)) for at in kept],
                }
                if example.tags:
                    inputs["labels"] = [int(example.tags[words[at]]) if at in words else IGNORED for at in kept]
                yield inputs

    def run(self, model: nn.Module, batch: Batch) -> Outputs:
        return super().run(model, batch._replace(labels=None if batch.labels is None else batch.labels.flatten()))

    def predictions(self, model: nn.Module, batch: Batch, outputs: Outputs) -> list[Any]:
        """For each window: its sentence's number and true tags, and the model's tag for each of its words."""
        assert batch.marks is not None
        if "O" not in self.tags.values():  # No tag stands for nothing, so accuracy tells the truth.
            return []
        chosen = outputs.rows.argmax(-1).view(batch.marks.shape[:2]).tolist()
        return [
            (
                marks[0][0],
                () if batch.labels is None else example.tags,
                {word: tag for (_, word), tag in zip(marks, tags, strict=True) if word != _NO_WORD},
            )
            for example, marks, tags in zip(batch.examples, batch.marks.tolist(), chosen, strict=True)
        ]

    def metrics(self, own: list[Any], reference: list[Any] | None) -> list[Metric]:
        if not own:
            return []
        given, metrics = {sentence: tags for sentence, tags, _ in own}, []
        truths = [self._entities([self.tags[int(tag)] for tag in tags]) for tags in given.values()]
        ours, theirs = self._found(own), None if reference is None else self._found(reference)
        if any(given.values()):
            metrics.append(_f1("entity_f1", truths, ours, theirs))
        if theirs is not None:
            metrics.append(_f1("entity_agreement", theirs, ours, theirs))
        return metrics

    def _found(self, windows: list[Any]) -> list[set[tuple[str, int, int]]]:
        """The entities of each sentence, whole even where windows part them. A word with no token is in none."""
        sentences = defaultdict[int, dict[int, str]](dict)
        for sentence, _, tags in windows:
            sentences[sentence] |= {word: self.tags[tag] for word, tag in tags.items()}
        return [self._entities([tags.get(word, "O") for word in range(max(tags) + 1)]) for tags in sentences.values()]

    def _entities(self, tags: list[str]) -> set[tuple[str, int, int]]:
        from seqeval.metrics.sequence_labeling import get_entities  # It takes seconds to import.

        names = (re.sub("^([BIESLU])_", r"\1-", tag) for tag in tags)
        plain = [n if n == "O" else _PREFIXES[n[:2]] + n[2:] if n[:2] in _PREFIXES else f"I-{n}" for n in names]
        return {*get_entities(plain)}


def _cut_between_words(tokens: list[int], firsts: Container[int], room: int) -> Iterator[list[int]]:
    """Parts of at most `room` tokens. Only a word that is longer than that is cut."""
    start = 0
    while (end := start + room) < len(tokens):
        end = next((at for at in range(end, start, -1) if tokens[at] in firsts), end)
        yield tokens[start:end]
        start = end
    yield tokens[start:]


def _first_token(encoded: Any, start: int) -> int | None:
    """Of the word at this character. Some tokenizers begin a word with the space before it."""
    with_space = encoded.char_to_token(max(0, start - 1))
    return encoded.char_to_token(start) if with_space is None else with_space


def _f1(name: str, truths: Sequence[set], ours: Sequence[set], theirs: Sequence[set] | None) -> Metric:
    own, other = (
        [(len(a & b), len(a) + len(b)) for a, b in zip(side, truths, strict=True)] for side in (ours, theirs or ours)
    )
    return f1(name, own, None if theirs is None else other)
