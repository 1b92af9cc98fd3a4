"""The rival: torch's dynamic int8 in place of the blocks' projections. Usage: int8.py MODEL TEXT"""

import sys

import torch
from torch import nn
from torch.ao.quantization import per_channel_dynamic_qconfig, quantize_dynamic

from structsurgeon.data.calibration import make_split
from structsurgeon.data.reading import read_corpus
from structsurgeon.data.tasks import task_for
from structsurgeon.measure.quality import compare_quality
from structsurgeon.measure.scores import as_is
from structsurgeon.measure.timing import compare_speed
from structsurgeon.models.source import Source
from structsurgeon.models.walk import find_projections
from structsurgeon.report.screen import speed_rows, table

source = Source(sys.argv[1], dtype="float32")
dense, rival = source.model(), source.model()
projections = [projection for projection in find_projections(rival) if projection.block]
for projection in projections:  # torch does not quantize a Conv1D.
    linear = nn.Linear(*projection.weight.shape[::-1], bias=projection.bias is not None)
    linear.weight, linear.bias = nn.Parameter(projection.weight.contiguous()), projection.module.bias
    rival.set_submodule(projection.name, linear)
quantize_dynamic(
    rival, {projection.name: per_channel_dynamic_qconfig for projection in projections}, torch.qint8, inplace=True
)

variants = as_is(dense), as_is(rival)
task = task_for(dense, source.processor())
print(table([("", "dense", "int8", ""), *speed_rows(compare_speed(*variants, task, rounds=7, batch=True))]))
quality = compare_quality(*variants, task, make_split(task, "", task.examples(read_corpus(sys.argv[2])), 4096))
print(f"Perplexity x{quality['after'] / quality['before']:.3f}")
print(f"Bytes x{1 - 0.75 * sum(projection.weight.numel() for projection in projections) / dense.num_parameters():.3f}")
