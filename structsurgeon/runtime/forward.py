"""Send a converted model's calls to its fused step.

The `forward` of the model's class is wrapped, and not that of the model. So a copy, a pickle or a replica on another
device runs on its own weights, and a dense model of that class runs as it did.
"""

import functools
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from ..integrations.pytorch import has_global_hooks, is_traced, members_of
from ..kernels import cpu
from ..nn.linear import StructuredLinear
from .families import Family, Inputs, family_of

if TYPE_CHECKING:
    from .step import Step

_STEP = "_fused_step"
_OFF_BY_DEFAULT = ("output_attentions", "output_hidden_states")


def enable_fused_step(model: nn.Module) -> None:
    for module in model.modules():
        if family := family_of(type(module)):
            _wrap(type(module), family)
            vars(module).pop(_STEP, None)  # It would keep the replaced layers alive.


@torch.no_grad()
def why_not_fused(model: nn.Module) -> str | None:
    """For plain inference on this model."""
    for module in model.modules():
        if family := family_of(type(module)):
            found = _step_for(module, family, _wrap(type(module), family))
            return found if isinstance(found, str) else found.refusal
    return "there is none for this architecture"


@functools.cache
def _wrap(model_class: Any, family: Family) -> Callable[..., Any]:
    """Returns the plain `forward`."""
    plain = model_class.forward

    @functools.wraps(plain)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not (torch.compiler.is_compiling() or torch.is_grad_enabled()) and type(self) is model_class:
            if (output := _fused(self, family, plain, args, kwargs)) is not None:
                return output
        return plain(self, *args, **kwargs)

    model_class.forward = forward
    return plain


def _fused(model: Any, family: Family, plain: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    given = {name: x for name, x in kwargs.items() if x is not None and not (x is False and name in _OFF_BY_DEFAULT)}
    use_cache, as_dict = given.pop("use_cache", None), given.pop("return_dict", model.config.return_dict)
    if len(args) + ("input_ids" in kwargs) > 1 or not given.keys() <= {*Inputs._fields}:
        return None
    step = _step_for(model, family, plain)
    if isinstance(step, str) or step.refusal or (output := step.run(model, Inputs(*args, **given), use_cache)) is None:
        return None
    return output.to_tuple() if as_dict is False else output


def _step_for(model: Any, family: Family, plain: Callable[..., Any]) -> "Step | str":
    """Or the reason for none, where that is quick to see."""
    layer = model
    for name in f"{family.blocks}.0.{family.projections[0]}".split("."):
        layer = None if layer is None else members_of(layer)[0].get(name)
    if type(layer) is not StructuredLinear or model.training or not next(layer.parameters()).is_cpu:
        vars(model).pop(_STEP, None)
        return "it is not a converted model in evaluation mode on a CPU, or it has adapters"
    if os.environ.get("STRUCTSURGEON_FUSED") == "0" or cpu.instruction_set() is None:
        return "STRUCTSURGEON_FUSED is 0, or the kernels are not built"
    if is_traced() or has_global_hooks() or torch.is_autocast_enabled("cpu"):
        return "a tracer, a global hook or autocast is at work"
    step = vars(model).get(_STEP)
    if step is None or not step.snapshot.holds():
        from .step import Step  # It needs transformers' caches, which transformers imports after this.

        step = vars(model)[_STEP] = Step(model, family, plain)
    return step
