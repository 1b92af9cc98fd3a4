"""Run a half-precision model as it is saved, on a CPU, where the stages otherwise run it in float32."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..data.tasks import Batch, Task
from ..errors import UserError
from ..integrations.pytorch import TorchDispatchMode, tree_map_only
from ..models.placement import Placement, evaluating
from ..models.precision import HALVES
from .scores import Scores, Variant, collect, mean

_MATMULS = {getattr(torch.ops.aten, name).default for name in ("mm", "addmm", "bmm", "baddbmm", "convolution")}
_SLACK, _NOISE = 1.25, 0.02


class _WideMatmuls(TorchDispatchMode):
    """Half-precision matmuls sum in float32 and round once. So do these, without most CPUs' very slow routines."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        dtypes = {each.dtype for each in args if isinstance(each, Tensor)} if func in _MATMULS else set()
        if len(dtypes) == 1 and args[0].dtype in HALVES and args[0].is_cpu:
            return func(*tree_map_only(Tensor, Tensor.float, args), **(kwargs or {})).to(args[0].dtype)
        return func(*args, **(kwargs or {}))


def is_widened(model: PreTrainedModel, placement: Placement) -> bool:
    return model.dtype in HALVES and (placement.device or model.device).type == "cpu"


def compare_as_saved(
    model: Variant, reference: Variant, task: Task, batches: Sequence[Batch], dtype: torch.dtype, widened: float
) -> tuple[Scores | None, list[str]]:
    """The scores, if the model is further from the reference than its distance in float32 explains, and warnings."""
    try:
        with _WideMatmuls():
            scores = collect(model, reference, task, batches, "As saved")
    except UserError as error:
        return None, [f"It could not be run here in {dtype}, as it is saved, but only in float32. {error}"]
    if (distance := mean(scores, "distance") or 0) <= _SLACK * widened + _NOISE:
        return None, []
    harm = "is much worse than in float32" if math.isfinite(distance) else "overflows: its outputs are not finite"
    remedy = "Load it with dtype=torch.float32, or convert the original with another --dtype."
    return scores, [f"In {dtype}, as it is saved, the model {harm}. {remedy}"]


def warnings_in_saved_dtype(model: PreTrainedModel, task: Task, batches: Sequence[Batch]) -> list[str]:
    """From comparing a model with itself in float32."""
    if not is_widened(model, Placement()):
        return []
    as_saved, widened = (functools.partial(evaluating, model, Placement(widen=widen)) for widen in (False, True))
    return compare_as_saved(as_saved, widened, task, batches, model.dtype, 0)[1]
