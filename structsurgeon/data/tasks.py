"""What a model predicts, and how examples become its input.

No input is ever padded: only sequences of one length share a batch. So padding can enter no statistic, loss or
metric, and a tokenizer needs no pad token.
"""

import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from PIL import Image, ImageOps
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from ..errors import UserError, first_line, suggest
from .corpus import Corpus, Example

IGNORED = -100
WINDOW = 1024
_PASSAGES_AT_ONCE = 256
_MASKED_SHARE = 0.15
_CLASSIFIERS = ("ForSequenceClassification", "ForImageClassification", "ForImageClassificationWithTeacher")
_IMAGE_TOKENS = 200  # What an image counts as: about the patches of a ViT.


class Batch(NamedTuple):
    inputs: dict[str, Tensor]  # each (sequences, length)
    labels: Tensor | None = None  # (sequences,), or (sequences, length) with IGNORED where nothing is predicted
    images: tuple[str, ...] = ()  # files, which are read when the batch is run

    @property
    def tokens(self) -> int:
        return _IMAGE_TOKENS * len(self.images) or self.inputs["input_ids"].numel()


class Outputs(NamedTuple):
    rows: Tensor  # (predictions, classes or features)
    are_logits: bool
    labels: Tensor | None = None  # (predictions,), with IGNORED in the last row of a causal sequence


class Task:
    """A model that makes one prediction for each example, or has no head."""

    predicts_tokens = False
    reads_images = False

    def __init__(self, model: PreTrainedModel) -> None:
        self.config = model.config
        # Labels in the data mean nothing to a model that does not choose one class for each example.
        self.classifies = type(model).__name__.endswith(_CLASSIFIERS) and model.config.num_labels > 1

    def examples(self, corpus: Corpus) -> list[Example]:
        if corpus.are_images != self.reads_images:
            raise UserError(f"This model reads {'images' if self.reads_images else 'text'}, unlike {corpus.name}.")
        examples = corpus.examples()
        if (
            corpus.are_images
            and corpus.labels
            and not self._known_classes().keys() >= set(map(str.lower, corpus.labels))
        ):
            return [Example(example.content) for example in examples]  # The folders are not all named for its classes.
        self._classes(examples)  # An unknown label is refused now.
        return examples

    def hold_out(self, examples: list[Example]) -> tuple[list[Example], list[Example]]:
        """The examples to fit on, and a tenth to measure on, which is the same on every call."""
        shuffled = random.Random(0).sample(examples, len(examples))  # Files are often sorted by class.
        return _cut_a_tenth(shuffled)

    def batches(self, examples: Sequence[Example], tokens: float, size: int = WINDOW) -> list[Batch]:
        """Batches of about `size` tokens each and `tokens` in all, from the start of `examples`."""
        raise NotImplementedError

    def run(self, model: nn.Module, batch: Batch) -> Outputs:
        output = self._call(model, batch)
        logits = output.get("logits")
        rows = logits if logits is not None else next(iter(output.values()))
        labels = None if batch.labels is None else batch.labels.to(rows.device)
        return Outputs(rows.flatten(0, -2), logits is not None and logits.shape[-1] > 1, labels)

    def _call(self, model: Any, batch: Batch, **options: Any) -> Any:
        inputs = {name: tensor.to(model.device) for name, tensor in batch.inputs.items()}
        return _forward(model, **inputs, attention_mask=torch.ones_like(inputs["input_ids"]), **options)

    def _classes(self, examples: Sequence[Example]) -> Tensor | None:
        """The examples' labels, which may be the model's names for its classes or their numbers."""
        if not (self.classifies and examples and examples[0].label is not None):
            return None
        known = self._known_classes()
        labels = [str(example.label).lower().removesuffix(".0") for example in examples]
        if unknown := next((label for label in labels if label not in known), None):
            listing = ", ".join(map(str, [*self.config.id2label.values()][:5]))
            raise UserError(
                f"The model has no class {unknown!r}: its classes start {listing}.{suggest(unknown, known)}"
            )
        return torch.tensor([known[label] for label in labels])

    def _known_classes(self) -> dict[str, int]:
        names = self.config.id2label
        return {str(at): int(at) for at in names} | {str(name).lower(): int(at) for at, name in names.items()}


