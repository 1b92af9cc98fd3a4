"""Neville sweeps over a pretrained weight: order its columns, then take from each what its neighbour explains.

A core pays for an entry only until the entry is small enough to drop, and a huge entry costs no more than a
large one. So every fit here lowers `sum(log(r^2 + SOFTNESS * small^2))` over the remainder r. Least squares
and L1 both chase the few huge entries that some layers have, and then do worse than no mixer.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

SOFTNESS = 2.0
ROUNDS = 5
_CANDIDATES, _PANEL = 4, 384
_CACHED_VALUES = 2**17  # Pieces of this size stay in a CPU's cache through all the rounds.


def correlated_order(columns: Tensor) -> Tensor:
    """An order of the (width, rows) columns in which neighbours are strongly correlated, in either sign."""
    sizes = columns.abs()
    typical = sizes.clamp_max_(2 * sizes.mean(1, keepdim=True)).mean(1, keepdim=True).clamp_min(1e-30)
    squashed = torch.div(columns, 2.5 * typical, out=sizes).tanh_()
    return heaviest_path(squashed.div_(squashed.norm(dim=1, keepdim=True).clamp_min(1e-12)))


def heaviest_path(vectors: Tensor) -> Tensor:
    """Visit every vector once, by greedily taking the heaviest edge that joins the ends of two different paths.

    An edge weighs the size of its two vectors' product.
    """
    count = len(vectors)
    neighbours: list[list[int]] = [[] for _ in range(count)]
    far_end, ends = list(range(count)), list(range(count))
    joins = 0
    while joins < count - 1:
        for first, second in _heavy_edges(vectors if len(ends) == count else vectors[ends]):
            a, b = ends[first], ends[second]
            if len(neighbours[a]) < 2 and len(neighbours[b]) < 2 and b != a and b != far_end[a]:
                neighbours[a].append(b)
                neighbours[b].append(a)
                end_a, end_b = far_end[a], far_end[b]
                far_end[end_a], far_end[end_b] = end_b, end_a
                joins += 1
        ends = [node for node in ends if len(neighbours[node]) < 2]
    order = ends[:1]
    while len(order) < count:
        order.append(next(node for node in neighbours[order[-1]] if node not in order[-2:]))
    return torch.tensor(order, device=vectors.device)


def _heavy_edges(vectors: Tensor) -> Iterator[tuple[int, int]]:
    """Each vector's heaviest edges to those before it, heaviest first. One panel of products is held at a time."""
    found, each = [], min(_CANDIDATES, len(vectors))
    for start in range(0, len(vectors), _PANEL):
        products = vectors[start : start + _PANEL] @ vectors[: start + _PANEL].T
        found.append(products.abs_().add_(1e-30).tril_(start - 1).topk(each, sorted=False))
    weights, partners = (torch.cat(parts).flatten() for parts in zip(*found, strict=True))
    ranking = weights.argsort(descending=True, stable=True)[: int(weights.count_nonzero())]
    return zip((ranking // each).tolist(), partners[ranking].tolist(), strict=True)


def fit_multipliers(columns: Tensor, small: Tensor, *, one_size: bool = False) -> Tensor:
    """For columns in order, the (width - 1) multiples of each reduced column to take from the next one.

    Reweighted least squares, for many columns at once: each round sees the neighbours as the last one left them.
    With `one_size` the multiples differ only in sign.
    """
    step = max(1, _CACHED_VALUES // columns.shape[1]) if columns.is_cpu and not one_size else len(columns)
    found, last = [], columns[:1]
    for own, limits in zip(columns[1:].split(step), small[1:].split(step), strict=True):
        softness, reduced = SOFTNESS * limits.square(), torch.cat([last, own])
        before, after, spare = reduced[:-1], reduced[1:], torch.empty_like(own)
        for _ in range(ROUNDS):
            weighted = torch.div(before, torch.addcmul(softness, after, after, out=spare), out=spare)
            along, curvature = (weighted * own).sum(1), weighted.mul_(before).sum(1).clamp_min_(1e-12)
            multipliers = (along.abs().sum() / curvature.sum()).copysign(along) if one_size else along / curvature
            after.copy_(torch.addcmul(own, multipliers[:, None], before, value=-1, out=spare))
        found.append(multipliers)
        last = reduced[-1:]
    return torch.cat(found)


def eliminate(columns: Tensor, multipliers: Tensor) -> Tensor:
    """`reduced[i] = columns[i] - multipliers[i-1] * reduced[i-1]`, which moves one bidiagonal factor out exactly."""
    reduced = columns.clone()
    rows = reduced.unbind()
    for before, row, multiplier in zip(rows[:-1], rows[1:], multipliers.tolist(), strict=True):
        row.sub_(before, alpha=multiplier)
    return reduced
