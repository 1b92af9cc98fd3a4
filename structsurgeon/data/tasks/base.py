"""What all tasks share."""

import inspect
import logging
import random
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ...errors import UnsuitableData, UserError, explained, suggest
from ..corpus import Corpus, Example
from .metrics import Metric

logger = logging.getLogger(__name__)

IGNORED = -100
WINDOW = 1024
MEDIA_TOKENS = 200  # What an image or a sound counts as: about the patches of a ViT.
_FEWEST_FAMILIES = 20  # With fewer, as with the hypotheses of zero-shot labels, the held-out part would lack some.
_CLASSIFIERS = ("ForSequenceClassification", "ForImageClassification", "ForAudioClassification", "WithTeacher")


class Batch(NamedTuple):
    inputs: dict[str, Tensor]  # each (sequences, length)
    labels: Tensor | None = None  # (sequences,), or (sequences, length) with IGNORED where nothing is predicted
    media: tuple[Example, ...] = ()  # read when the batch is run
    examples: tuple[Example, ...] = ()  # of text: where each sequence came from
    marks: Tensor | None = None  # (sequences, ...): what the task notes of each, and the model does not see

    @property
    def tokens(self) -> int:
        return MEDIA_TOKENS * len(self.media) or self.inputs["input_ids"].numel()


class Outputs(NamedTuple):
    rows: Tensor  # (predictions, classes or features)
    are_logits: bool
    labels: Tensor | None = None  # (predictions,), with IGNORED in the last row of a causal sequence


def labelled_outputs(logits: Tensor, labels: Tensor) -> Outputs:
    """Only the positions at which something is predicted."""
    labels = labels.to(logits.device)
    predicted = labels != IGNORED
    return Outputs(logits[predicted], True, labels[predicted])


