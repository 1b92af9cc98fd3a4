"""See which rows an embedding reads, whatever its class does before and after."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .placement import wrapped

OnRows = Callable[[Tensor, Tensor], Tensor]
"""Takes the (...) indices and the (..., features) rows, and gives the rows that the embedding goes on with."""


def watching(lookup: nn.Embedding, on_rows: OnRows) -> AbstractContextManager[None]:
    """A forward hook would not do: subclasses compute their own indices, and scale what they find."""

    def run(module: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        with _Reads(lookup, on_rows):
            return forward(*args, **kwargs)

    return wrapped([lookup], run)


class _Reads(TorchFunctionMode):
    def __init__(self, lookup: nn.Embedding, on_rows: OnRows) -> None:
        super().__init__()
        self.lookup, self.on_rows = lookup, on_rows

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        result, weight = function(*args, **kwargs or {}), self.lookup.weight
        if function is nn.functional.embedding and args[1] is weight:
            return self.on_rows(args[0], result)
        if function is Tensor.__getitem__ and args[0] is weight and isinstance(args[1], slice | Tensor):
            return self.on_rows(torch.arange(len(weight), device=weight.device)[args[1]], result)
        return result
