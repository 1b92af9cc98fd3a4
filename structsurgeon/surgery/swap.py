"""Put fitted layers into a model, for good or for a while."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..layer import StructuredLinear


def swap(model: nn.Module, layers: Mapping[str, nn.Module]) -> dict[str, nn.Module]:
    """Replace the named modules, and return the ones that stood there."""
    previous = {name: model.get_submodule(name) for name in layers}
    for name, layer in layers.items():
        model.set_submodule(name, layer.train(previous[name].training))
    return previous


@contextmanager
def swapped(model: nn.Module, layers: Mapping[str, nn.Module]) -> Iterator[nn.Module]:
    previous = swap(model, layers)
    try:
        yield model
    finally:
        swap(model, previous)


def guards(model: Any) -> dict[str, Tensor]:
    """An empty tensor for each replaced weight, which stops transformers where this package is not imported."""
    names = (name for name, module in model.named_modules() if isinstance(module, StructuredLinear))
    return {f"{name.removesuffix('.table')}.weight": torch.empty(0, 0, dtype=model.dtype) for name in names}
