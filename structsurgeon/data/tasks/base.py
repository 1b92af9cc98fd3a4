"""What all tasks share."""

import inspect
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ...errors import UserError, first_line, suggest
from ..corpus import Corpus, Example

IGNORED = -100
WINDOW = 1024
MEDIA_TOKENS = 200  # What an image or a sound counts as: about the patches of a ViT.
_CLASSIFIERS = ("ForSequenceClassification", "ForImageClassification", "ForAudioClassification", "WithTeacher")


class Batch(NamedTuple):
    inputs: dict[str, Tensor]  # each (sequences, length)
    labels: Tensor | None = None  # (sequences,), or (sequences, length) with IGNORED where nothing is predicted
    media: tuple[Example, ...] = ()  # read when the batch is run

    @property
    def tokens(self) -> int:
        return MEDIA_TOKENS * len(self.media) or self.inputs["input_ids"].numel()


class Outputs(NamedTuple):
    rows: Tensor  # (predictions, classes or features)
    are_logits: bool
    labels: Tensor | None = None  # (predictions,), with IGNORED in the last row of a causal sequence


class Task:
    """A model that makes one prediction for each example, or has no head."""

    predicts_tokens = False
    one_at_a_time = False
    media: str | None = None

    def __init__(self, model: PreTrainedModel) -> None:
        self.config, self.arguments = model.config, inspect.signature(model.forward).parameters.keys()
        # Labels in the data mean nothing to a model that does not choose one class for each example.
        self.classifies = type(model).__name__.endswith(_CLASSIFIERS) and model.config.num_labels > 1
        self.classifies &= getattr(model.config, "problem_type", None) != "multi_label_classification"

    def examples(self, corpus: Corpus) -> list[Example]:
        self._require_kind(corpus)
        examples = corpus.examples()
        if not self.classifies:
            return examples
        known = self._known_classes()
        if corpus.labels_are_folders and any(str(example.label).lower() not in known for example in examples):
            return [example._replace(label=None) for example in examples]  # They are not all named for its classes.
        if corpus.classes and all(name.lower() in known for name in corpus.classes):  # Its numbers may differ.
            names = {str(at): name for at, name in enumerate(corpus.classes)}
            examples = [example._replace(label=names.get(str(example.label), example.label)) for example in examples]
        self._classes(examples)  # An unknown label is refused now.
        return examples

    def hold_out(self, examples: list[Example]) -> tuple[list[Example], list[Example]]:
        """The examples to fit on, and a tenth to measure on, which is the same on every call."""
        return cut_a_tenth(random.Random(0).sample(examples, len(examples)))  # Files are often sorted by class.

    def batches(self, examples: Sequence[Example], tokens: float, size: int = WINDOW) -> list[Batch]:
        """Batches of about `size` tokens each and `tokens` in all, from the start of `examples`."""
        raise NotImplementedError

    def run(self, model: nn.Module, batch: Batch) -> Outputs:
        output = self._call(model, batch)
        logits = output.get("logits")
        embeddings = [value for name, value in output.items() if name.endswith("_embeds")]  # CLIP and its kin
        rows = logits if logits is not None else torch.cat(embeddings) if embeddings else next(iter(output.values()))
        if rows.ndim == 4:  # Images have their classes or features before their pixels.
            rows = rows.movedim(1, -1)
        labels = None if batch.labels is None else batch.labels.to(rows.device)
        return Outputs(rows.flatten(0, -2), logits is not None and rows.shape[-1] > 1, labels)

    def _inputs(self, batch: Batch) -> dict[str, Tensor]:
        return {**batch.inputs, "attention_mask": torch.ones_like(batch.inputs["input_ids"])}

    def _call(self, model: Any, batch: Batch) -> Any:
        inputs = {name: tensor.to(model.device) for name, tensor in self._inputs(batch).items()}
        caches = "use_cache" in self.arguments or "past_key_values" in self.arguments
        with failing_as(type(model).__name__):
            return model(**inputs, **({"use_cache": False} if caches else {}), return_dict=True)

    def _require_kind(self, corpus: Corpus) -> None:
        if corpus.media != self.media:
            raise UserError(f"{corpus.name} holds {corpus.media or 'text'} data, and not {self.media or 'text'}.")
        if corpus.rows and corpus.rows[0].messages:
            raise UserError(f"{corpus.name} holds conversations, which only a causal language model reads, as text.")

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


@contextmanager
def failing_as(name: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except (AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise UserError(f"{name} fails on this data: {first_line(error)}") from error


def cut_a_tenth(examples: list[Example]) -> tuple[list[Example], list[Example]]:
    cut = len(examples) - max(1, round(len(examples) / 10))
    return examples[:cut], examples[cut:]
