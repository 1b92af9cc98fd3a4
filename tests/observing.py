"""The statistics of any slots, by passes through the whole model."""

from structsurgeon.pipeline import calibrate
from structsurgeon.surgery.lowering import observable


def observe(model, slots, task, batches, statistics):
    with observable(model, slots):
        part, passes = calibrate._part(statistics, slots, (), {}), calibrate._passes(model, task, batches, 0)
        calibrate._observe_whole(model, part, passes, len(batches))
