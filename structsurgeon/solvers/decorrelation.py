"""Mixers for a low-bit core: as many factors on each side as save more bytes than they take.

Error feedback makes the rounding error depend on a metric only through its determinant. So a factor helps only by
shrinking the remainder, and each halving of a channel saves one bit for each of its entries.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..formats.grouped import BITS
from ..mixers.base import Factors
from ..nn.cores.base import Problem
from .budget import count_bytes
from .feedback import error_curve, in_halves, least_bytes, typical_sizes

_RETURN = 1.25  # A factor must save this many times its bytes, since it costs time too.
_LEAST_SAVING = 0.002  # bits for each weight: 0.3% of the error
_SAMPLE_VALUES, _PROBES = 2**23, 128
_FLOATS = {2: torch.bfloat16, 4: torch.float32, 8: torch.float64}
_SOFTNESS = 2.0  # times a typical entry. Below it the sweeps fit by least squares.


@torch.no_grad()
def peel_mixers(
    problem: Problem,
    family: type[Factors],
    budget_bytes: int,
    most_depth: int,
    itemsize: int,
    allowed: Sequence[int] = BITS,
) -> tuple[Factors | None, Factors | None, Problem]:
    """The input mixer A, the output mixer B and the core's problem, whose weight R has `weight == B @ R @ A`.

    `budget_bytes` is for all three, so the core gets what the mixers leave of it. A table has no B.
    """
    weight, fisher, hessian = problem
    spare = budget_bytes - least_bytes(len(weight), weight.shape[1], itemsize)
    out_mixer = None
    if in_mixer := _peel_side(weight, family, spare, most_depth, itemsize):
        weight, hessian = _moved_out(in_mixer, weight, hessian)
    left = spare - _bytes(in_mixer, itemsize)
    if fisher.ndim == 2 and (out_transpose := _peel_side(weight.T, family, left, most_depth, itemsize)):
        transposed, fisher = _moved_out(out_transpose, weight.T, fisher)
        weight, out_mixer = transposed.T, out_transpose.transposed()
    if taken := _bytes(in_mixer, itemsize) + _bytes(out_mixer, itemsize):
        # The savings hold for rows whose widths can still move, so the full estimate has the last word.
        inner = Problem(weight.contiguous(), fisher, hessian)
        mixed = _error_at(inner, budget_bytes - taken, itemsize, allowed)
        if mixed < _error_at(problem, budget_bytes, itemsize, allowed):
            return in_mixer, out_mixer, inner
    return None, None, problem


def _bytes(mixer: Factors | None, itemsize: int) -> int:
    return 0 if mixer is None else count_bytes(mixer, _FLOATS[itemsize])


def _peel_side(weight: Tensor, family: type[Factors], spare: int, most_depth: int, itemsize: int) -> Factors | None:
    """The factors that pay on the side of the weight's columns."""
    rows, width = weight.shape
    cost = _bytes(family(width), itemsize)
    sample = weight[:: math.ceil(weight.numel() / _SAMPLE_VALUES)]
    columns = (sample / typical_sizes(sample)[:, None]).T.contiguous()
    # The best of `width` chance correlations saves up to log2(width) bits, but only in the rows that were sampled.
    chance = math.log2(width) * (1 / len(sample) - 1 / rows)
    needed = max(_LEAST_SAVING, _RETURN * 8 * cost / weight.numel()) + chance
    found = []
    for _ in range(min(most_depth, spare // (2 * cost)) if width > 1 else 0):
        if not _most_saving(columns) > needed:
            break
        sizes = typical_sizes(columns)
        factor, reduced = family.peel(columns, _SOFTNESS * sizes[:, None])
        if not (sizes / (typical_sizes(reduced) * factor.gains())).log2().mean() > needed:
            break
        found.append(factor)
        columns = reduced
    if not found:
        return None
    mixer = family.join(found)
    for parameter in mixer.parameters():
        parameter.copy_(in_halves(parameter) if itemsize < 4 else parameter)
    return mixer


def _most_saving(columns: Tensor) -> float:
    """In bits for each weight, if every channel had its most correlated partner. A few channels stand for all."""
    limits = 4 * typical_sizes(columns)[:, None]
    units = torch.nn.functional.normalize(columns.clamp(-limits, limits), dim=1)
    closest = (units[:: math.ceil(len(units) / _PROBES)] @ units.T).square_().topk(2).values[:, 1]
    return float(-(1 - closest).clamp_min(1e-6).log2().mean() / 2)


def _moved_out(mixer: Factors, weight: Tensor, metric: Tensor) -> tuple[Tensor, Tensor]:
    """The R with `weight == R @ mixer`, and the metric of the mixer's outputs."""
    return mixer.remainder(weight), mixer(mixer(metric).T)


def _error_at(problem: Problem, size: int, itemsize: int, allowed: Sequence[int]) -> float:
    sizes, errors = error_curve(problem, itemsize, allowed)
    return float(errors[sizes <= size][-1])