class Task:
    """A model that makes one prediction for each example, or has no head."""

    predicts_tokens = False
    describes = False  # An example's text is what the model should write of its image or sound.
    one_at_a_time = False
    needs_labels = True  # Otherwise labels that are not the model's are set aside, with a warning.
    guesses_numbering = False  # The model names its classes, and the data gives only numbers.
    scores_answers = False  # Of a conversation, `sample` scores only what the assistant says.
    sampled_length: int | None = None  # the most tokens that `sample` scores in a row, if not a whole window
    is_outdated = False  # See `outdate`.
    media: str | None = None
    measuring = 1  # how many times the usual amount of held-out data its metrics need
    original: Callable[[], PreTrainedModel] | None = None  # It writes the texts that the data does not give.

    def __init__(self, model: PreTrainedModel) -> None:
        self.config, self.arguments = model.config, inspect.signature(model.forward).parameters.keys()
        self.options: dict[str, Any] = {}  # for each call of the model
        self.head = nn.Sequential()  # what follows the model, and is not converted
        # Labels in the data mean nothing to a model that does not choose one class for each example.
        self.classifies = type(model).__name__.endswith(_CLASSIFIERS) and model.config.num_labels > 1
        problem = getattr(model.config, "problem_type", None)
        self.is_multi_label = self.classifies and problem == "multi_label_classification"
        self.classifies &= problem in (None, "single_label_classification")

    def outdate(self) -> None:
        """Make the batches and the outputs on which a stored training state of version 1 or 2 was begun."""
        self.is_outdated, self.is_multi_label = True, False

    def examples(self, corpus: Corpus) -> list[Example]:
        self._require_kind(corpus)
        examples = corpus.examples()
        if not (self.classifies and examples and examples[0].label is not None):
            return examples
        try:
            classes = self._numbered({str(example.label) for example in examples}, corpus.classes)
        except UserError as error:
            self._set_labels_aside(corpus, error)
            classes = {}
        return [example._replace(label=classes.get(str(example.label))) for example in examples]

    def hold_out(self, examples: list[Example], parts: int = 10) -> tuple[list[Example], list[Example]]:
        """The examples to fit on, and one of so many parts to measure on, which is the same on every call."""
        families = _families(examples)
        halves = cut_last(random.Random(0).sample(families, len(families)), parts)  # Files are often sorted by class.
        fitted_on, held_out = ([example for family in half for example in family] for half in halves)
        return fitted_on, held_out

    def batches(self, examples: Sequence[Example], tokens: float, size: int = WINDOW) -> list[Batch]:
        """Batches of about `size` tokens each and `tokens` in all, from the start of `examples`."""
        raise NotImplementedError

    def sample(self, examples: Sequence[Example], tokens: float) -> list[Batch]:
        """The same from all over `examples`, since files are often sorted."""
        order = torch.randperm(len(examples), generator=torch.Generator().manual_seed(0))
        return self.batches([examples[at] for at in order.tolist()], tokens)

    def run(self, model: nn.Module, batch: Batch) -> Outputs:
        output = self._call(model, batch)
        logits = output.get("logits")
        embeddings = [value for name, value in output.items() if name.endswith("_embeds")]  # CLIP and its kin
        rows = logits if logits is not None else torch.cat(embeddings) if embeddings else next(iter(output.values()))
        if rows.ndim == 4:  # Images have their classes or features before their pixels.
            rows = rows.movedim(1, -1)
        if self.is_multi_label:  # Each label is a choice between no and yes, whose softmax is the label's sigmoid.
            rows = torch.stack([torch.zeros_like(rows), rows], -1)
        labels = None if batch.labels is None else batch.labels.to(rows.device)
        are_scores = rows.shape[-1] == 1 or getattr(self.config, "problem_type", None) == "regression"
        return Outputs(rows.flatten(0, -2), logits is not None and not are_scores, labels)

    def losses(self, rows: Tensor, labels: Tensor) -> Tensor:
        """For each labelled prediction. Logits come as log probabilities."""
        return nn.functional.nll_loss(rows, labels, reduction="none")

    def predictions(self, model: nn.Module, batch: Batch, outputs: Outputs) -> list[Any]:
        """What `metrics` needs to know of one model on one batch, for which `run` gave `outputs`."""
        if not self.is_multi_label:
            return []
        return [*map(tuple, outputs.rows.argmax(-1).view(-1, self.config.num_labels).tolist())]

    def generations(self, model: nn.Module, batches: Sequence[Batch]) -> list[Any]:
        """In place of `predictions`, where the model writes freely."""
        return []

    def metrics(self, own: list[Any], reference: list[Any] | None) -> list[Metric]:
        """The task's own metrics, from each model's `predictions` on all the batches, in the same order.

        The first is the headline, but for a task that predicts tokens, where they follow perplexity.
        """
        if not own or reference is None:
            return []
        same = [ours == theirs for ours, theirs in zip(own, reference, strict=True)]
        return [Metric.mean("label_agreement", same, 1, chance=max(Counter(reference).values()) / len(same))]

    def settings(self, batches: Sequence[Batch]) -> list[Any]:
        """For a cache's key: all that the results on these batches depend on, but for them and for the weights."""
        return [type(self).__name__, self.options]

    def _inputs(self, batch: Batch) -> dict[str, Tensor]:
        return {**batch.inputs, "attention_mask": torch.ones_like(batch.inputs["input_ids"])}

    def _call(self, model: Any, batch: Batch) -> Any:
        inputs = {name: tensor.to(model.device) for name, tensor in self._inputs(batch).items()}
        caches = self.arguments & {"use_cache", "past_key_values", "cache"}
        with failing_as(type(model).__name__):
            return model(**inputs, **({"use_cache": False} if caches else {}), **self.options, return_dict=True)

    def _require_kind(self, corpus: Corpus) -> None:
        if corpus.media != self.media:
            raise UserError(f"{corpus.name} holds {corpus.media or 'text'} data, and not {self.media or 'text'}.")
        if corpus.rows and corpus.rows[0].messages:
            raise UserError(f"{corpus.name} holds conversations, which only a causal language model reads, as text.")

    def _set_labels_aside(self, corpus: Corpus, cause: UserError) -> None:
        if self.needs_labels and not corpus.labels_are_folders:
            raise cause
        logger.warning("The labels of %s are not used. %s", corpus.name, cause)

    def _classes(self, examples: Sequence[Example]) -> Tensor | None:
        labels = [int(example.label) for example in examples if self.classifies and example.label is not None]
        return torch.tensor(labels) if labels else None

    def _numbered(self, labels: set[str], their_names: Sequence[str]) -> dict[str, str]:
        """The model's number for each label. A column holds either the model's names for its classes, or numbers."""
        names = {str(name).lower(): str(at) for at, name in self.config.id2label.items()}
        numbers = {str(at): str(at) for at in self.config.id2label} | {"false": "0", "true": "1"}
        theirs = {str(at): _closest(name.lower(), names) for at, name in enumerate(their_names)}
        plain = {label: label.lower().removesuffix(".0") for label in labels}
        for known in ({at: names[name] for at, name in theirs.items() if name in names}, names, numbers):
            if known.keys() >= {*plain.values()}:
                self.guesses_numbering |= known is numbers and "label_0" not in names
                if known is numbers and theirs and "label_0" not in names:
                    logger.warning("The data's classes %s are taken for the model's %s.", their_names[:5], [*names][:5])
                return {label: known[word] for label, word in plain.items()}
        unknown = min({*plain.values()} - names.keys() - numbers.keys(), default=None)
        cause = "The labels mix names and numbers" if unknown is None else f"The model has no class {unknown!r}"
        raise UserError(f"{cause}: its classes start {', '.join([*names][:5])}.{suggest(unknown or '', names)}")


def _closest(name: str, names: Iterable[str]) -> str:
    """`pos` for `positive`, and the reverse."""
    near = [each for each in names if min(len(name), len(each)) > 2 and each[: len(name)] == name[: len(each)]]
    return near[0] if len(near) == 1 else name


def failing_as(name: str) -> AbstractContextManager[None]:
    kinds = AttributeError, ImportError, LookupError, RuntimeError, TypeError, ValueError
    return explained(f"{name} fails on this data", *kinds, raising=UnsuitableData)


def cut_last(items: list[Any], parts: int) -> tuple[list[Any], list[Any]]:
    cut = len(items) - max(1, round(len(items) / parts))
    return items[:cut], items[cut:]


def _families(examples: list[Example]) -> list[list[Example]]:
    """Pairs stay together by the half that repeats most: the questions on a passage, or the passages for a query."""
    by_first, by_second = defaultdict(list), defaultdict(list)
    for example in examples if examples and examples[0].other_texts else ():
        by_first[example.text].append(example)
        by_second[example.other_texts].append(example)
    ways = [[*way.values()] for way in (by_first, by_second) if len(way) >= _FEWEST_FAMILIES]
    return min(ways, key=len, default=[[example] for example in examples])
