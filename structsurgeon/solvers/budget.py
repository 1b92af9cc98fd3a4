"""A module's size in parameters and in bytes, and a budget in either."""

from typing import Any, Literal, NamedTuple, Self

import torch
from torch import nn


def count_parameters(module: nn.Module) -> int:
    """The module's parameters, a shared one once, or the weights that codes stand for. Masks and orders are none."""
    coded: list[Any] = [part for part in module.modules() if hasattr(part, "coded_parameters")]
    parameters = {*module.parameters()}.difference(*(part.parameters() for part in coded))
    return sum(parameter.numel() for parameter in parameters) + sum(part.coded_parameters for part in coded)


def count_bytes(module: nn.Module, dtype: torch.dtype) -> int:
    """All its tensors, once the floating-point ones are cast to `dtype`."""
    tensors = (*module.parameters(), *module.buffers())
    return sum(tensor.numel() * (dtype if tensor.is_floating_point() else tensor.dtype).itemsize for tensor in tensors)


class Budget(NamedTuple):
    amount: int
    unit: Literal["parameters", "bytes"] = "parameters"
    dtype: torch.dtype = torch.float32  # in which the result is saved
    header: int = 0  # the bytes that each further tensor adds to a file whose whole size counts
    rates: tuple[int | str, ...] | None = None  # the only bit widths or block types that a quantized core may have

    def cost(self, *modules: nn.Module) -> int:
        in_bytes = self.unit == "bytes"
        return sum(count_bytes(each, self.dtype) if in_bytes else count_parameters(each) for each in modules)

    def less(self, *modules: nn.Module) -> Self:
        return self._replace(amount=self.amount - self.cost(*modules))
