"""The dry run: what a recipe would replace and save."""

import torch

from ..errors import explained
from ..models.placement import Placement
from ..models.source import Source, require_unconverted
from ..pipeline.block_types import with_likely_types
from ..pipeline.forecast import forecast
from ..pipeline.planning import plan_conversion
from ..pipeline.reporting import report_insertions, report_layers
from ..recipes.recipe import Recipe
from ..report.schema import Report
from ..surgery.sites import plan_insertions
from .runtimes import open_runtime, require_template


def inspect(
    source: Source, recipe: Recipe, like: str | None = None, device: str = "cpu", stream: bool = False
) -> Report:
    """A conversion's sizes and costs, from the config alone. Fitting can deepen the mixers, whose orders add bytes.

    Only `like`, the template of a GGUF file, needs the weights.
    """
    if like is not None:
        require_template(recipe, like)
    source.require_no_adapter()
    require_unconverted(source.config())
    source.require_floats(source.skeleton, download=False)
    model = source.skeleton() if like is None else source.model()
    if recipe.insert:
        return report_insertions(model, plan_insertions(model, recipe), recipe)
    plan = plan_conversion(model, recipe, open_runtime(source, model, recipe, like))
    plan = plan if plan.runtime is None else with_likely_types(plan)
    report = report_layers(model, plan, plan.empty_layers())
    with explained(f"--device {device} cannot be used", RuntimeError):
        placement = Placement(torch.device(device), stream)
    return report | {"forecast": forecast(model, plan, int(report["bytes"]["after"]), placement)}
