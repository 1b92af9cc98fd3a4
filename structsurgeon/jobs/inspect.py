"""The dry run: what a recipe would replace and save."""

from typing import Any

from torch import nn

from ..checkpoint.source import Source, require_unconverted
from ..recipe import Recipe
from ..surgery.plan import make_plan
from ..surgery.sites import plan_insertions
from .accounts import account_insertions, account_layers


def inspect(source: Source, recipe: Recipe) -> dict[str, Any]:
    """The sizes of a conversion, from the config alone. Fitting can deepen the mixers, whose orders add bytes."""
    require_unconverted(source.config())
    model = source.skeleton()
    if recipe.insert:
        return account_insertions(model, plan_insertions(model, recipe), recipe)
    plan = make_plan(model, recipe)
    for projection, *_, layer in plan.targets:
        layer.to(projection.weight.dtype)
        layer.bias = None if projection.bias is None else nn.Parameter(projection.bias)
    return account_layers(model, plan, {target.projection.name: target.outline for target in plan.targets}, recipe)
