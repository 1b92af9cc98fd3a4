"""What a model predicts, and how text becomes its input.

No batch is ever padded: only sequences of one length share a batch. So padding can enter no statistic and no
metric, and a tokenizer needs no pad token.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from ..errors import UserError
from .text import Corpus

IGNORED = -100
_WINDOW = 1024
_PASSAGES_AT_ONCE = 256
_MASKED_SHARE = 0.15


class Batch(NamedTuple):
    inputs: dict[str, Tensor]  # each (sequences, length)
    labels: Tensor | None = None  # (sequences, length), IGNORED where nothing is predicted


class Outputs(NamedTuple):
    rows: Tensor  # (predictions, classes or features)
    are_logits: bool
    labels: Tensor | None = None  # (predictions,)


class Task:
    """A classifier or an encoder with no head. Each example is a sequence of its own."""

    def __init__(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer = tokenizer
        self.is_encoder_decoder = getattr(model.config, "is_encoder_decoder", False)
        positions = getattr(model.config.get_text_config(), "max_position_embeddings", None) or _WINDOW
        self.window = min(_WINDOW, positions if positions > 0 else _WINDOW, tokenizer.model_max_length)
        self.vocabulary = model.get_input_embeddings().weight.shape[0]

    def texts(self, corpus: Corpus) -> list[str]:
        return corpus.examples()

    def batches(self, texts: Sequence[str], tokens: int) -> list[Batch]:
        """Batches of about `tokens` tokens in all, from the start of `texts`."""
        by_length, count = defaultdict(list), 0
        for ids in self._sequences(texts):
            if count >= tokens:
                break
            if max(ids) >= self.vocabulary:
                raise UserError(f"The tokenizer gave token {max(ids)}, but the model knows only {self.vocabulary}.")
            by_length[len(ids)].append(ids)
            count += len(ids)
        return [batch for sequences in by_length.values() for batch in self.group(torch.tensor(sequences))]

    def group(self, sequences: Tensor) -> list[Batch]:
        """(count, length) tokens as batches of about one window's size."""
        return [self.batch(ids) for ids in sequences.split(max(1, _WINDOW // sequences.shape[1]))]

    def batch(self, ids: Tensor) -> Batch:
        return Batch({"input_ids": ids, **({"decoder_input_ids": ids} if self.is_encoder_decoder else {})})

    def run(self, model: PreTrainedModel, batch: Batch) -> Outputs:
        output = self._call(model, batch)
        logits = output.get("logits")
        rows = logits if logits is not None else next(iter(output.values()))
        return Outputs(rows.flatten(0, -2), are_logits=logits is not None and logits.shape[-1] > 1)

    def _call(self, model: PreTrainedModel, batch: Batch, **options: Any) -> Any:
        inputs = {name: tensor.to(model.device) for name, tensor in batch.inputs.items()}
        return model(**inputs, attention_mask=torch.ones_like(inputs["input_ids"]), return_dict=True, **options)

    def _sequences(self, texts: Sequence[str]) -> Iterator[list[int]]:
        encoded = (self.tokenizer(text, truncation=True, max_length=self.window).input_ids for text in texts)
        return filter(None, encoded)


class _RunningText(Task):
    """Passages are packed into windows of the model's full length, each with the tokenizer's special tokens."""

    def texts(self, corpus: Corpus) -> list[str]:
        return corpus.passages()

    def special_tokens(self) -> tuple[list[int], list[int]]:
        """What the tokenizer puts before and after a text."""
        probe = self.tokenizer("a", return_special_tokens_mask=True)
        ids, plain = probe.input_ids, [at for at, special in enumerate(probe.special_tokens_mask) if not special]
        return (ids[: plain[0]], ids[plain[-1] + 1 :]) if plain else (ids, [])

    def _sequences(self, texts: Sequence[str]) -> Iterator[list[int]]:
        before, after = self.special_tokens()
        room = self.window - len(before) - len(after)
        pending: list[int] = []
        for start in range(0, len(texts), _PASSAGES_AT_ONCE):
            text = "".join(texts[start : start + _PASSAGES_AT_ONCE])
            pending += self.tokenizer(text, add_special_tokens=False, verbose=False).input_ids
            while len(pending) >= room:
                yield before + pending[:room] + after
                del pending[:room]
        if len(pending) > 1:
            yield before + pending + after


class CausalTask(_RunningText):
    def special_tokens(self) -> tuple[list[int], list[int]]:
        return super().special_tokens()[0], []

    def batch(self, ids: Tensor) -> Batch:
        return Batch({"input_ids": ids}, torch.nn.functional.pad(ids[:, 1:], (0, 1), value=IGNORED))

    def run(self, model: PreTrainedModel, batch: Batch) -> Outputs:
        assert batch.labels is not None
        logits = self._call(model, batch, use_cache=False).logits
        return Outputs(logits.flatten(0, 1), True, batch.labels.flatten().to(logits.device))


class MaskedTask(_RunningText):
    def batch(self, ids: Tensor) -> Batch:
        draw = torch.rand(ids.shape).masked_fill(torch.isin(ids, torch.tensor(self.tokenizer.all_special_ids)), 2)
        hidden = (draw < _MASKED_SHARE) | (draw == draw.min())
        inputs = {"input_ids": ids.masked_fill(hidden, self.tokenizer.mask_token_id)}
        return Batch(inputs, ids.masked_fill(~hidden, IGNORED))

    def run(self, model: PreTrainedModel, batch: Batch) -> Outputs:
        assert batch.labels is not None
        logits = self._call(model, batch).logits
        labels = batch.labels.to(logits.device)
        return Outputs(logits[labels != IGNORED], True, labels[labels != IGNORED])


class Seq2SeqTask(_RunningText):
    """Plain text has no targets, so the decoder is led through the source text itself."""

    def __init__(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
        super().__init__(model, tokenizer)
        self.start = model.generation_config.decoder_start_token_id or 0

    def batch(self, ids: Tensor) -> Batch:
        shifted = torch.nn.functional.pad(ids[:, :-1], (1, 0), value=self.start)
        return Batch({"input_ids": ids, "decoder_input_ids": shifted})


def reads_text(model: PreTrainedModel) -> bool:
    return model.main_input_name == "input_ids"


def is_causal(model: PreTrainedModel) -> bool:
    return reads_text(model) and model.can_generate() and not getattr(model.config, "is_encoder_decoder", False)


def task_for(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> Task:
    if is_causal(model):
        return CausalTask(model, tokenizer)
    if model.can_generate():
        return Seq2SeqTask(model, tokenizer)
    if type(model).__name__ in MODEL_FOR_MASKED_LM_MAPPING_NAMES.values() and tokenizer.mask_token_id is not None:
        return MaskedTask(model, tokenizer)
    return Task(model, tokenizer)
