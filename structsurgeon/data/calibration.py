"""Choose the batches that a model is fitted on, and the ones that it is measured on."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedModel

from ..errors import UserError
from .corpus import Corpus, Example
from .sampling import Memoize, sample_batches
from .tasks import WINDOW, Batch, CausalTask, Task, is_causal, task_for

_SAMPLES = "samples from the original model"
HELD_OUT_TOKENS = 4096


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


def prepare(
    model: PreTrainedModel,
    processor: Any,
    data: Corpus | None,
    eval_data: Corpus | None,
    tokens: int,
    *,
    memoize: Memoize = lambda key, draw: draw(),
    fitting: bool = True,
) -> Calibration:
    """`tokens` tokens to fit on, unless `fitting` is off, and others to measure on."""
    if data is None and eval_data is None and (processor is None or not is_causal(model)):
        return Calibration()
    task = task_for(model, processor, data or eval_data)
    task.needs_labels = False
    held_out_tokens = min(HELD_OUT_TOKENS, tokens // 4)
    fitted_on = held_out = None
    if data is not None:
        examples, held_out = divide(task, data, eval_data, held_out_tokens)
        # Many short passages from all over the data give better statistics than a few long ones.
        fitted_on = make_split(task, data.name, shuffled(examples), tokens)
    elif eval_data is not None:
        held_out = make_split(task, eval_data.name, task.examples(eval_data), held_out_tokens)
    if data is None and isinstance(task, CausalTask) and (fitting or held_out is None):
        own, more = sample_batches(
            model, task, tokens if fitting else 0, 0 if held_out else held_out_tokens, memoize=memoize
        )
        fitted_on, held_out = Split(_SAMPLES, own), held_out or Split(f"fresh {_SAMPLES}", more)
    return Calibration(task, fitted_on if fitting else None, held_out)


def divide(task: Task, data: Corpus, eval_data: Corpus | None, tokens: int) -> tuple[list[Example], Split]:
    """The examples to fit on, and up to `tokens` tokens that are not among them."""
    if eval_data is not None and (rest_of_data := data.without(eval_data)).rows:
        others = task.examples(eval_data)
        held_out = make_split(task, eval_data.name, others if task.predicts_tokens else _mixed(others), tokens)
        return task.examples(rest_of_data), held_out
    examples, rest = task.hold_out(task.examples(data))
    return examples, make_split(task, f"a tenth of {data.name}", rest, tokens)


def make_split(task: Task, name: str, examples: Sequence[Example], tokens: float, size: int = WINDOW) -> Split:
    batches = task.batches(examples, tokens, size)
    if not batches:
        raise UserError(f"There is too little in {name}. Give more: about 100 kB of text is enough.")
    return Split(name, batches)


def shuffled(items: Sequence[Any], generator: torch.Generator | None = None) -> list[Any]:
    return [items[at] for at in torch.randperm(len(items), generator=generator).tolist()]


def _mixed(examples: list[Example]) -> list[Example]:
    return shuffled(examples, torch.Generator().manual_seed(0))
