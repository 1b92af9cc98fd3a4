"""Allocate a budget between the rows of a layer, or between layers, by marginal returns.

See Shoham and Gersho (1988), "Efficient bit allocation for an arbitrary set of quantizers".
"""

import math
from collections.abc import Sequence
from statistics import median
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

_NOISE = 1e-6  # A measured cost below this may be all rounding.
_KNAPSACK_STEPS = 2**16


class Curve(NamedTuple):
    """What a layer can be given."""

    sizes: Tensor  # (points,) int64, rising
    errors: Tensor  # (points,)
    continuous: bool = True  # Whether it can use a size between two of these. If not, they are its only choices.


class Trial(NamedTuple):
    """A fitted layer's size, in its budget's unit, and what it alone cost the whole model."""

    size: int
    cost: float


class Frontier(NamedTuple):
    """Each unit's moves along the lower convex hull of its choices, of all units together, the most rewarding first.

    Every prefix of them minimises `error + price * size` at some price.
    """

    units: Tensor  # (moves,)
    choices: Tensor  # (moves,): the one that the unit moves to
    sizes: Tensor  # (moves + 1,): of all units before the first move, and after each
    errors: Tensor  # (moves + 1,) float64
    unit_count: int

    @classmethod
    def of(cls, sizes: Tensor, errors: Tensor) -> Self:
        """sizes, errors: (units, choices). Every unit starts from choice 0, which must be its smallest."""
        errors, units = errors.double(), torch.arange(len(sizes))
        size, error, limit = sizes[:, 0], errors[:, 0], torch.full_like(errors[:, 0], torch.inf)
        least, found = size.sum(), []
        while len(units):
            extra = sizes[units] - size[:, None]
            gain, best = ((error[:, None] - errors[units]).clamp_min_(0) / extra).masked_fill_(extra <= 0, -1).max(1)
            units, gain, best, size, error, limit = (x[gain >= 0] for x in (units, gain, best, size, error, limit))
            limit = gain.minimum(limit)  # Rounding must not put a unit's moves out of turn.
            larger, lower = sizes[units, best], errors[units, best].minimum(error)
            found.append((limit, units, best, larger - size, error - lower))
            size, error = larger, lower
        returns, *columns = (torch.cat(parts) for parts in zip(*found, strict=True))
        ranking = returns.argsort(descending=True, stable=True)
        units, choices, costs, gains = (column[ranking] for column in columns)
        # Summed from the small end, since the last errors are a minute part of the first.
        left = torch.cat([gains, errors.amin(1).sum()[None]]).flip(0).cumsum(0).flip(0)
        return cls(units, choices, torch.cat([least[None], costs]).cumsum(0), left, len(sizes))

    def moves_within(self, size: int) -> int:
        return int((self.sizes[1:] <= size).sum())

    def within(self, size: int) -> Tensor:
        """The (units,) choices after as many moves as `size` pays for."""
        taken, last = self.moves_within(size), self.units.new_zeros(self.unit_count)
        last.scatter_reduce_(0, self.units[:taken], torch.arange(1, taken + 1), "amax")
        return torch.cat([last.new_zeros(1), self.choices])[last]


def allocate(curves: Sequence[Curve], total: int) -> list[int]:
    """A size for each curve, with a low sum of errors, and `total` in all if the curves can take it."""
    if not any(curve.continuous for curve in curves):
        return _knapsack(curves, total)
    points = torch.arange(max(len(curve.sizes) for curve in curves))
    padded = [[part.cpu()[points.clamp_max(len(part) - 1)] for part in curve[:2]] for curve in curves]
    sizes, errors = map(torch.stack, zip(*padded, strict=True))
    frontier = Frontier.of(sizes, errors)
    chosen, later = sizes.gather(1, frontier.within(total)[:, None])[:, 0].tolist(), frontier.moves_within(total)
    left, units = max(0, total - sum(chosen)), frontier.units[later:]
    for at, size in zip(units.tolist(), sizes[units, frontier.choices[later:]].tolist(), strict=True):
        if (more := min(size - chosen[at], left)) and (curves[at].continuous or chosen[at] + more == size):
            chosen[at], left = chosen[at] + more, left - more
    return chosen


def _knapsack(curves: Sequence[Curve], total: int) -> list[int]:
    """By dynamic programming. One price would not do where a single choice, such as an embedding's, is a large step."""
    extras = [curve.sizes - curve.sizes[0] for curve in curves]
    spare = max(0, total - sum(int(curve.sizes[0]) for curve in curves))
    if spare >= sum(int(each[-1]) for each in extras):
        return [int(curve.sizes[-1]) for curve in curves]
    unit = max(math.gcd(*torch.cat(extras).tolist()), math.ceil(spare / _KNAPSACK_STEPS))
    steps, room = [(-(-each // unit)).tolist() for each in extras], spare // unit
    least, choices = torch.zeros(room + 1, dtype=torch.float64), []  # the error so far, for each amount of room
    for curve, own in zip(curves, steps, strict=True):
        shifted = [nn.functional.pad(least, (step, 0), value=math.inf)[: room + 1] for step in own if step <= room]
        least, best = (torch.stack(shifted) + curve.errors[: len(shifted), None].cpu()).min(0)
        choices.append(best.short())
    sizes = []
    for curve, own, best in reversed([*zip(curves, steps, choices, strict=True)]):
        sizes.append(int(curve.sizes[choice := int(best[room])]))
        room -= own[choice]
    return sizes[::-1]


def rescaled_to_trials(curves: Sequence[Curve], trials: Sequence[Trial | None]) -> list[Curve]:
    """Each curve scaled so that it gives the cost that its trial measured.

    A trial tells nothing if it kept the whole layer, or if its tokens never reached it. The median scale stands in.
    """
    scales = {}
    for at, ((sizes, errors, _), trial) in enumerate(zip(curves, trials, strict=True)):
        if trial and _NOISE < trial.cost < math.inf and (expected := errors[(sizes - trial.size).abs().argmin()]) > 0:
            scales[at] = trial.cost / float(expected)
    usual = median(scales.values() or [1.0])
    return [curve._replace(errors=curve.errors * scales.get(at, usual)) for at, curve in enumerate(curves)]
