"""Mixers for a quantized core: as many factors on each side as save more bytes than they take.

Error feedback makes the quantization error depend on G and H only through their determinants. So a factor
helps only by shrinking the remainder, and each halving of a channel saves one bit for each of its entries.
"""

import math

import torch
from torch import Tensor

from ..formats.base import Format, in_halves, typical_sizes
from ..mixers.base import Factors
from .budget import Budget
from .feedback import error_curve
from .problem import Problem

_RETURN = 1.25  # A factor must save this many times its bytes, since it costs time too.
_LEAST_SAVING = 0.002  # bits for each weight: 0.3% of the error
_SAMPLE_WEIGHTS, _PROBES = 2**23, 128
_SOFTNESS = 2.0  # times a typical entry. Below it the sweeps fit by least squares.


@torch.no_grad()
def peel_mixers(
    problem: Problem, family: type[Factors], format: type[Format], budget: Budget, most_depth: int
) -> tuple[Factors | None, Factors | None, Problem]:
    """The input mixer A, the output mixer B and the core's problem, whose weight R has `weight == B @ R @ A`.

    `budget` is for all three, so the core gets what the mixers leave of it. A diagonal G allows no B.
    """
    weight, fisher, hessian, traits = problem
    spare = budget._replace(amount=budget.amount - format.least_bytes(len(weight), len(hessian), budget.dtype.itemsize))
    out_mixer, mixers = None, []
    if in_mixer := _peel_side(weight, family, spare, most_depth):
        (weight, hessian), mixers = _moved_out(in_mixer, weight, hessian), [in_mixer]
    has_two_sides = fisher.ndim == 2 and not format.has_own_mixer
    if has_two_sides and (out_transpose := _peel_side(weight.T, family, spare.less(*mixers), most_depth)):
        transposed, fisher = _moved_out(out_transpose, weight.T, fisher)
        weight, out_mixer, mixers = transposed.T, out_transpose.transposed(), [*mixers, out_transpose]
    inner = Problem(weight.contiguous(), fisher, hessian, traits._replace(siblings=None))
    # The savings hold for rows whose bits can still move, so the full estimate has the last word.
    if mixers and _estimate(inner, format, budget.less(*mixers)) < _estimate(problem, format, budget):
        return in_mixer, out_mixer, inner
    return None, None, problem


def _peel_side(weight: Tensor, family: type[Factors], spare: Budget, most_depth: int) -> Factors | None:
    """The factors that pay on the side of the weight's columns."""
    rows, width = weight.shape
    cost = spare.cost(family(width))
    sample = weight[:: math.ceil(weight.numel() / _SAMPLE_WEIGHTS)]
    columns = (sample / typical_sizes(sample)[:, None]).T.contiguous()
    # The best of `width` chance correlations saves up to log2(width) bits, but only in the rows that were sampled.
    chance = math.log2(width) * (1 / len(sample) - 1 / rows)
    needed = max(_LEAST_SAVING, _RETURN * 8 * cost / weight.numel()) + chance
    found = []
    for _ in range(min(most_depth, spare.amount // (2 * cost)) if width > 1 else 0):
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
        parameter.copy_(in_halves(parameter) if spare.dtype.itemsize < 4 else parameter)
    return mixer


def _most_saving(columns: Tensor) -> float:
    """In bits for each weight, if every channel had its most correlated partner. A few channels stand for all."""
    limits = 4 * typical_sizes(columns)[:, None]
    units = torch.nn.functional.normalize(columns.clamp(-limits, limits), dim=1)
    closest = (units[:: math.ceil(len(units) / _PROBES)] @ units.T).square_().topk(2).values[:, 1]
    return float(-(1 - closest).clamp_min(1e-6).log2().mean() / 2)


def _moved_out(mixer: Factors, weight: Tensor, curvature: Tensor) -> tuple[Tensor, Tensor]:
    """The R with `weight == R @ mixer`, and H or G at the mixer's outputs."""
    return mixer.remainder(weight), mixer(mixer(curvature).T)


def _estimate(problem: Problem, format: type[Format], budget: Budget) -> float:
    sizes, errors, _ = error_curve(problem, format, budget)
    return float(errors[sizes <= budget.amount][-1])
