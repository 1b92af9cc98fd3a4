"""The plan, with `--bits` or `--size` turned into a number of bytes for each target."""

import math
from collections import defaultdict
from collections.abc import Sequence

import torch
from transformers import PreTrainedModel

from ..checkpoint.size import size_of
from ..errors import UserError
from ..models.precision import in_stored_precision
from ..nn.cores.base import Factorization
from ..recipes.recipe import Recipe
from ..report.screen import show_bytes
from ..surgery.plan import Plan, Target, make_plan
from ..surgery.runtime import Runtime
from ..surgery.swap import swapped

_ENTRY = 120  # The most bytes of a mixer's tensor in a file's header, beside its layer's name.


def plan_conversion(model: PreTrainedModel, recipe: Recipe, runtime: Runtime | None = None) -> Plan:
    """A size that cannot be reached is refused here, from shapes alone."""
    plan = make_plan(model, recipe, runtime)
    if not recipe.quantizes:
        return plan
    pools = defaultdict(list)
    for target in plan.targets:
        pools[target.pool].append(target)
    spares = {pool: _spare_for_bits(members, runtime) for pool, members in pools.items() if members[0].recipe.bits}
    if recipe.size is not None:
        least = _file_size(model, plan) + sum(spares.values())
        if recipe.size < least:
            enough = f"{math.ceil(least / 1e5) / 10}MB" if least > 1e6 else f"{math.ceil(least / 100) / 10}kB"
            raise UserError(f"--size {show_bytes(recipe.size)} cannot be reached: the least is {enough}.")
        if None not in pools:
            raise UserError("The recipe's rules give every layer its bits, which leaves nothing for `size` to choose.")
        spares[None] = recipe.size - least
    totals = {pool: _weights(members) for pool, members in pools.items()}
    targets = [
        _given(target, spares[target.pool] * _weights([target]) // totals[target.pool], recipe)
        for target in plan.targets
    ]
    return plan._replace(targets=targets)


def _weights(targets: Sequence[Target]) -> int:
    return sum(target.slot.weight.numel() for target in targets)


def _spare_for_bits(targets: Sequence[Target], runtime: Runtime | None) -> int:
    """The bytes beyond the least that the targets can take."""
    bits = targets[0].recipe.bits or 0
    if runtime is None:
        weights = _weights(targets)
        least = sum(target.empty_layer().bits * _weights([target]) for target in targets) / weights
    else:
        weights = sum(runtime.rows_written(target.slot) * target.slot.weight.shape[1] for target in targets)
        least = runtime.least_bits or 8 * sum(target.budget.amount for target in targets) / weights
    if bits < least:
        raise UserError(
            f"--bits {bits:g} cannot be reached: the least for these layers is {math.ceil(100 * least) / 100}."
        )
    return int((bits - least) * weights / 8)


def _file_size(model: PreTrainedModel, plan: Plan) -> int:
    """With room for the header to grow: its numbers get longer with the tensors."""
    if plan.runtime is not None:
        blocks = sum(target.budget.amount for target in plan.targets)
        return blocks + plan.runtime.other_bytes([target.slot for target in plan.targets])
    with swapped(model, plan.replacements(plan.empty_layers())), in_stored_precision(model):
        size = size_of(model).bytes
        return size + min(size // 150, 32 * len(model.state_dict()))


def _given(target: Target, spare: int, recipe: Recipe) -> Target:
    header = 0 if recipe.size is None else _ENTRY + len(target.slot.name)
    budget, core = target.budget._replace(amount=target.budget.amount + spare, header=header), target.skeleton.core
    with torch.device("meta"):
        return target._replace(
            budget=budget, skeleton=Factorization(core.sized(core.in_features, core.out_features, budget))
        )
