"""Repeat a layer's call of the CPU kernel without checking its weights again.

For one token those checks take a quarter of a layer's time. A shortcut holds addresses, and neither tensors nor their
contents, so it sees every change to a weight and keeps none alive.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from . import cpu
from .packing import Form


class Shortcut(NamedTuple):
    layout: list[Any]
    weights: tuple[int, ...]

    @classmethod
    def to(
        cls, layer: nn.Module, x: Tensor, forms: Sequence[Form | None], core: tuple[Tensor, Tensor], bias: Tensor | None
    ) -> Self | None:
        """None unless the kernel reads the layer's own tensors, with nothing derived or converted."""
        used = [*core, bias, *(tensor for form in forms if form for tensor in form[:2])]
        if not (_is_plain(x) and {id(None), *map(id, _tensors(layer))}.issuperset(map(id, used))):
            return None
        copies: list[Tensor] = []
        weights = cpu.arguments(x.shape[-1], len(core[1]), forms[0], core, forms[1], bias, alive=copies)
        return None if copies else cls(_layout(layer), weights)

    def run(self, layer: nn.Module, x: Tensor) -> Tensor | None:
        """None if a tensor of the layer no longer lies as it did."""
        if not _is_plain(x) or x.shape[-1] != self.weights[0] or _layout(layer) != self.layout:
            return None
        y = x.new_empty((*x.shape[:-1], self.weights[1]))
        cpu.launch("structured_linear", x.contiguous(), y, self.weights)
        return y


def _is_plain(x: Tensor) -> bool:
    return x.dtype is torch.float32 and not torch.is_grad_enabled() and cpu.supports(x)


def _tensors(layer: nn.Module) -> list[Tensor]:
    """Those of the layer and of its parts. `parameters()` would cost more than a shortcut saves."""
    parts = [part for part in (layer, *layer._modules.values()) if part is not None]
    held = [tensor for part in parts for tensor in (*part._parameters.values(), *part._buffers.values())]
    return [tensor for tensor in held if tensor is not None]


def _layout(layer: nn.Module) -> list[Any]:
    plain = (tensor for tensor in _tensors(layer) if type(tensor) in cpu.PLAIN)
    places = [(tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.is_contiguous()) for tensor in plain]
    return [*map(type, layer._modules.values()), *places]
