"""The order of the training data. It depends on the data and the options alone, which is what lets a run resume."""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from ..data.calibration import make_split, shuffled
from ..data.corpus import Example
from ..data.tasks import Batch, Task
from ..data.tasks.base import MEDIA_TOKENS
from ..recipes.training import Options

_PART = 2**20  # characters that are tokenized at a time
_STRETCH = 256  # passages of running text that stay together


def epoch(
    task: Task, examples: Sequence[Example], options: Options, number: int, tokens: float = math.inf
) -> list[Batch]:
    """One pass over the data, or over `tokens` of it."""
    with seeded(options, number):
        ordered = examples if _is_running(task, examples) and tokens == math.inf else shuffled(examples)
        return shuffled(make_split(task, "the training data", ordered, tokens, options.batch_tokens).batches)


def whole_epochs(task: Task, examples: Sequence[Example], options: Options) -> Iterator[list[Batch]]:
    return (epoch(task, examples, options, number) for number in itertools.count())


def parts_of_epochs(task: Task, examples: Sequence[Example], options: Options) -> Iterator[list[Batch]]:
    """For a run with a limit, which prepares little more than it uses. Each part comes from all over the data."""
    count = math.ceil(sum(example.size for example in examples) / _PART)
    if task.media and options.most_tokens:  # At once, since the model may describe them, and it changes as it learns.
        tokens = options.most_tokens * max(1, MEDIA_TOKENS / options.batch_tokens)
        tokens += (options.batches_per_step or 1) * max(options.batch_tokens, MEDIA_TOKENS)
        if tokens < MEDIA_TOKENS * len(examples):
            yield epoch(task, examples, options, 0, tokens)
    if task.media or count < 2:
        yield from whole_epochs(task, examples, options)
    size, numbers = _STRETCH if _is_running(task, examples) else 1, itertools.count()
    while True:
        with seeded(options, next(numbers)):
            starts = shuffled(range(0, len(examples), size))
        for at in range(min(count, len(starts))):
            part = [example for start in starts[at::count] for example in examples[start : start + size]]
            yield epoch(task, part, options, next(numbers))


def _is_running(task: Task, examples: Sequence[Example]) -> bool:
    return task.predicts_tokens and all(example.label is None for example in examples[:1])


@contextmanager
def seeded(options: Options, number: int) -> Iterator[None]:
    with torch.random.fork_rng():
        torch.manual_seed((options.seed + 0x9E3779B1 * number) % 2**32)  # The generator takes only 32 bits.
        yield