class ImageTask(Task):
    reads_images = True

    def __init__(self, model: PreTrainedModel, processor: Any) -> None:
        super().__init__(model)
        self.processor = processor

    def batches(self, examples: Sequence[Example], tokens: float, size: int = WINDOW) -> list[Batch]:
        examples = examples[: int(min(len(examples), max(1, tokens / _IMAGE_TOKENS)))]
        step = max(1, size // _IMAGE_TOKENS)
        parts = (examples[start : start + step] for start in range(0, len(examples), step))
        return [Batch({}, self._classes(part), tuple(example.content for example in part)) for part in parts]

    def _call(self, model: Any, batch: Batch, **options: Any) -> Any:
        pixels = self.processor(images=[*map(_open_image, batch.images)], return_tensors="pt").pixel_values
        return _forward(model, pixel_values=pixels.to(model.device))


class TextTask(Task):
    def __init__(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
        super().__init__(model)
        self.tokenizer = tokenizer
        self.window = min(WINDOW, _positions(model), tokenizer.model_max_length)
        self.vocabulary = getattr(model.config.get_text_config(), "vocab_size", None) or len(tokenizer)
        has_head = "For" in type(model).__name__
        self.needs_decoder_inputs = getattr(model.config, "is_encoder_decoder", False) and not has_head
        # With no pad token, a decoder's classification head refuses to look for the ends of several sequences.
        self.one_at_a_time = has_head and not self.predicts_tokens and getattr(self.config, "pad_token_id", 0) is None

    def batches(self, examples: Sequence[Example], tokens: float, size: int = WINDOW) -> list[Batch]:
        by_length, count = defaultdict(list), 0
        for ids, example in self._sequences(examples, size):
            if count >= tokens:
                break
            if max(ids) >= self.vocabulary:
                raise UserError(f"The tokenizer gave token {max(ids)}, but the model knows only {self.vocabulary}.")
            by_length[len(ids)].append((ids, example))
            count += len(ids)
        batches = []
        for length, sequences in by_length.items():
            step = 1 if self.one_at_a_time else max(1, size // length)
            for start in range(0, len(sequences), step):
                rows, sources = zip(*sequences[start : start + step], strict=True)
                batches.append(self.batch(torch.tensor(rows), sources))
        return batches

    def batch(self, ids: Tensor, examples: Sequence[Example]) -> Batch:
        decoder = {"decoder_input_ids": ids} if self.needs_decoder_inputs else {}
        return Batch({"input_ids": ids, **decoder}, self._classes(examples))

    def _sequences(self, examples: Sequence[Example], size: int) -> Iterator[tuple[list[int], Example]]:
        for example in examples:
            if ids := self.tokenizer(example.content, truncation=True, max_length=self.window).input_ids:
                yield ids, example


class _RunningText(TextTask):
    """Passages are packed into windows of the model's full length, each with the tokenizer's special tokens."""

    predicts_tokens = True

    def examples(self, corpus: Corpus) -> list[Example]:
        super().examples(corpus._replace(documents=[], labels=None))
        return corpus.passages()

    def hold_out(self, examples: list[Example]) -> tuple[list[Example], list[Example]]:
        return _cut_a_tenth(examples)  # Neighbouring passages are too much alike to be told apart at random.

    def special_tokens(self) -> tuple[list[int], list[int]]:
        """What the tokenizer puts before and after a text."""
        probe = self.tokenizer("a", return_special_tokens_mask=True)
        ids, plain = probe.input_ids, [at for at, special in enumerate(probe.special_tokens_mask) if not special]
        return (ids[: plain[0]], ids[plain[-1] + 1 :]) if plain else (ids, [])

    def _sequences(self, examples: Sequence[Example], size: int) -> Iterator[tuple[list[int], Example]]:
        before, after = self.special_tokens()
        room = min(self.window, size) - len(before) - len(after)
        pending: list[int] = []
        for start in range(0, len(examples), _PASSAGES_AT_ONCE):
            text = "".join(example.content for example in examples[start : start + _PASSAGES_AT_ONCE])
            pending += self.tokenizer(text, add_special_tokens=False, verbose=False).input_ids
            while len(pending) >= room:
                yield before + pending[:room] + after, Example("")
                del pending[:room]
        if len(pending) > 1:
            yield before + pending + after, Example("")

    def run(self, model: nn.Module, batch: Batch) -> Outputs:
        assert batch.labels is not None
        logits = self._call(model, batch).logits
        labels = batch.labels.to(logits.device)
        return Outputs(logits[labels != IGNORED], True, labels[labels != IGNORED])


class CausalTask(_RunningText):
    def special_tokens(self) -> tuple[list[int], list[int]]:
        return super().special_tokens()[0], []

    def batch(self, ids: Tensor, examples: Sequence[Example] = ()) -> Batch:
        return Batch({"input_ids": ids}, pad(ids[:, 1:], (0, 1), value=IGNORED))

    def run(self, model: nn.Module, batch: Batch) -> Outputs:
        assert batch.labels is not None
        logits = self._call(model, batch, use_cache=False).logits
        return Outputs(logits.flatten(0, 1), True, batch.labels.flatten().to(logits.device))


class MaskedTask(_RunningText):
    def batch(self, ids: Tensor, examples: Sequence[Example]) -> Batch:
        draw = torch.rand(ids.shape).masked_fill(torch.isin(ids, torch.tensor(self.tokenizer.all_special_ids)), 2)
        hidden = (draw < _MASKED_SHARE) | (draw == draw.min())
        inputs = {"input_ids": ids.masked_fill(hidden, self.tokenizer.mask_token_id)}
        return Batch(inputs, ids.masked_fill(~hidden, IGNORED))


class Seq2SeqTask(_RunningText):
    """The decoder is led through each example's label or, in plain text, through the source text itself."""

    def __init__(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
        super().__init__(model, tokenizer)
        self.start = model.generation_config.decoder_start_token_id or 0

    def examples(self, corpus: Corpus) -> list[Example]:
        return super().examples(corpus) if corpus.labels is None else TextTask.examples(self, corpus)

    def batch(self, ids: Tensor, examples: Sequence[Example]) -> Batch:
        labels = ids
        if examples[0].label is not None:
            texts = [example.label for example in examples]
            targets = self.tokenizer(text_target=texts, truncation=True, max_length=self.window).input_ids
            # The decoder is causal, so what fills a short target's row cannot reach its predictions.
            labels = nn.utils.rnn.pad_sequence([*map(torch.tensor, targets)], True, IGNORED)
        shifted = pad(labels[:, :-1].clamp_min(0), (1, 0), value=self.start)
        return Batch({"input_ids": ids, "decoder_input_ids": shifted}, labels)

    def _sequences(self, examples: Sequence[Example], size: int) -> Iterator[tuple[list[int], Example]]:
        paired = bool(examples) and examples[0].label is not None
        return TextTask._sequences(self, examples, size) if paired else super()._sequences(examples, size)


def _forward(model: nn.Module, **inputs: Any) -> Any:
    try:
        return model(**inputs, return_dict=True)
    except UserError:
        raise
    except (AttributeError, IndexError, RuntimeError, TypeError, ValueError) as error:
        raise UserError(f"{type(model).__name__} fails on this data: {first_line(error)}") from error


def _positions(model: PreTrainedModel) -> int:
    """The longest input. RoBERTa and its kin start counting after their padding index."""
    config = model.config.get_text_config()
    limit = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None) or 0
    tables = (module for name, module in model.named_modules() if name.endswith("position_embeddings"))
    padding = getattr(next(tables, None), "padding_idx", None)
    return WINDOW if limit <= 0 else limit if padding is None else limit - padding - 1


def _cut_a_tenth(examples: list[Example]) -> tuple[list[Example], list[Example]]:
    cut = len(examples) - max(1, round(len(examples) / 10))
    return examples[:cut], examples[cut:]


def _open_image(file: str) -> Image.Image:
    try:
        with Image.open(file) as image:
            return ImageOps.exif_transpose(image).convert("RGB")
    except OSError as error:
        raise UserError(f"Cannot read the image {file}: {error}") from None


def reads_text(model: PreTrainedModel) -> bool:
    return model.main_input_name == "input_ids"


def is_causal(model: PreTrainedModel) -> bool:
    return reads_text(model) and model.can_generate() and not getattr(model.config, "is_encoder_decoder", False)


def task_for(model: PreTrainedModel, processor: Any) -> Task:
    """`processor` is the model's tokenizer, image processor or processor, or None if it has none."""
    if model.main_input_name == "pixel_values" and not model.can_generate():
        if processor is None or isinstance(processor, PreTrainedTokenizerBase):
            raise UserError("Images need the model's image processor, and none was found.")
        return ImageTask(model, processor)
    if not reads_text(model):
        raise UserError(
            f"There is no way yet to give data to a {type(model).__name__}: it reads {model.main_input_name}."
        )
    tokenizer = processor if isinstance(processor, PreTrainedTokenizerBase) else getattr(processor, "tokenizer", None)
    if tokenizer is None:
        raise UserError("Text needs the model's tokenizer, and none was found. In Python, pass `tokenizer=`.")
    if is_causal(model):
        return CausalTask(model, tokenizer)
    if model.can_generate():
        return Seq2SeqTask(model, tokenizer)
    if type(model).__name__ in MODEL_FOR_MASKED_LM_MAPPING_NAMES.values() and tokenizer.mask_token_id is not None:
        return MaskedTask(model, tokenizer)
    return TextTask(model, tokenizer)
