"""The part of a report that follows from shapes. The model is the original, and is left so."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

from transformers import PreTrainedModel

from ..checkpoint.size import size_of
from ..layer import StructuredLinear
from ..recipe import Recipe, located
from ..structure import count_values
from ..surgery.insertion import inserted
from ..surgery.plan import Plan, Skipped
from ..surgery.sites import Sites
from ..surgery.swap import swapped

REPORT_VERSION = 1


def account_layers(
    model: PreTrainedModel, plan: Plan, layers: Mapping[str, StructuredLinear], recipe: Recipe
) -> dict[str, Any]:
    recipes = {target.projection.name: target.recipe for target in plan.targets}
    entries = [
        {
            "name": name,
            "shape": [layer.out_features, layer.in_features],
            "mixer": recipes[name].mixer,
            "depth": max(layer.depths),
            "depths": layer.depths,
            "core": recipes[name].core,
            "values": layer.weight_values,
        }
        for name, layer in layers.items()
    ]
    targeted = sum(target.projection.weight.numel() for target in plan.targets)
    return _account(model, swapped(model, layers), recipe, entries, targeted, plan.skipped)


def account_insertions(model: PreTrainedModel, sites: Sites, recipe: Recipe) -> dict[str, Any]:
    entries = [
        {
            "name": name,
            "shape": [insertion.mixer.width] * 2,
            "mixer": recipe.mixer,
            "depth": insertion.mixer.depth,
            "core": None,
            "values": count_values(insertion),
        }
        for name, insertion in sites.insertions.items()
    ]
    return _account(model, inserted(model, sites.insertions), recipe, entries, 0, sites.skipped)


def _account(
    model: PreTrainedModel,
    change: AbstractContextManager[Any],
    recipe: Recipe,
    entries: list[dict[str, Any]],
    targeted: int,
    skipped: list[Skipped],
) -> dict[str, Any]:
    before = size_of(model)
    with change:
        after = size_of(model)
    return {
        "report_version": REPORT_VERSION,
        "source": located(model.name_or_path),
        "recipe": recipe.to_json(),
        "values": {"before": before.values, "after": after.values},
        "targeted_values": {"before": targeted, "after": sum(entry["values"] for entry in entries)},
        "bytes": {"before": before.bytes, "after": after.bytes},
        "layers": entries,
        "skipped": [entry._asdict() for entry in skipped],
    }
