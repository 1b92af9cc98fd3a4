"""Choose a block type for each tensor of another runtime."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..formats.block_types import BlockType
from ..formats.blocks import Blocks
from ..models.slots import EmbeddingSlot
from ..nn.cores.base import Factorization
from ..nn.cores.quantized import Quantized
from ..registry import RUNTIME_FORMATS
from ..solvers.activations import rounding_error
from ..solvers.allocation import Curve, allocate
from ..solvers.budget import Budget
from ..solvers.statistics import Statistics
from ..surgery.plan import Plan, Target
from .estimates import estimates
from .job import Job
from .problems import Posed


@torch.no_grad()
def allocate_types(job: Job, plan: Plan, statistics: Statistics) -> dict[str, Budget]:
    """Each target's budget, which names its type."""
    names = [target.slot.name for target in plan.targets]  # They decide what is folded into an embedding.

    def key_of(target: Target) -> Any:
        return target.skeleton.core.kind, target.budget.dtype, target.budget.rates, target.scales_head, names

    found = estimates(job, plan, statistics, plan.targets, key_of, lambda *given: [_errors(plan, *given)])
    choices = _choices(
        plan,
        lambda each: found[each.slot.name][0],
        lambda each: bool(statistics.rows_seen(each.slot.name, "gradients")),
    ).tolist()
    return {each.slot.name: _budget(each, choice) for each, choice in zip(plan.targets, choices, strict=True)}


def _errors(plan: Plan, target: Target, posed: Posed) -> Tensor:
    """Of each type that the target can have."""
    (problem, mean, _), slot, budget = posed, target.slot, target.budget
    errors = _format(target).quantizer(*problem, budget.dtype.itemsize, budget.rates).errors[0]
    if not (plan.runtime and plan.runtime.rounds_activations) or (isinstance(slot, EmbeddingSlot) and not slot.heads):
        return errors
    squares = problem.hessian.diagonal()
    if slot.bias is not None and mean is not None:  # H then lacks the mean.
        squares = squares + mean.to(squares).square()
    added = {block: rounding_error(problem, squares, block) for block in {kind.block for kind in _types(target)}}
    return errors + errors.new_tensor([added[kind.block] for kind in _types(target)])


def with_likely_types(plan: Plan) -> Plan:
    """For a dry run, in which every weight is taken to matter alike."""

    def errors(target: Target) -> Tensor:
        return torch.tensor(
            [target.slot.weight.numel() * 4 ** (-8 * each.size / each.block) for each in _types(target)]
        )

    targets = []
    for target, choice in zip(plan.targets, _choices(plan, errors, lambda _: True).tolist(), strict=True):
        rows, columns = target.slot.weight.shape
        with torch.device("meta"):
            core = Quantized.holding(_format(target).empty(rows, columns, _types(target)[choice].name))
        targets.append(target._replace(skeleton=Factorization(core)))
    return plan._replace(targets=targets)


def _choices(plan: Plan, errors_of: Callable[[Target], Tensor], is_seen: Callable[[Target], bool]) -> Tensor:
    """The place of each target's type among its own. Errors compare only between layers that had gradients, or none."""
    assert plan.runtime is not None
    tensors, pools, chosen = defaultdict(list), defaultdict(list), dict[str, int]()
    for target in plan.targets:
        tensors[plan.runtime.fused(target.slot)].append(target)
    for members in tensors.values():
        pools[members[0].pool, all(map(is_seen, members))].append(members)
    for pool in pools.values():
        choices = []
        for members in pool:
            rows, columns = (
                sum(plan.runtime.rows_written(each.slot) for each in members),
                members[0].slot.weight.shape[1],
            )
            sizes = [rows * kind.row_bytes(columns) for kind in _types(members[0])]
            choices.append(_worth_their_bytes(sizes, torch.stack([*map(errors_of, members)]).sum(0).tolist()))
        curves = [Curve(torch.tensor([*each]), torch.tensor([e for e, _ in each.values()]), False) for each in choices]
        total = sum(target.budget.amount for members in pool for target in members)
        for members, each, size in zip(pool, choices, allocate(curves, total), strict=True):
            chosen |= {target.slot.name: each[size][1] for target in members}
    return torch.tensor([chosen[target.slot.name] for target in plan.targets])


def _worth_their_bytes(sizes: Sequence[int], errors: Sequence[float]) -> dict[int, tuple[float, int]]:
    """By rising size, the error and the place of each type that no smaller or equal one beats."""
    found = dict[int, tuple[float, int]]()
    for size, error, place in sorted(zip(sizes, errors, range(len(sizes)), strict=True)):
        if not found or error < min(found.values())[0]:
            found[size] = error, place
    return found


def _format(target: Target) -> type[Blocks]:
    return RUNTIME_FORMATS[target.skeleton.core.kind]


def _types(target: Target) -> list[BlockType]:
    return _format(target).types_for(target.slot.weight.shape[1], target.budget.rates)


def _budget(target: Target, choice: int) -> Budget:
    (rows, columns), kind = target.slot.weight.shape, _types(target)[choice]
    return target.budget._replace(amount=rows * kind.row_bytes(columns), rates=(kind.name,))
