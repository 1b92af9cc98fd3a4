"""The places in a model that hold a weight matrix."""

import dataclasses
from abc import ABC, abstractmethod
from typing import ClassVar

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ..nn.embedding import EmbeddingMatrix, embedding_readers
from ..nn.linear import StructuredLinear

CONVOLUTIONS, EXPERTS = "convolutions", "experts"
TIED = "its weight is tied to another layer's"


@dataclasses.dataclass(frozen=True)
class Slot(ABC):
    """A place in a model that holds a weight matrix, and can hold a structured layer in its stead."""

    name: str
    block: str | None  # The repeated block that holds it.
    patterns: tuple[str, ...]  # The words that choose it in `--targets`, beside its name.
    chooses: bool = dataclasses.field(default=False, kw_only=True)  # Its output picks experts, keys or codes.
    layer_class: ClassVar[type[StructuredLinear]] = StructuredLinear
    word: ClassVar[str | None] = None  # Of a kind that `--keep` converts only where `--targets` names it.
    slides: ClassVar[bool] = False  # Its inputs are the overlapping patches of an image or a sound, and not tokens.

    @property
    @abstractmethod
    def weight(self) -> Tensor:
        """(out, in), however the model stores it."""

    @property
    def bias(self) -> Tensor | None:
        return None

    @property
    def names(self) -> list[str]:
        """All that a pattern can match."""
        return [self.name]

    @property
    def parameter(self) -> str:
        """The name of the parameter that holds the weight."""
        return f"{self.name}.weight"

    @property
    def lowered(self) -> str | None:
        """The name of the module that must be lowered for the weight to have a module of its own."""
        return None

    @property
    def matmul_module(self) -> str:
        """The name of the module that then multiplies by the weight."""
        return self.name

    @abstractmethod
    def why_unfit(self) -> str | None:
        """What keeps it from being replaced, if anything."""

    def why_not_kept(self, *, named: bool) -> str | None:
        """Why `--keep` passes over a kind that has a `word`, given whether `--targets` names this one."""
        return None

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
            return TIED
        return None if is_plain_linear(self.module) else f"{type(self.module).__name__} does more than a Linear does"

    def replacements(self, layer: StructuredLinear) -> dict[str, nn.Module]:
        layer.transposed = isinstance(self.module, Conv1D)
        return {self.name: layer}


@dataclasses.dataclass(frozen=True)
class EmbeddingSlot(Slot):
    """One (rows, features) weight that embeddings look rows up in, or that a head multiplies by, or both."""

    modules: dict[str, nn.Module]  # by name, the embeddings first
    layer_class = EmbeddingMatrix

    @property
    def names(self) -> list[str]:
        return [*self.modules]

    @property
    def lookups(self) -> list[nn.Embedding]:
        return [module for module in self.modules.values() if isinstance(module, nn.Embedding)]

    @property
    def heads(self) -> list[nn.Module]:
        return [module for module in self.modules.values() if not isinstance(module, nn.Embedding)]

    @property
    def weight(self) -> Tensor:
        return self.modules[self.name].get_parameter("weight").detach()

    @property
    def zero_row(self) -> int | None:
        """The padding row, if it is zero."""
        rows = (lookup.padding_idx for lookup in self.lookups if lookup.padding_idx is not None)
        return next((row for row in rows if not self.weight[row].any()), None)

    def why_unfit(self) -> str | None:
        if any(lookup.max_norm is not None for lookup in self.lookups):
            return "an embedding that changes its own rows"
        odd = [head for head in self.heads if not (isinstance(head, nn.Linear) and is_plain_linear(head))]
        return f"{type(odd[0]).__name__} does more than a Linear does" if odd else None

    def replacements(self, layer: StructuredLinear) -> dict[str, nn.Module]:
        assert isinstance(layer, EmbeddingMatrix)
        return embedding_readers(self.modules, layer)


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
