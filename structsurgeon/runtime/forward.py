"""Send a converted model's calls to its fused step.

The `forward` of the model's class is wrapped, and not that of the model. So a copy, a pickle or a replica on another
device runs on its own weights, and a dense model of that class runs as it did.
"""

import functools
import os
from collections.abc import Callable
from contextvars import ContextVar
from importlib import import_module
from typing import TYPE_CHECKING, Any

import torch

from ..integrations.pytorch import has_global_hooks, is_hooked, is_traced, members_of
from ..kernels import cpu
from ..nn.linear import StructuredLinear
from .families import Family, Inputs, family_of

if TYPE_CHECKING:
    from .step import Step

_STEP = "_fused_step"
_OFF_BY_DEFAULT = ("output_attentions", "output_hidden_states")
_UNREAD = ("num_items_in_batch", "tokenizer")  # The Trainer and `generate` pass these on, and no block reads them.
_CALLBACKS = ("logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn", "custom_generate", "assistant_model")
_checked_in_generate = ContextVar["set[Step] | None"]("checked_in_generate", default=None)


def enable_fused_step(model: Any) -> None:
    for module in model.modules():
        if family := family_of(module.__class__):
            _wrap(module.__class__, family)
            _wrap_generate()
            vars(module).pop(_STEP, None)  # It would keep the replaced layers alive.


@torch.no_grad()
def why_not_fused(model: Any, *, so_far: bool = False) -> str | None:
    """For plain inference on this model or, `so_far`, for the calls that it has had."""
    for module in model.modules():
        if family := family_of(module.__class__):
            found = _step_for(module, family, _wrap(module.__class__, family))
            if isinstance(found, str) or found.refusal:
                return found if isinstance(found, str) else found.refusal
            return "it is called with a mask or a cache of its own" if so_far and not found.has_served else None
    return "there is none for this architecture"


@functools.cache
def _wrap(model_class: Any, family: Family) -> Callable[..., Any]:
    """Returns the plain `forward`."""
    plain = model_class.forward

    @functools.wraps(plain)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return plain(self, *args, **kwargs)
        if self.training:
            vars(self).pop(_STEP, None)
        may_fuse = not torch.is_grad_enabled() and type(self) is model_class
        output = _fused(self, family, plain, args, kwargs) if may_fuse else None
        return plain(self, *args, **kwargs) if output is None else output

    model_class.forward = forward
    return plain


@functools.cache
def _wrap_generate() -> None:
    """A `generate` that runs none of its caller's code cannot change the model, so only its first step checks that."""
    mixin = import_module("transformers").GenerationMixin
    plain = mixin.generate

    @functools.wraps(plain)
    def generate(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(self, torch.nn.Module):  # Other runtimes' models generate with this too.
            return plain(self, *args, **kwargs)
        streamer = kwargs.get("streamer")
        calls_back = (
            len(args) > 1
            or any(map(kwargs.get, _CALLBACKS))
            or not (streamer is None or type(streamer).__module__.startswith("transformers."))
            or any(map(is_hooked, (self, *self.children())))
        )
        token = _checked_in_generate.set(None if calls_back else set())
        try:
            return plain(self, *args, **kwargs)
        finally:
            _checked_in_generate.reset(token)

    mixin.generate = generate


def _fused(model: Any, family: Family, plain: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    given = {name: x for name, x in kwargs.items() if x is not None and not (x is False and name in _OFF_BY_DEFAULT)}
    for name in _UNREAD:
        given.pop(name, None)
    use_cache, as_dict = given.pop("use_cache", None), given.pop("return_dict", model.config.return_dict)
    if len(args) + ("input_ids" in kwargs) > 1 or not given.keys() <= {*Inputs._fields}:
        return None
    step = _step_for(model, family, plain)
    if isinstance(step, str) or step.refusal or (output := step.run(model, Inputs(*args, **given), use_cache)) is None:
        return None
    step.has_served = True
    return output.to_tuple() if as_dict is False else output


def _step_for(model: Any, family: Family, plain: Callable[..., Any]) -> "Step | str":
    """Or the reason for none, where that is quick to see."""
    blocks = _child(model, family.blocks)
    layer = _child(blocks, f"0.{family.projections[0]}")
    weight = next(layer.parameters(), None) if type(layer) is StructuredLinear else None  # A GPU's replica has none.
    if weight is None or not weight.is_cpu or model.training:
        vars(model).pop(_STEP, None)
        return "it is not a converted model in evaluation mode on a CPU, or it has adapters"
    if len(blocks) != model.config.num_hidden_layers:  # As for the drafts of early exit, which come and go.
        return "it does not have the number of blocks in its config"
    if os.environ.get("STRUCTSURGEON_FUSED") == "0" or cpu.instruction_set() is None:
        return "STRUCTSURGEON_FUSED is 0, or the kernels are not built"
    if is_traced() or has_global_hooks() or torch.is_autocast_enabled("cpu"):
        return "a tracer, a global hook or autocast is at work"
    step = vars(model).get(_STEP)
    unchanged = _checked_in_generate.get()
    if step is None or not ((unchanged and step in unchanged) or step.snapshot.holds()):
        from .step import Step  # It needs transformers' caches, which transformers imports after this.

        step = vars(model)[_STEP] = Step(model, family, plain)
    if unchanged is not None:
        unchanged.add(step)
    return step


def _child(module: Any, path: str) -> Any:
    for name in path.split("."):
        module = None if module is None else members_of(module)[0].get(name)
    return module
