"""Put fitted layers into a model, for good or for a while."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..integrations.pytorch import unwrapped_modules
from ..models.experts import LoweredExperts, is_fused
from ..models.lowered import Lowered
from ..nn.linear import StructuredLinear
from ..runtime.forward import enable_fused_step


def swap(model: nn.Module, layers: Mapping[str, nn.Module]) -> dict[str, nn.Module]:
    """Replace the named modules, and return the ones that stood there. To replace one expert lowers them all."""
    holders = {name: name.rsplit(".", 2)[0] for name in layers if name.count(".") > 1}
    fused = {name: module for name in {*holders.values()} if is_fused(module := model.get_submodule(name))}
    previous = fused | {name: model.get_submodule(name) for name in layers if holders.get(name) not in fused}
    for name, layer in ({name: LoweredExperts.like(module) for name, module in fused.items()} | dict(layers)).items():
        model.set_submodule(name, layer.train(model.get_submodule(name).training))
    enable_fused_step(model)
    return previous


@contextmanager
def swapped(model: nn.Module, layers: Mapping[str, nn.Module]) -> Iterator[nn.Module]:
    previous = swap(model, layers)
    try:
        yield model
    finally:
        swap(model, previous)


def guards(model: Any) -> dict[str, Tensor]:
    """An empty tensor for each replaced weight, which stops a tool that does not know our format."""
    shapes, inner, dtype = dict[str, tuple[int, ...]](), set[nn.Module](), model.dtype
    for name, module in unwrapped_modules(model):
        if isinstance(module, Lowered):
            shapes |= {f"{name}.{own}": shape for own, shape in module.guards().items()}
            inner.update(module.modules())
        elif isinstance(module, StructuredLinear) and module not in inner:
            shapes[f"{name.removesuffix('.table')}.weight"] = (0, 0)
    return {name: torch.empty(shape, dtype=dtype) for name, shape in shapes.items()}
