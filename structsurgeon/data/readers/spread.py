"""A sample from all over data that is too large to hold: in one pass, in bounded memory, and the same on every run.

The nth item gets the key `n * golden ratio mod 1`, and the items with the lowest keys are kept. Those lie at nearly
even distances (the three-gap theorem), yet unlike every kth item they fall in step with no period of the data.
"""

import heapq
import math
from collections.abc import Callable, Iterable, Iterator

from ..corpus import Example

PARTS = 32  # Of a data set that is too large even to scan, at least so many files or row groups are read.
_GOLDEN = (math.sqrt(5) - 1) / 2
_LONGEST_RUN = 100


def sample(examples: Iterable[Example], size_of: Callable[[Example], int], limit: int, most: int) -> list[Example]:
    """The fewest rows that reach the size `limit`, and at most `most`. Any stretch of them is from all over too."""
    kept: list[tuple[float, int, Example]] = []  # a heap, with the highest key on top
    size, bar = 0, 1.0
    for at, (key, example) in enumerate(_keyed(examples)):
        if key < bar:
            heapq.heappush(kept, (-key, -at, example))
            size += size_of(example)
            while len(kept) > most or size - size_of(kept[0][2]) >= limit:
                negated, _, dropped = heapq.heappop(kept)
                size, bar = size - size_of(dropped), -negated
    return [example for *_, example in sorted(kept, reverse=True)]


def spread_order(count: int) -> list[int]:
    """The numbers below `count`, such that the first few are from all over."""
    return sorted(range(count), key=lambda at: _key(at + 1))


def _key(number: int) -> float:
    return number * _GOLDEN % 1


def _keyed(examples: Iterable[Example]) -> Iterator[tuple[float, Example]]:
    """Neighbouring pairs with one first text share a key, since a query is ranked among its passages."""
    number, run, query = 0, 0, None
    for example in examples:
        if not example.other_texts or example.text != query or run == _LONGEST_RUN:
            number, run, query = number + 1, 0, example.text
        run += 1
        yield _key(number), example
