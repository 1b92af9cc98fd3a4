"""Training text that the teacher writes, where there is no data."""

import itertools
from collections.abc import Iterator
from typing import Any

from ..data.sampling import sample_batches
from ..data.tasks import Batch, CausalTask
from ..recipes.training import Options
from .batches import seeded

_PART = 2**15  # tokens that are sampled at a time


def samples(teacher: Any, task: CausalTask, options: Options, start: int) -> Iterator[Batch]:
    """From batch number `start` on. Each part has a seed of its own, so a resumed run samples no earlier one."""
    size = options.batch_tokens
    count = -(-min(_PART, options.most_tokens or _PART) // size)
    first, skipped = divmod(start, count)

    def part(number: int) -> list[Batch]:
        with seeded(options, 1 + number):  # The first seed drew the held-out text.
            return sample_batches(teacher, task, count * size, size=size)[0][:count]

    return itertools.islice(itertools.chain.from_iterable(map(part, itertools.count(first))), skipped, None)
