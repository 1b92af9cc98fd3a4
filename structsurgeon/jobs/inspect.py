"""The dry run: what a recipe would replace and save."""

from collections.abc import Mapping
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from ..checkpoint.size import size_of
from ..checkpoint.source import load_config, load_skeleton, require_unconverted
from ..layer import StructuredLinear
from ..recipe import Recipe
from ..structure import count_values
from ..surgery.plan import Plan, make_plan
from ..surgery.swap import swapped

REPORT_VERSION = 1


def inspect(source: str, recipe: Recipe) -> dict[str, Any]:
    """The sizes of a conversion, from the config alone. Fitting can deepen the mixers, whose orders add bytes."""
    config = load_config(source)
    require_unconverted(config)
    model = load_skeleton(config)
    plan = make_plan(model, recipe)
    for projection, _, layer in plan.targets:
        layer.to(projection.weight.dtype)
        layer.bias = None if projection.bias is None else nn.Parameter(projection.bias)
    return account(model, plan, {t.projection.name: t.outline for t in plan.targets}, recipe, source)


def account(
    model: PreTrainedModel, plan: Plan, layers: Mapping[str, StructuredLinear], recipe: Recipe, source: str | None
) -> dict[str, Any]:
    """The part of a report that follows from shapes, for a `model` into which `layers` are not yet swapped."""
    before = size_of(model)
    with swapped(model, layers):
        after = size_of(model)
    entries: list[dict[str, Any]] = [
        {
            "name": name,
            "shape": [layer.out_features, layer.in_features],
            "mixer": recipe.mixer,
            "depth": [0 if mixer is None else mixer.depth for mixer in (layer.in_mixer, layer.out_mixer)],
            "core": recipe.core,
            "values": sum(map(count_values, layer.children())),
        }
        for name, layer in layers.items()
    ]
    return {
        "report_version": REPORT_VERSION,
        "source": source,
        "recipe": recipe.to_json(),
        "values": {"before": before.values, "after": after.values},
        "targeted_values": {
            "before": sum(target.projection.weight.numel() for target in plan.targets),
            "after": sum(entry["values"] for entry in entries),
        },
        "bytes": {"before": before.bytes, "after": after.bytes},
        "layers": entries,
        "skipped": [skipped._asdict() for skipped in plan.skipped],
    }
