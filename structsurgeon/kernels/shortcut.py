"""Repeat a layer's call of the CPU kernel without checking its weights again.

For one token those checks take as long as a small layer's product. A shortcut holds addresses, and neither tensors nor
their contents, so it sees every change to a weight and keeps none alive.
"""

import weakref
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from . import cpu
from .packing import Form

_GLOBAL_HOOKS = nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks


class Shortcut:
    """Holds while the layer has the same parts, and their tensors begin at the same addresses in the same storages."""

    def __init__(self, layer: nn.Module, inputs: int, outputs: int, weights: bytes) -> None:
        self.inputs, self.outputs, self.weights, self.layout = inputs, outputs, weights, _layout(layer)
        self.freed: list[Any] = []  # Once a storage is freed, its address may come back with another size or dtype.
        self.watched = [weakref.ref(tensor.untyped_storage(), self.freed.append) for tensor in _tensors(layer)]

    def __reduce__(self) -> tuple[Any, ...]:
        """A copied or unpickled layer has none."""
        return type(None), ()

    @classmethod
    def to(
        cls, layer: nn.Module, x: Tensor, forms: Sequence[Form | None], core: cpu.CoreForm, bias: Tensor | None
    ) -> Self | None:
        """None unless the kernel reads the layer's own tensors, with nothing derived or converted."""
        used, own = [*core, bias, *(tensor for form in forms if form for tensor in form[:2])], _tensors(layer)
        if torch.is_grad_enabled() or not {id(None), *map(id, own)}.issuperset(map(id, used)):
            return None
        copies: list[Tensor] = []
        sizes = x.shape[-1], cpu.rows_of(core)
        weights = cpu.arguments(*sizes, forms[0], core, forms[1], bias, alive=copies)
        return None if copies else cls(layer, *sizes, weights)

    def run(self, layer: nn.Module, x: Tensor) -> Tensor | None:
        """None if the kernel cannot take `x` as it is, or a tensor of the layer no longer lies as it did."""
        if type(x) is not Tensor or torch.is_grad_enabled() or cpu.is_traced() or not x.is_cpu:
            return None
        *shape, inputs = x.shape
        if inputs != self.inputs or x.dtype not in cpu.TYPES or self.freed or _layout(layer) != self.layout:
            return None
        x, y = x.contiguous(), x.new_empty(*shape, self.outputs)
        cpu.launch("structured_linear", x.numel() // inputs, x.data_ptr(), y, self.weights)
        return y


def is_watched(part: nn.Module | None) -> bool:
    """Whether a call of this part does more than its class's `forward`, so that the kernel must not stand in for it."""
    if part is None:
        return False
    return bool(part._forward_hooks or part._forward_pre_hooks or any(_GLOBAL_HOOKS)) or "forward" in part.__dict__


def _tensors(layer: nn.Module) -> list[Tensor]:
    parts = [part for part in (layer, *layer._modules.values()) if part is not None]
    held = [tensor for part in parts for tensor in (*part._parameters.values(), *part._buffers.values())]
    return [tensor for tensor in held if tensor is not None and type(tensor) in cpu.PLAIN]


def _layout(layer: nn.Module) -> list[int]:
    """Each part's identity and the addresses of its tensors. `parameters()` would cost more than a shortcut saves."""
    layout, plain = [], cpu.PLAIN
    for part in (layer, *layer._modules.values()):
        layout.append(0 if part is not layer and is_watched(part) else id(part))
        if part is not None:
            for tensor in (*part._parameters.values(), *part._buffers.values()):
                layout.append(tensor.data_ptr() if tensor is not None and type(tensor) in plain else -1)
    return layout
