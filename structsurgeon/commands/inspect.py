"""The dry run: what a recipe would replace and save."""

from ..models.source import Source, require_unconverted
from ..pipeline.planning import plan_conversion
from ..pipeline.reporting import report_insertions, report_layers
from ..recipes.recipe import Recipe
from ..report.schema import Report
from ..surgery.sites import plan_insertions


def inspect(source: Source, recipe: Recipe) -> Report:
    """The sizes of a conversion, from the config alone. Fitting can deepen the mixers, whose orders add bytes."""
    source.require_no_adapter()
    require_unconverted(source.config())
    source.require_floats(source.skeleton, download=False)
    model = source.skeleton()
    if recipe.insert:
        return report_insertions(model, plan_insertions(model, recipe), recipe)
    plan = plan_conversion(model, recipe)
    return report_layers(model, plan, plan.empty_layers())
