"""The places in a model that hold a weight matrix."""

import dataclasses
from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ..layer import StructuredLinear


@dataclasses.dataclass(frozen=True)
class Slot(ABC):
    """A place in a model that holds a weight matrix, and can hold a structured layer in its stead."""

    name: str
    block: str | None  # The repeated block that holds it.
    patterns: tuple[str, ...]  # The words that choose it in `--targets`, beside its name.

    @property
    @abstractmethod
    def weight(self) -> Tensor:
        """(out, in), however the model stores it."""

    @property
    def bias(self) -> Tensor | None:
        return None

    @abstractmethod
    def why_unfit(self) -> str | None:
        """What keeps it from being replaced, if anything."""

    @abstractmethod
    def replacements(self, layer: StructuredLinear) -> dict[str, nn.Module]:
        """The modules, by name, that put `layer` in this place."""


@dataclasses.dataclass(frozen=True)
class Projection(Slot):
    """A Linear or a Conv1D."""

    module: nn.Module
    role: str | None  # A key of ROLES.
    tied: bool

    @property
    def weight(self) -> Tensor:
        weight = self.module.get_parameter("weight").detach()
        return weight.T if isinstance(self.module, Conv1D) else weight

    @property
    def bias(self) -> Tensor | None:
        return None if self.module.bias is None else self.module.get_parameter("bias").detach()

    def why_unfit(self) -> str | None:
        if self.tied:
            return "its weight is tied to another layer's"
        return None if is_plain_linear(self.module) else f"{type(self.module).__name__} does more than a Linear does"

    def replacements(self, layer: StructuredLinear) -> dict[str, nn.Module]:
        layer.transposed = isinstance(self.module, Conv1D)
        return {self.name: layer}


def is_plain_linear(module: nn.Module) -> bool:
    """A subclass with a forward pass of its own is tried on small stand-in weights."""
    if type(module).forward in (nn.Linear.forward, Conv1D.forward):
        return True
    x, weight, bias = 100 * torch.randn(3, 8, 8, generator=torch.Generator().manual_seed(0))
    tensors = {"weight": weight, **({} if module.bias is None else {"bias": bias[0]})}
    try:
        found = torch.func.functional_call(module, tensors, x, strict=True)
        return torch.allclose(found, nn.functional.linear(x, *tensors.values()), rtol=1e-4, atol=1)
    except (RuntimeError, TypeError, ValueError):
        return False
