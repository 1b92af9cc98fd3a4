"""Run a half-precision model as it is saved, on a CPU, where the stages otherwise run it in float32."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..data.calibration import Split
from ..data.tasks import WINDOW, Batch, Task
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
    model: Variant, reference: Variant, task: Task, batches: Sequence[Batch], dtype: torch.dtype, widened: Scores | None
) -> tuple[Scores | None, list[str]]:
    """The scores, if the model is further from the reference than its scores in float32 explain, and warnings.

    bfloat16 cannot overflow, and its rounding shows on any text. So the first tokens can clear it.
    """
    first = Split("", [*batches]).first(WINDOW) if dtype == torch.bfloat16 else batches
    for some in [first, batches][: 1 + (len(first) < len(batches))]:
        try:
            with _WideMatmuls():
                scores = collect(model, reference, task, some, "As saved")
        except UserError as error:
            return None, [f"It could not be run here in {dtype}, as it is saved, but only in float32. {error}"]
        distances = scores.get("distance", ())
        usual = float(widened["distance"][: len(distances)].mean()) if widened and len(distances) else 0
        if (mean(scores, "distance") or 0) <= _SLACK * usual + _NOISE:
            return None, []
    remedy = "Load it with dtype=torch.float32, or convert the original with another --dtype."
    return scores, [f"In {dtype}, as it is saved, the model is much worse than in float32. {remedy}"]


def overflowed(scores: Scores | None) -> bool:
    return scores is not None and not math.isfinite(mean(scores, "distance") or 0)


def settle_dtype(model: PreTrainedModel, task: Task, batches: Sequence[Batch]) -> list[str]:
    """Cast the model to float32 if it is much worse in its own dtype, and give the warnings."""
    if not is_widened(model, Placement()):
        return []
    as_saved, widened = (functools.partial(evaluating, model, Placement(widen=widen)) for widen in (False, True))
    worse, warnings = compare_as_saved(as_saved, widened, task, batches, dtype := model.dtype, None)
    if worse is None:
        return warnings
    model.float()
    return [f"The model is saved in float32, since it {'overflows' if overflowed(worse) else 'is worse'} in {dtype}."]
