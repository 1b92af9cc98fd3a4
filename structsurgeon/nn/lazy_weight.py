"""A structured layer's weight, for the parents that read it. A write would be lost, so it raises."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import UserError
from ..integrations.pytorch import is_traced, tree_leaves, tree_map_only
from ..integrations.transformers import initialized

READ_ONLY = (
    "A converted layer computes its weight, so that cannot be changed. Change the original before you convert it, "
    "leave the layer out with --exclude, or start from `structsurgeon export`. `weight.clone()` is a copy of your own."
)
_IN_PLACE = re.compile(
    r"(?!requires_grad_|share_memory_).*[^_]_|__(setitem|i(add|sub|mul|truediv|floordiv|div|mod|pow))__"
)
_drops_writes = ContextVar("drops_writes", default=False)


@contextmanager
def dropping_writes() -> Iterator[None]:
    """For a model's initializers, which run on loading and take every layer for a new one."""
    token = _drops_writes.set(True)
    try:
        yield
    finally:
        _drops_writes.reset(token)


@initialized
class ReadOnly(Tensor):
    """A tensor that would share a dense weight's memory, such as its `data` or one of its rows."""

    def _plain(self) -> Tensor:
        return self.as_subclass(Tensor)

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(isinstance(each, ReadOnly) for each in tree_leaves(_written(func, args, kwargs))):
            if _drops_writes.get():
                return next(iter((*args, *kwargs.values())))
            raise UserError(READ_ONLY)
        read = list[Tensor]()

        def unwrap(tensor: ReadOnly) -> Tensor:
            read.append(tensor._plain())
            return read[-1]

        def protect(tensor: Tensor) -> Tensor:
            shares = tensor.layout is torch.strided and any(
                tensor.untyped_storage() is each.untyped_storage() for each in read
            )
            return tensor.as_subclass(ReadOnly) if shares else tensor

        plain_args, plain_kwargs = tree_map_only(ReadOnly, unwrap, (args, kwargs))
        result = func(*plain_args, **plain_kwargs)
        if func in (Tensor.numpy, Tensor.__array__):
            result.flags.writeable = False
        return result if _is_in_a_graph() else tree_map_only(Tensor, protect, result)


class LazyWeight(ReadOnly):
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
        return cls.standing_for(layer, shape[::-1] if layer.transposed else shape, next(layer.core.parameters()))

    @classmethod
    def standing_for(cls, layer: Any, shape: tuple[int, ...], like: Tensor) -> Any:
        """`like` may be sharded, and its `new_empty` would be too."""
        weight = torch.empty((), dtype=like.dtype, device=like.device).expand(shape).as_subclass(cls)
        weight.layer = layer
        return weight

    def data_ptr(self) -> int:
        """What tells whether two weights are tied: PEFT compares these after a merge."""
        return next(self.layer.parameters()).data_ptr()

    def _plain(self) -> Tensor:
        dense = self.layer.to_dense()
        return (dense.T if self.layer.transposed else dense).contiguous()  # So the same operations copy it.

    def _parameters(self) -> list[Tensor]:
        return [each for each in self.layer.parameters() if each is not self.layer.bias]

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in cls._FREE:
            return super(ReadOnly, cls).__torch_function__(func, types, args, kwargs)
        if func == _GET_TRAINED:
            return any(each.requires_grad for each in args[0]._parameters())
        if func in (_SET_TRAINED, Tensor.requires_grad_):
            for parameter in args[0]._parameters():
                parameter.requires_grad_(*args[1:], **(kwargs or {}))
            return args[0]
        layer: Any = next((each.layer for each in args[:2] if isinstance(each, cls)), None)
        if hasattr(layer, "lookup"):  # An embedding is never built for the sake of some rows.
            if func is nn.functional.embedding:
                return layer.lookup(args[0])
            if func is Tensor.__getitem__ and (isinstance(args[1], int | slice) or type(args[1]) is Tensor):
                rows = layer.lookup(torch.arange(layer.out_features, device=args[0].device)[args[1]])
                is_copy = isinstance(args[1], Tensor) and args[1].ndim > 0
                return rows if is_copy or _is_in_a_graph() else rows.as_subclass(ReadOnly)
        return super().__torch_function__(func, types, args, kwargs)


class ComputedWeight(nn.Module):
    """A module whose `weight` is a `LazyWeight`."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "weight":
            super().__setattr__(name, value)
        elif getattr(value, "layer", None) is not getattr(
            self.weight, "layer", self
        ):  # PEFT assigns a layer its own weight.
            raise UserError(READ_ONLY)


_GET_TRAINED, _SET_TRAINED = (getattr(Tensor.requires_grad, name) for name in ("__get__", "__set__"))
_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]


def _written(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """The arguments that this call writes into. `nn.init` passes its tensor by name."""
    name = getattr(func, "__name__", "").partition(".")[0]
    if func == _SET_DATA or kwargs.get("inplace") or _IN_PLACE.fullmatch(name):
        return args[0] if args else kwargs.get("tensor")
    return kwargs.get("out")


def _is_in_a_graph() -> bool:
    """There a tensor has no memory to compare."""
    return torch.compiler.is_compiling() or is_traced()
