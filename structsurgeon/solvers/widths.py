"""Share a matrix's bytes between its rows."""

from typing import NamedTuple, Self

import torch
from torch import Tensor


class Upgrades(NamedTuple):
    """Each row's steps along the lower convex hull of its options, of all rows together, the most rewarding first.

    Every prefix of them minimises `error + price * bytes` at some price.
    """

    rows: Tensor  # (steps,)
    options: Tensor  # (steps,): the one that the row moves to
    sizes: Tensor  # (steps + 1,): the bytes of all rows before the first step, and after each
    errors: Tensor  # (steps + 1,) float64

    @classmethod
    def among(cls, sizes: Tensor, errors: Tensor) -> Self:
        """sizes, errors: (rows, options). Every row starts from option 0, which must be its smallest."""
        errors, rows = errors.double(), torch.arange(len(sizes), device=sizes.device)
        size, error, limit = sizes[:, 0], errors[:, 0], torch.full_like(errors[:, 0], torch.inf)
        least, found = size.sum(), []
        while len(rows):
            extra = sizes[rows] - size[:, None]
            rates = ((error[:, None] - errors[rows]).clamp_min_(0) / extra).masked_fill_(extra <= 0, -1)
            rate, option = rates.max(1)
            rows, rate, option, size, error, limit = (x[rate >= 0] for x in (rows, rate, option, size, error, limit))
            limit = rate.minimum(limit)  # Rounding must not put a row's steps out of turn.
            larger, lower = sizes[rows, option], errors[rows, option].minimum(error)
            found.append((limit, rows, option, larger - size, error - lower))
            size, error = larger, lower
        rates, *columns = (torch.cat(parts) for parts in zip(*found, strict=True))
        ranking = rates.argsort(descending=True, stable=True)
        rows, options, costs, gains = (column[ranking] for column in columns)
        # Summed from the small end, since the last errors are a minute part of the first.
        left = torch.cat([gains, errors.amin(1).sum()[None]]).flip(0).cumsum(0).flip(0)
        return cls(rows, options, torch.cat([least[None], costs]).cumsum(0), left)

    def within(self, size: int, rows: int) -> Tensor:
        """The (rows,) options after as many steps as `size` bytes pay for."""
        taken = int((self.sizes[1:] <= size).sum())
        last = self.rows.new_zeros(rows)
        last.scatter_reduce_(0, self.rows[:taken], torch.arange(1, taken + 1, device=last.device), "amax")
        return torch.cat([last.new_zeros(1), self.options])[last]
