"""The insides of torch's modules, and what Accelerate binds to them."""

import copy
from collections.abc import Collection
from typing import Any

from torch import nn

from .guard import private


def with_state_of(source: nn.Module, blank: Any, but: Collection[str]) -> Any:
    """`blank`, which shares the members of `source`, but for those named and for Accelerate's hook."""
    state: dict[str, Any] = {name: copy.copy(x) if isinstance(x, dict | set) else x for name, x in vars(source).items()}
    for holder in (state, state["_parameters"], state["_modules"]):
        for name in holder.keys() & {*but, "forward", "_old_forward", "_hf_hook"}:
            del holder[name]
    vars(blank).update(state)
    return blank


def offload_buffers(module: nn.Module) -> None:
    """If Accelerate fetches this module's parameters for each call, it is to fetch the buffers too."""
    hook = getattr(module, "_hf_hook", None)
    for each in getattr(hook, "hooks", [hook]):
        if getattr(each, "offload", False):
            each.offload_buffers = True


def margins(convolution: nn.Module) -> list[int]:
    """Its padding, as `nn.functional.pad` takes it."""
    return private("torch", convolution, "_reversed_padding_repeated_twice", "Converting a convolution")


def convolves_alike(own: type[nn.Module], plain: type[nn.Module]) -> bool:
    inner = (private("torch", each, "_conv_forward", "Converting a convolution") for each in (own, plain))
    return own.forward is plain.forward and next(inner) is next(inner)
