"""Find a model's projections and repeated blocks from its structure."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

ROLES = {
    "attention": re.compile(r"att(n|ention)", re.IGNORECASE),
    "mlp": re.compile(r"mlp|ffn|feed_?forward|intermediate|output|expert|dense|\bfc\d|\blinear\d", re.IGNORECASE),
}


class Projection(NamedTuple):
    """A Linear or a Conv1D, and where it stands."""

    name: str
    module: nn.Module
    block: str | None  # The repeated block that holds it.
    role: str | None  # A key of ROLES.
    tied: bool

    @property
    def transposed(self) -> bool:
        return isinstance(self.module, Conv1D)

    @property
    def weight(self) -> Tensor:
        """(out, in), whichever way round the module stores it."""
        weight = self.module.get_parameter("weight").detach()
        return weight.T if self.transposed else weight

    @property
    def bias(self) -> Tensor | None:
        return None if self.module.bias is None else self.module.get_parameter("bias").detach()


def find_projections(model: nn.Module) -> list[Projection]:
    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    found = []
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear | Conv1D) and isinstance(module.weight, nn.Parameter):
            block = enclosing_block(model, name)
            role = None if block is None else _role(model, name, block)
            found.append(Projection(name, module, block, role, tied=uses[id(module.weight)] > 1))
    return found


def enclosing_block(model: nn.Module, name: str) -> str | None:
    """The outermost member of a module list that holds `name` inside it."""
    for ancestor in ancestors(name):
        if isinstance(model.get_submodule(ancestor.rpartition(".")[0]), nn.ModuleList):
            return ancestor
    return None


def ancestors(name: str) -> Iterator[str]:
    """`a`, then `a.b`, for `a.b.c`."""
    return (name[:at] for at, character in enumerate(name) if character == ".")


def _role(model: nn.Module, name: str, block: str) -> str | None:
    classes = [type(model.get_submodule(parent)).__name__ for parent in ancestors(name) if len(parent) > len(block)]
    words = " ".join([block.split(".")[-2], name.removeprefix(block), *classes])
    return next((role for role, pattern in ROLES.items() if pattern.search(words)), None)
