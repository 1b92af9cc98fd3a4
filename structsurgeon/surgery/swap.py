"""Put fitted layers into a model, for good or for a while."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from torch import nn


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
