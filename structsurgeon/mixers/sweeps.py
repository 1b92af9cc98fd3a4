"""Neville sweeps over a pretrained weight: order its columns, then take from each what its neighbour explains.

A core pays for an entry only until the entry is small enough to drop, and a huge entry costs no more than a
large one. So every fit here lowers `sum(log(r^2 + SOFTNESS * small^2))` over the remainder r. Least squares
and L1 both chase the few huge entries that some layers have, and then do worse than no mixer.
"""

import torch
from torch import Tensor

from ..linalg import add_gram, from_panels, panels_size

SOFTNESS = 2.0
ROUNDS = 5
_CANDIDATES = 6


def correlated_order(columns: Tensor) -> Tensor:
    """An order of the (width, rows) columns in which neighbours are strongly correlated, in either sign."""
    typical = columns.abs().mean(1, keepdim=True).clamp_min(1e-30)
    typical = torch.minimum(columns.abs(), 2 * typical).mean(1, keepdim=True).clamp_min(1e-30)
    unit = torch.nn.functional.normalize((columns / (2.5 * typical)).tanh(), dim=1)
    correlation = unit.new_zeros(panels_size(len(unit)))
    add_gram(correlation, unit.T)
    return heaviest_path(from_panels(correlation, len(unit)).abs_())


def heaviest_path(weights: Tensor) -> Tensor:
    """Visit every node once, by greedily taking the heaviest edge that joins the ends of two different paths."""
    count = len(weights)
    neighbours: list[list[int]] = [[] for _ in range(count)]
    far_end = list(range(count))
    ends = torch.arange(count, device=weights.device)
    joins = 0
    while joins < count - 1:
        among = weights if len(ends) == count else weights[ends][:, ends]
        strength, partner = among.topk(min(_CANDIDATES, len(ends)))
        ranking = strength.flatten().argsort(descending=True, stable=True)
        firsts, seconds = ends[ranking // strength.shape[1]], ends[partner.flatten()[ranking]]
        for a, b in zip(firsts.tolist(), seconds.tolist(), strict=True):
            if len(neighbours[a]) < 2 and len(neighbours[b]) < 2 and b != a and b != far_end[a]:
                neighbours[a].append(b)
                neighbours[b].append(a)
                end_a, end_b = far_end[a], far_end[b]
                far_end[end_a], far_end[end_b] = end_b, end_a
                joins += 1
        ends = ends.new_tensor([node for node in range(count) if len(neighbours[node]) < 2])
    order = [int(ends[0])]
    while len(order) < count:
        order.append(next(node for node in neighbours[order[-1]] if node not in order[-2:]))
    return ends.new_tensor(order)


def fit_multipliers(columns: Tensor, small: Tensor, *, one_size: bool = False) -> Tensor:
    """For columns in order, the (width - 1) multiples of each reduced column to take from the next one.

    Reweighted least squares, for all columns at once: each round sees the neighbours as the last one left them.
    With `one_size` the multiples differ only in sign.
    """
    softness = SOFTNESS * small[1:].square()
    reduced = columns.clone()
    for _ in range(ROUNDS):
        weighted = reduced[:-1] / torch.addcmul(softness, reduced[1:], reduced[1:])
        along = torch.linalg.vecdot(weighted, columns[1:])
        curvature = torch.linalg.vecdot(weighted, reduced[:-1]).clamp_min(1e-12)
        multipliers = (along.abs().sum() / curvature.sum()).copysign(along) if one_size else along / curvature
        reduced[1:] = torch.addcmul(columns[1:], multipliers[:, None], reduced[:-1], value=-1)
    return multipliers


def eliminate(columns: Tensor, multipliers: Tensor) -> Tensor:
    """`reduced[i] = columns[i] - multipliers[i-1] * reduced[i-1]`, which moves one bidiagonal factor out exactly."""
    reduced = columns.clone()
    rows = reduced.unbind()
    for before, row, multiplier in zip(rows[:-1], rows[1:], multipliers.tolist(), strict=True):
        row.sub_(before, alpha=multiplier)
    return reduced
