"""Encoder-decoders on text: translations, summaries and answers."""

import random
import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ...progress import progress
from ..corpus import Corpus, Example
from .base import IGNORED, WINDOW, Batch, cut_last
from .generated import Written, chrf, generate_greedily, room_for
from .metrics import Metric
from .text import Encoded, RunningText, TextTask, unpaired

_LONGEST_COPY = 96  # t5-small copies this many tokens at 0.3 nats each, but 128 at 1.9 and 511 at over 10.
_LONGEST_OUTPUT = 256
_TOKENS_AT_ONCE, _PROMPTS_AT_ONCE = 4096, 64
_INSTRUCTION = re.compile(r"\w[\w ]{1,60}: ")  # such as T5's `summarize: `
_UNWRITTEN = ""  # the label of an example whose target the original writes


class Seq2SeqTask(RunningText):
    """The decoder is teacher-forced with each example's label or, with none, with the original's own output.

    In prose, and where there is no original, it is forced with the source text itself, and writes nothing freely.
    """

    def __init__(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
        super().__init__(model, tokenizer)
        self.start = model.generation_config.decoder_start_token_id or 0
        ends = model.generation_config.eos_token_id
        self.ends = {*ends} if isinstance(ends, list) else {ends}
        self._targets: dict[tuple[int, ...], list[int]] = {}  # Training asks for them in each pass.

    def examples(self, corpus: Corpus) -> list[Example]:
        corpus = unpaired(corpus)
        if corpus.rows[0].label is not None:
            return TextTask.examples(self, corpus)
        if self.original is None or _is_prose(corpus):
            return super().examples(corpus)
        return [example._replace(label=_UNWRITTEN) for example in TextTask.examples(self, corpus)]

    def hold_out(self, examples: list[Example], parts: int = 10) -> tuple[list[Example], list[Example]]:
        label = examples[0].label if examples else None
        if label == _UNWRITTEN or (label and not self.is_outdated):  # A file is often sorted by task or by language.
            examples = random.Random(0).sample(examples, len(examples))
        return cut_last(examples, parts)

    def batches(self, examples: Sequence[Example], tokens: float, size: int = WINDOW) -> list[Batch]:
        batches = super().batches(examples, tokens, size)
        if not batches or examples[0].label != _UNWRITTEN:
            return batches
        assert self.original is not None
        if new := dict.fromkeys(ids for batch in batches for ids in _prompts(batch) if ids not in self._targets):
            self._targets |= self._outputs(self.original(), {ids: len(ids) for ids in new}, "Writing")
        return [self._forced(batch, [self._targets[ids] for ids in _prompts(batch)]) for batch in batches]

    def batch(self, ids: Tensor, examples: Sequence[Example]) -> Batch:
        targets = ids.tolist()
        if examples[0].label:
            texts = [example.label for example in examples]
            targets = self.tokenizer(text_target=texts, truncation=True, max_length=self.window).input_ids
        return self._forced(Batch({"input_ids": ids}), targets)

    def generations(self, model: nn.Module, batches: Sequence[Batch]) -> list[Written]:
        truths, expected = [], {}
        for batch in batches:
            assert batch.labels is not None
            for ids, example, labels in zip(_prompts(batch), batch.examples, batch.labels, strict=True):
                if example.label is not None:
                    truths.append((ids, example.label))
                    expected[ids] = int((labels != IGNORED).sum()) if example.label else len(ids)
        outputs = self._outputs(model, expected, None)
        return [Written(self.tokenizer.decode(outputs[ids], skip_special_tokens=True), truth) for ids, truth in truths]

    def metrics(self, own: list[Any], reference: list[Any] | None) -> list[Metric]:
        return chrf(own, reference) if own else []

    def _forced(self, batch: Batch, targets: Sequence[list[int]]) -> Batch:
        # The decoder is causal, so what fills a short target's row cannot reach its predictions.
        labels = pad_sequence([*map(torch.tensor, targets)], True, IGNORED)
        shifted = pad(labels[:, :-1].clamp_min(0), (1, 0), value=self.start)
        return batch._replace(inputs=batch.inputs | {"decoder_input_ids": shifted}, labels=labels)

    def _outputs(
        self, model: nn.Module, expected: dict[tuple[int, ...], int], label: str | None
    ) -> dict[tuple[int, ...], list[int]]:
        """Greedy, for prompts with the length that each one's output should have.

        Here alone inputs are padded, under a mask: a step costs little more for many prompts than for one.
        """
        outputs: dict[tuple[int, ...], list[int]] = {}
        limits = {ids: min(room_for(length), _LONGEST_OUTPUT, self.window - 1) for ids, length in expected.items()}
        pending = sorted(expected, key=len, reverse=True)
        with progress(label, len(pending)) as bar:
            while pending:
                count = max(1, min(_PROMPTS_AT_ONCE, _TOKENS_AT_ONCE // len(pending[0])))
                part, pending = pending[:count], pending[count:]
                padded = pad_sequence([*map(torch.tensor, part)], True, IGNORED)
                inputs = {"input_ids": padded.clamp_min(0), "attention_mask": (padded != IGNORED).long()}
                longest = max(limits[ids] for ids in part)
                rows = generate_greedily(model, inputs, longest, decoder_start_token_id=self.start).sequences
                for ids, row in zip(part, rows[:, 1:].tolist(), strict=True):
                    end = next((at for at, token in enumerate(row, 1) if token in self.ends), len(row))
                    outputs[ids] = row[: min(end, limits[ids])]
                bar.update(len(part))
        return outputs

    def _sequences(self, examples: Sequence[Example], size: int) -> Iterator[Encoded]:
        if examples and examples[0].label is not None:
            return TextTask._sequences(self, examples, size)
        return super()._sequences(examples, min(size, _LONGEST_COPY))


def _prompts(batch: Batch) -> list[tuple[int, ...]]:
    return [*map(tuple, batch.inputs["input_ids"].tolist())]


def _is_prose(corpus: Corpus) -> bool:
    """Plain text with empty lines between its paragraphs, unless those start with an instruction."""
    if not corpus.is_plain:
        return False
    lines = [line.strip() for line in corpus.rows[0].text[:100_000].strip().split("\n")]
    said = [*filter(None, lines)]
    return len(said) < 0.9 * len(lines) and sum(bool(_INSTRUCTION.match(line)) for line in said) < 0.9 * len(said)
