"""Tasks on text."""

import logging
import math
import random
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ...errors import UserError
from ..chat import Template
from ..corpus import STRETCH, Corpus, Example
from .base import IGNORED, WINDOW, Batch, Outputs, Task, cut_last, labelled_outputs

logger = logging.getLogger(__name__)

_PASSAGES_AT_ONCE = 256
_MASKED_SHARE = 0.15
_LONGEST_EXAMPLE = 8192  # tokens. Some models state no limit, and attention's memory can grow with the square.
_STRETCHES = 32  # Of a long text, so many are tokenized, and 16 characters more for each token that is wanted.

Encoded = tuple[dict[str, Any], Example]
"""One sequence as the model's named inputs, with any `labels` and `marks`, and where it came from."""


class TextTask(Task):
    def __init__(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
        super().__init__(model)
        self.tokenizer = tokenizer
        self.longest = min(_LONGEST_EXAMPLE, longest_input(model), tokenizer.model_max_length)
        self.window = min(WINDOW, self.longest)
        self.vocabulary = getattr(model.config.get_text_config(), "vocab_size", None) or len(tokenizer)
        has_head = "For" in type(model).__name__
        self.needs_decoder_inputs = getattr(model.config, "is_encoder_decoder", False) and not has_head
        # With no pad token, a decoder's classification head refuses to look for the ends of several sequences.
        self.one_at_a_time = has_head and not self.predicts_tokens and getattr(self.config, "pad_token_id", 0) is None

    def read_whole_examples(self) -> None:
        """As much of each as the model reads when it is used. Running text keeps its windows."""
        self.window = self.longest

    def batches(self, examples: Sequence[Example], tokens: float, size: int = WINDOW) -> list[Batch]:
        return self._batched(self._groups(examples, size), tokens, size)

    def _batched(self, groups: Iterable[list[Encoded]], tokens: float, size: int) -> list[Batch]:
        by_length, count = defaultdict(list), 0
        for group in groups:
            if count >= tokens:
                break
            for inputs, example in group:
                ids = inputs["input_ids"]
                if max(ids) >= self.vocabulary:
                    raise UserError(f"The tokenizer gave token {max(ids)}, but the model knows only {self.vocabulary}.")
                by_length[len(ids)].append((inputs, example))
                count += len(ids)
        batches = []
        for length, sequences in by_length.items():
            step = 1 if self.one_at_a_time else max(1, size // length)
            for start in range(0, len(sequences), step):
                rows, sources = zip(*sequences[start : start + step], strict=True)
                named = {name: torch.tensor([row[name] for row in rows]) for name in rows[0]}
                batch = self.batch(named["input_ids"], sources)
                labels, marks = named.pop("labels", batch.labels), named.pop("marks", None)
                batches.append(Batch(named | batch.inputs, labels, examples=sources, marks=marks))
        return batches

    def batch(self, ids: Tensor, examples: Sequence[Example]) -> Batch:
        decoder = {"decoder_input_ids": ids} if self.needs_decoder_inputs else {}
        return Batch({"input_ids": ids, **decoder}, self._classes(examples))

    def _groups(self, examples: Sequence[Example], size: int) -> Iterator[list[Encoded]]:
        """The sequences that are taken all together or not at all."""
        return ([sequence] for sequence in self._sequences(examples, size))

    def _sequences(self, examples: Sequence[Example], size: int) -> Iterator[Encoded]:
        for example in examples:
            encoded = self.tokenizer(**example.texts, truncation=True, max_length=self.window)
            names = ("input_ids", "token_type_ids") if example.other_texts else ("input_ids",)
            if encoded.input_ids:
                yield {name: encoded[name] for name in names if name in encoded}, example


class RunningText(TextTask):
    """Passages are packed into windows of the model's full length, each with the tokenizer's special tokens."""

    predicts_tokens = True

    def examples(self, corpus: Corpus) -> list[Example]:
        self._require_kind(corpus)
        return unpaired(corpus).passages()

    def hold_out(self, examples: list[Example], parts: int = 10) -> tuple[list[Example], list[Example]]:
        return cut_last(examples, parts)  # Neighbouring passages are too much alike to be told apart at random.

    def sample(self, examples: Sequence[Example], tokens: float) -> list[Batch]:
        """Whole windows, at even distances."""
        if not examples or examples[0].label is not None:
            return super().sample(examples, tokens)
        step = math.ceil(STRETCH * len(examples) / max(1, sum(example.size for example in examples)))
        starts = _evenly(range(0, len(examples), step), _STRETCHES + 16 * tokens / STRETCH)
        stretches = [example for at in starts for example in examples[at : at + step]]
        windows = [*self._groups(stretches, self.sampled_length or WINDOW)]
        length = max((len(inputs["input_ids"]) for [(inputs, _)] in windows), default=1)
        return self._batched(_evenly(windows, tokens / length), math.inf, WINDOW)

    def special_tokens(self) -> tuple[list[int], list[int]]:
        """What the tokenizer puts before and after a text."""
        probe = self.tokenizer("a", return_special_tokens_mask=True)
        ids, plain = probe.input_ids, [at for at, special in enumerate(probe.special_tokens_mask) if not special]
        return (ids[: plain[0]], ids[plain[-1] + 1 :]) if plain else (ids, [])

    def _sequences(self, examples: Sequence[Example], size: int) -> Iterator[Encoded]:
        before, after = self.special_tokens()
        room = min(self.window, size) - len(before) - len(after)
        pending: list[int] = []

        def window(ids: list[int]) -> Encoded:
            opening = [] if ids[: len(before)] == before else before  # A chat brings its own.
            return {"input_ids": opening + ids + after}, Example()

        for start in range(0, len(examples), _PASSAGES_AT_ONCE):
            text = "".join(example.text for example in examples[start : start + _PASSAGES_AT_ONCE])
            pending += self.tokenizer(text, add_special_tokens=False, verbose=False).input_ids
            while len(pending) >= room:
                yield window(pending[:room])
                del pending[:room]
        if len(pending) > 1:
            yield window(pending)

    def run(self, model: nn.Module, batch: Batch) -> Outputs:
        assert batch.labels is not None
        logits = self._call(model, batch).logits
        return labelled_outputs(logits, batch.labels)


class CausalTask(RunningText):
    def examples(self, corpus: Corpus) -> list[Example]:
        if corpus.media or not corpus.rows[0].messages:
            if (corpus := unpaired(corpus)).labels_are_answers:
                corpus = corpus._replace(rows=[Example(f"{row.text}\n{row.label}") for row in corpus.rows])
            return super().examples(corpus)
        if not self.tokenizer.chat_template:
            raise UserError(f"{corpus.name} holds conversations, but the model's tokenizer has no chat template.")
        return Template(self.tokenizer).examples(corpus, self.scores_answers)

    def sample(self, examples: Sequence[Example], tokens: float) -> list[Batch]:
        answered = [example for example in examples if example.answers]
        in_any_order = random.Random(0).sample(answered, len(answered))
        return self._batched(map(self._answered, in_any_order), tokens, WINDOW) or super().sample(examples, tokens)

    def _answered(self, example: Example) -> list[Encoded]:
        """A conversation, with labels for its answers and the token that ends each. Nothing, if they come too late."""

        def encoded(end: int | None = None) -> list[int]:
            return self.tokenizer(example.text[:end], add_special_tokens=False, verbose=False).input_ids

        ids, scored = encoded()[: self.window], set[int]()
        for start, answer in example.answers or ():
            before = encoded(start)  # Its last token may be a space that joins the answer's first.
            first = len(before) - (before[-1:] != ids[len(before) - 1 : len(before)])
            scored.update(range(max(first, 1), min(len(encoded(start + len(answer))) + 1, len(ids))))
        if not scored:
            return []
        length = 1 + sorted(scored)[: self.sampled_length][-1]
        labels = [ids[at] if at in scored else IGNORED for at in range(1, length)]
        return [({"input_ids": ids[:length], "labels": [*labels, IGNORED]}, Example())]

    def chat(self, *turns: tuple[str, str], unanswered: bool = False) -> str:
        """A conversation of (role, content) turns in the model's own format."""
        return Template(self.tokenizer).render(*turns, unanswered=unanswered)

    def special_tokens(self) -> tuple[list[int], list[int]]:
        return super().special_tokens()[0], []

    def batch(self, ids: Tensor, examples: Sequence[Example] = ()) -> Batch:
        return Batch({"input_ids": ids}, pad(ids[:, 1:], (0, 1), value=IGNORED))

    def run(self, model: nn.Module, batch: Batch) -> Outputs:
        assert batch.labels is not None
        logits = self._call(model, batch).logits
        return Outputs(logits.flatten(0, 1), True, batch.labels.flatten().to(logits.device))


class MaskedTask(RunningText):
    def batch(self, ids: Tensor, examples: Sequence[Example]) -> Batch:
        draw = torch.rand(ids.shape).masked_fill(torch.isin(ids, torch.tensor(self.tokenizer.all_special_ids)), 2)
        hidden = (draw < _MASKED_SHARE) | (draw == draw.min())
        inputs = {"input_ids": ids.masked_fill(hidden, self.tokenizer.mask_token_id)}
        return Batch(inputs, ids.masked_fill(~hidden, IGNORED))


def unpaired(corpus: Corpus) -> Corpus:
    """For a model that reads one text: a pair's main text or, where it has none, both on a line each."""
    if not (corpus.rows and corpus.rows[0].other_texts):
        return corpus
    if main := corpus.main_text:
        half = "first" if main == "text" else "second"
        advice = "To read other columns, name one or two with --text-column."
        logger.warning("This model reads one text: the %s of each pair in %s. %s", half, corpus.name, advice)

    def single(row: Example) -> Example:
        text = row.texts[main].strip() if main else "\n".join(row.texts.values())
        return Example(text, None if corpus.labels_are_of_pairs else row.label, row.media)

    return corpus._replace(rows=[*map(single, corpus.rows)])


def _evenly(items: Sequence[Any], count: float) -> list[Any]:
    count = math.ceil(min(count, len(items)))
    return [items[(2 * at + 1) * len(items) // (2 * count)] for at in range(count)]


def longest_input(model: PreTrainedModel) -> int:
    """In tokens. RoBERTa and its kin start counting after their padding index."""
    config = model.config.get_text_config()
    limit = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None) or 0
    embeddings = (module for name, module in model.named_modules() if name.endswith("position_embeddings"))
    padding = getattr(next(embeddings, None), "padding_idx", None)
    return sys.maxsize if limit <= 0 else limit if padding is None else limit - padding - 1
