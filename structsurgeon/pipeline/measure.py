"""The measured part of a conversion's report, taken before the model is changed."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import nn
from transformers import PreTrainedModel

from ..data.built_in import Numerals
from ..data.corpus import UNLIKE_REAL_DATA
from ..data.tasks import CausalTask
from ..errors import UserError
from ..measure.quality import compare_samples, quality_of
from ..measure.saved_dtype import compare_as_saved, is_widened, overflowed
from ..measure.scores import Variant, as_is, collect
from ..measure.timing import compare_speed
from ..models.placement import evaluating, fused_activations, on_device
from ..models.walk import enclosing_block
from ..report.schema import Quality, estimates_of
from ..surgery.runtime import Runtime
from .job import Job


class Measured(NamedTuple):
    quality: Quality
    samples: dict[str, str] | None = None
    speed: dict[str, Any] | None = None
    warnings: Sequence[str] = ()


def measure(
    job: Job, parts: Mapping[str, nn.Module], converted: Variant, runtime: Runtime | None = None, *, timed: bool = True
) -> Measured:
    """`parts` are already rounded to their saved dtype, so what is measured is what will be saved.

    A CPU runs a half-precision model in float32, and once more as it is saved. If that is worse, it is reported,
    and if it overflows, it is refused.
    """
    (task, _, held_out), original = job.data, as_is(job.model)
    if task is None or held_out is None:
        return Measured(Quality(metric=None, data=None, before=None, after=None, divergence=None, agreement=None))
    with ready_to_run(job, parts):
        with fused_activations(job.model):
            scores = collect(converted, original, task, held_out.batches, "Measuring")
        speed = compare_speed(original, converted, task, rounds=3) if timed and not job.placement.stream else None
    samples = None
    if isinstance(task, CausalTask) and not runtime and not isinstance(task.tokenizer, Numerals):
        # A streamed original would be widened for each token.
        unwidened = functools.partial(evaluating, job.model, job.placement, quick=job.placement.stream)
        samples = compare_samples(unwidened, functools.partial(_converted, job, parts, converted), task)
    warnings: Sequence[str] = ()
    if is_widened(job.model, job.placement) and not (runtime and runtime.computes_in_float32):
        with ready_to_run(job._replace(placement=job.placement._replace(widen=False)), parts):
            worse, warnings = compare_as_saved(converted, original, task, held_out.batches, job.model.dtype, scores)
        if overflowed(worse):
            raise UserError(f"In {job.model.dtype} the model's outputs overflow. Convert it with --dtype float32.")
        scores = worse or scores
    return Measured(quality_of(scores, task, held_out.name), samples, speed, warnings)


@contextmanager
def ready_to_run(job: Job, parts: Mapping[str, nn.Module]) -> Iterator[None]:
    """The model and the parts that will be put into it, where they can run."""
    outside = [part for name, part in parts.items() if not (job.placement.stream and enclosing_block(job.model, name))]
    tensors = [tensor for part in outside for tensor in (*part.parameters(), *part.buffers())]
    with evaluating(job.model, job.placement), on_device(tensors, job.placement):
        yield


@contextmanager
def _converted(job: Job, parts: Mapping[str, nn.Module], converted: Variant) -> Iterator[PreTrainedModel]:
    with ready_to_run(job, parts), converted() as model:
        yield model


def metric_of(job: Job) -> list[str]:
    """The names of the scores that the job will report on realistic data, the headline's first."""
    (task, _, held_out), model = job.data, as_is(job.model)
    if task is None or held_out is None or held_out.name.endswith(UNLIKE_REAL_DATA):
        return []
    with ready_to_run(job, {}):
        quality = quality_of(collect(model, model, task, held_out.batches[:1], None), task, "")
    return [str(score["metric"]) for score in estimates_of(quality)]
