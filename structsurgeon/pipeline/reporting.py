"""Assemble a conversion's report. The model is still the original, and is left so."""

import functools
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress

from transformers import PreTrainedModel

from ..checkpoint.size import size_of
from ..data.calibration import Calibration
from ..errors import UserError
from ..measure.quality import quality_warnings
from ..measure.scores import Variant
from ..models.precision import in_stored_precision
from ..models.slots import EmbeddingSlot
from ..models.source import Source
from ..nn.linear import StructuredLinear
from ..recipes.recipe import DEFAULT_BITS, Recipe, located
from ..report.schema import REPORT_VERSION, Layer, Report, set_bytes
from ..solvers.budget import count_parameters
from ..solvers.statistics import Statistics
from ..surgery.insertion import inserted
from ..surgery.plan import Plan, Skipped
from ..surgery.sites import Sites
from ..surgery.swap import swapped
from .fit import Fitted
from .job import Job
from .measure import Measured
from .planning import plan_conversion

NO_DATA = "This model is fitted from its weights alone, which loses much more quality than calibration does."


def report_layers(model: PreTrainedModel, plan: Plan, layers: Mapping[str, StructuredLinear]) -> Report:
    """What follows from shapes."""
    entries = [
        Layer(
            name=slot.name,
            shape=[*slot.weight.shape],
            mixer=recipe.mixer,
            depth=max(layer.depths),
            depths=layer.depths,
            core=layer.core.settings().get("type_name", recipe.core),
            values=layer.weight_parameters,
            bits=layer.bits,
        )
        for (slot, _, recipe, *_), layer in zip(plan.targets, layers.values(), strict=True)
    ]
    targeted = sum(target.slot.weight.numel() for target in plan.targets)
    converted = functools.partial(swapped, model, plan.replacements(layers))
    report = _sizes(model, converted, plan.recipe, entries, targeted, plan.skipped)
    if (runtime := plan.runtime) is not None:
        slots = [target.slot for target in plan.targets]
        blocks = sum(runtime.rows_written(slot) * layers[slot.name].get_buffer("core.data").shape[1] for slot in slots)
        set_bytes(report, report["bytes"]["before"], blocks + runtime.other_bytes(slots))
    with suppress(UserError):  # Very narrow layers cannot reach it.
        if not plan.recipe.quantizes:
            other = plan_conversion(model, plan.recipe.overridden(bits=DEFAULT_BITS))
            with swapped(model, other.replacements(other.empty_layers())):
                report["low_bit_bytes"] = size_of(model).bytes
    return report


def report_insertions(model: PreTrainedModel, sites: Sites, recipe: Recipe) -> Report:
    entries = [
        Layer(
            name=name,
            shape=[each.mixer.width] * 2,
            mixer=recipe.mixer,
            depth=each.mixer.depth,
            core=None,
            values=count_parameters(each),
        )
        for name, each in sites.insertions.items()
    ]
    return _sizes(model, functools.partial(inserted, model, sites.insertions), recipe, entries, 0, sites.skipped)


def _sizes(
    model: PreTrainedModel,
    converted: Variant,
    recipe: Recipe,
    entries: list[Layer],
    targeted: int,
    skipped: list[Skipped],
) -> Report:
    with in_stored_precision(model):
        before = size_of(model)
        with converted():
            after = size_of(model)
    report: Report = {
        "report_version": REPORT_VERSION,
        "source": located(model.name_or_path),
        "recipe": recipe.to_json(),
        "values": {"before": before.parameters, "after": after.parameters},
        "targeted_values": {"before": targeted, "after": sum(entry["values"] for entry in entries)},
        "layers": entries,
        "skipped": [entry._asdict() for entry in skipped],
    }
    set_bytes(report, before.bytes, after.bytes)
    return report


def add_results(report: Report, job: Job, fitted: Fitted, measured: Measured, warnings: Iterable[str] = ()) -> Report:
    for entry in report["layers"]:
        entry["error"] = fitted.errors.get(entry["name"], 0.0)
    fitting, source = job.data.fitting, report["source"]
    return {
        **report,
        "calibration": None if fitting is None else {"data": fitting.name, "tokens": fitting.tokens},
        "quality": measured.quality,
        "samples": measured.samples,
        "speed": measured.speed,
        "mixer_contribution": fitted.contribution,
        "warnings": [
            *warnings,
            *measured.warnings,
            *quality_warnings(measured.quality, [entry["error"] for entry in report["layers"]]),
        ],
        "source_card": Source(source, report["recipe"]["revision"]).card_metadata() if source else {},
    }


def data_warnings(plan: Plan, calibration: Calibration, seen: Statistics) -> Iterator[str]:
    if calibration.fitting is None:
        yield NO_DATA
        return
    if unseen := [target.slot.name for target in plan.targets if not seen.rows_seen(target.slot.name)]:
        yield f"The data never reached {len(unseen)} layers, such as {unseen[0]}. They are fitted from weights alone."
    widest = max(max(t.slot.weight.shape[isinstance(t.slot, EmbeddingSlot) :]) for t in plan.targets)
    batches = calibration.fitting.batches
    trigrams = {
        trigram
        for batch in batches
        if not batch.media
        for ids in batch.inputs["input_ids"].tolist()
        for trigram in zip(ids, ids[1:], ids[2:], strict=False)
    }
    if (distinct := len(trigrams) + sum(batch.tokens for batch in batches if batch.media)) < widest:
        yield (
            f"Too little calibration data: about {distinct} tokens that are not repeats, for layers "
            f"{widest} channels wide. More varied --data will give a better model."
        )
