"""Choose the batches that a model is fitted on, and the ones that it is measured on."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedModel

from ..errors import UserError
from ..models.walk import find_slots
from ..recipes.effort import Effort
from .corpus import Corpus, Example
from .sampling import Memoize, draw_anew, sample_batches
from .tasks import MEDIA_TOKENS, WINDOW, Batch, CausalTask, Task, is_causal, task_for

SAMPLES = "samples from the original model"
HELD_OUT_TOKENS = 4096  # where each token is a prediction
_HELD_OUT_FOR_EXAMPLES = 24576  # where an example makes only one, or a few
_FOR_A_LIMIT, _FOR_TRAINING = 4, 2  # times as much
_PARTS = {10: "a tenth", 5: "a fifth", 2: "half"}


class Split(NamedTuple):
    name: str
    batches: list[Batch]

    @property
    def tokens(self) -> int:
        return sum(batch.tokens for batch in self.batches)

    def first(self, tokens: int) -> list[Batch]:
        """The fewest batches from the start that hold so many tokens."""
        totals = itertools.accumulate(batch.tokens for batch in self.batches)
        return self.batches[: 1 + sum(total < tokens for total in totals)]


class Calibration(NamedTuple):
    task: Task | None = None
    fitting: Split | None = None
    held_out: Split | None = None


def tokens_for(model: PreTrainedModel, effort: Effort) -> int:
    """They depend on no choice of layers, so that one calibration serves all."""
    widest = max((max(slot.weight.shape) for slot in find_slots(model, embeddings=False) if slot.block), default=0)
    return max(effort.tokens, math.ceil(effort.for_each_channel * widest / WINDOW) * WINDOW)


def prepare(
    model: PreTrainedModel,
    processor: Any,
    data: Corpus | None,
    eval_data: Corpus | None,
    tokens: int,
    *,
    memoize: Memoize = draw_anew,
    fitting: bool = True,
    encoder: Any = None,
    for_a_limit: bool = False,
    sample_share: float = 0.0,
    fills_up: bool = False,
) -> Calibration:
    """`tokens` tokens to fit on, unless `fitting` is off, and others to measure on.

    Beside `data`, a causal model writes `sample_share` of the former itself, so that the fit holds on other text too.
    With `fills_up` it also writes what the data lacks.
    """
    if data is None and eval_data is None and (processor is None or not is_causal(model)):
        return Calibration()
    task = task_for(model, processor, data or eval_data, encoder)
    task.needs_labels, task.original = False, lambda: model
    held_out_tokens = _to_measure_on(task, tokens) * (_FOR_A_LIMIT if for_a_limit else 1)
    fitted_on = held_out = None
    if data is not None:
        examples, held_out = _divide(task, data, eval_data, held_out_tokens, tokens)
        share = sample_share if fitting and isinstance(task, CausalTask) else 0
        # Many short passages from all over the data give better statistics than a few long ones.
        fitted_on = make_split(task, data.name, shuffled(examples), round(tokens * (1 - share)))
        count = round(fitted_on.tokens * share / (1 - share))
        count = max(count, tokens - fitted_on.tokens) if fitting and fills_up else count
        if isinstance(task, CausalTask) and count:
            (own,) = sample_batches(model, task, count, memoize=memoize)
            fitted_on = Split(f"{data.name} and {SAMPLES}", interleaved(fitted_on.batches, own))
    elif eval_data is not None:
        held_out = _measured_on(task, eval_data, held_out_tokens)
    if data is None and isinstance(task, CausalTask) and (fitting or held_out is None):
        own, more = sample_batches(
            model, task, tokens if fitting else 0, 0 if held_out else held_out_tokens, memoize=memoize
        )
        fitted_on, held_out = Split(SAMPLES, own), held_out or Split(f"fresh {SAMPLES}", more)
    return Calibration(task, fitted_on if fitting else None, held_out)


def divide(task: Task, data: Corpus, eval_data: Corpus | None) -> tuple[list[Example], Split]:
    """The examples to train on, and others by which to choose the best state."""
    tokens = _to_measure_on(task, math.inf) * (1 if task.predicts_tokens else _FOR_TRAINING)
    return _divide(task, data, eval_data, tokens, math.inf)


def held_out_alone(task: Task, eval_data: Corpus | None, teacher: Callable[[], PreTrainedModel]) -> Split:
    """For a causal model that trains on its teacher's samples."""
    assert isinstance(task, CausalTask)
    if eval_data is not None:
        return _measured_on(task, eval_data, HELD_OUT_TOKENS)
    return Split(f"fresh {SAMPLES}", sample_batches(teacher(), task, HELD_OUT_TOKENS)[0])


def _to_measure_on(task: Task, fitted: float) -> int:
    usual = min(HELD_OUT_TOKENS, fitted / 4) if task.predicts_tokens else min(_HELD_OUT_FOR_EXAMPLES, fitted)
    return int(usual) * task.measuring


def _divide(
    task: Task, data: Corpus, eval_data: Corpus | None, tokens: int, fitted: float
) -> tuple[list[Example], Split]:
    """The examples to take `fitted` tokens from, and up to `tokens` tokens that are not among them."""
    if eval_data is not None and (rest_of_data := data.without(eval_data)).rows:
        examples = task.examples(rest_of_data)
        return examples, _measured_on(task, eval_data, tokens)
    examples = task.examples(data)
    parts = 10 if task.predicts_tokens else _parts(examples, tokens, fitted)
    examples, rest = task.hold_out(examples, parts)
    split = sampled_split if task.predicts_tokens else make_split  # The other tasks hold out at random.
    return examples, split(task, f"{_PARTS[parts]} of {data.name}", rest, tokens)


def _parts(examples: list[Example], tokens: int, fitted: float) -> int:
    """More than a tenth is held out where that is too little, and the fit can spare it."""
    total = sum(example.size / 4 if example.media is None else MEDIA_TOKENS for example in examples)
    possible = [10, *(parts for parts in _PARTS if total - total / parts >= fitted)]
    return next((parts for parts in possible if total / parts >= tokens), possible[-1])


def _measured_on(task: Task, corpus: Corpus, tokens: int) -> Split:
    return sampled_split(task, corpus.name, task.examples(corpus), tokens)


def sampled_split(task: Task, name: str, examples: Sequence[Example], tokens: float) -> Split:
    """From all over the examples, and the same on every run."""
    from_start = task.is_outdated and task.predicts_tokens
    return _split(name, (task.batches if from_start else task.sample)(examples, tokens))


def make_split(task: Task, name: str, examples: Sequence[Example], tokens: float, size: int = WINDOW) -> Split:
    return _split(name, task.batches(examples, tokens, size))


def _split(name: str, batches: list[Batch]) -> Split:
    if not batches:
        raise UserError(f"There is too little in {name}. Give more: about 100 kB of text is enough.")
    return Split(name, batches)


def interleaved(*groups: Sequence[Batch]) -> list[Batch]:
    """Each group spread evenly, so that any stretch has them in about the same shares."""
    placed = [((at + 0.5) / len(group), batch) for group in groups for at, batch in enumerate(group)]
    return [batch for _, batch in sorted(placed, key=lambda each: each[0])]


def shuffled(items: Sequence[Any]) -> list[Any]:
    return [items[at] for at in torch.randperm(len(items)).tolist()]
