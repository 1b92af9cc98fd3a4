"""The dry run: what a recipe would replace and save."""

from ..layer import StructuredLinear
from ..models.source import Source, require_unconverted
from ..pipeline.reporting import report_insertions, report_layers
from ..recipes.recipe import Recipe
from ..report.schema import Report
from ..surgery.plan import make_plan
from ..surgery.sites import plan_insertions


def inspect(source: Source, recipe: Recipe) -> Report:
    """The sizes of a conversion, from the config alone. Fitting can deepen the mixers, whose orders add bytes."""
    require_unconverted(source.config())
    model = source.skeleton()
    if recipe.insert:
        return report_insertions(model, plan_insertions(model, recipe), recipe)
    plan = make_plan(model, recipe)
    layers = {t.slot.name: StructuredLinear(*t.skeleton, t.slot.bias).to(t.budget.dtype) for t in plan.targets}
    return report_layers(model, plan, layers)
