"""A structured layer's weight, for the parents that read it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..integrations.pytorch import tree_map_only
from ..integrations.transformers import initialized


@initialized
class LazyWeight(Tensor):
    """Knows its shape, dtype and device, and builds the matrix only when something computes with it.

    Many model families look at `child.weight.dtype` on every call.
    """

    layer: Any
    _FREE = frozenset(
        [getattr(Tensor, name).__get__ for name in ("dtype", "device", "shape", "ndim", "is_cuda", "is_meta")]
        + [Tensor.size, Tensor.dim, Tensor.numel, Tensor.is_floating_point]
    )

    def __new__(cls, layer: Any) -> Any:
        if torch.compiler.is_exporting():  # A traced tensor has no subclass, and what goes unused is dropped.
            return layer.to_dense().T if layer.transposed else layer.to_dense()
        shape = (layer.out_features, layer.in_features)
        stand_in = next(layer.core.parameters()).new_empty(()).expand(shape[::-1] if layer.transposed else shape)
        weight = stand_in.as_subclass(cls)
        weight.layer = layer
        return weight

    def data_ptr(self) -> int:
        """What tells whether two weights are tied: PEFT compares these after a merge."""
        return next(self.layer.parameters()).data_ptr()

    def _build(self) -> Tensor:
        dense = self.layer.to_dense()
        return dense.T if self.layer.transposed else dense

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in cls._FREE:
            return super().__torch_function__(func, types, args, kwargs)
        layer: Any = next((each.layer for each in args[:2] if isinstance(each, cls)), None)
        if hasattr(layer, "lookup"):  # An embedding is never built for the sake of some rows.
            if func is nn.functional.embedding:
                return layer.lookup(args[0])
            if func is Tensor.__getitem__ and (isinstance(args[1], int | slice) or type(args[1]) is Tensor):
                return layer.lookup(torch.arange(layer.out_features, device=args[0].device)[args[1]])
        args, kwargs = tree_map_only(cls, cls._build, (args, kwargs or {}))
        return func(*args, **kwargs)
