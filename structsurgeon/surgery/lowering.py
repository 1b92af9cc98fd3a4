"""Lower a model's convolutions and fused experts, so that each of their matrices is a module."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch import nn

from ..errors import UserError
from ..models.convolutions import AnyConvolution, LoweredConvolution, why_not_lowered
from ..models.experts import LoweredExperts, borrowing, is_fused
from ..models.lowered import Lowered
from ..models.slots import Slot
from .swap import swapped


def lower(model: nn.Module, name: str) -> Lowered:
    """What can stand in the place of that module."""
    module = model.get_submodule(name)
    if is_fused(module):
        return LoweredExperts.like(module)
    if isinstance(module, AnyConvolution) and not why_not_lowered(module):
        return LoweredConvolution(module)
    raise UserError(f"{name} is neither a plain convolution nor fused experts")


@contextmanager
def observable(model: nn.Module, slots: Sequence[Slot]) -> Iterator[None]:
    """Each slot's `matmul_module` is a module from (..., in) to (..., out), and the model computes what it did."""
    modules = {name: lower(model, name) for name in dict.fromkeys(slot.lowered for slot in slots) if name}
    for module in modules.values():
        if isinstance(module, LoweredExperts):
            vars(module)["forward"] = functools.partial(borrowing, module.forward, module.count)
    with swapped(model, modules):
        yield
