"""The measured part of a conversion's report, taken before the model is changed."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from ..data.calibration import Calibration
from ..data.tasks import CausalTask
from ..surgery.walk import enclosing_block
from .placement import Placement, borrowed, brought
from .quality import UNMEASURED, compare_quality, compare_samples, headline
from .scores import Variant, as_is, collect
from .timing import compare_speed


def measure(
    model: PreTrainedModel,
    parts: Mapping[str, nn.Module],
    converted: Variant,
    calibration: Calibration,
    placement: Placement,
) -> dict[str, Any]:
    """`parts` are already rounded to their saved dtype, so what is measured is what will be saved."""
    task, fitting, held_out = calibration
    fitted_on = {"calibration": None if fitting is None else {"data": fitting.name, "tokens": fitting.tokens}}
    if task is None or held_out is None:
        return {**fitted_on, "quality": dict(UNMEASURED), "samples": None, "speed": None}
    original = as_is(model)
    with ready(model, parts, placement):
        return {
            **fitted_on,
            "quality": compare_quality(original, converted, task, held_out),
            "samples": compare_samples(original, converted, task) if isinstance(task, CausalTask) else None,
            "speed": None if placement.stream else compare_speed(original, converted, task, rounds=3),
        }


@contextmanager
def ready(model: PreTrainedModel, parts: Mapping[str, nn.Module], placement: Placement) -> Iterator[None]:
    outside = [part for name, part in parts.items() if not (placement.stream and enclosing_block(model, name))]
    tensors = [tensor for part in outside for tensor in (*part.parameters(), *part.buffers())]
    with borrowed(model, placement), brought(tensors, placement):
        yield


def metric_of(model: PreTrainedModel, calibration: Calibration, placement: Placement) -> str | None:
    task, _, held_out = calibration
    if task is None or held_out is None:
        return None
    with borrowed(model, placement):
        return headline(collect(as_is(model), as_is(model), task, held_out.batches[:1], None), task)[0]
