"""The layer that replaces a Linear."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from .cores.base import Core
from .errors import UserError
from .kernels import cpu
from .kernels.packing import Paths
from .mixers.base import Mixer


class StructuredLinear(nn.Module):
    """y = out_mixer(core(in_mixer(x))) + bias, from (..., in_features) to (..., out_features).

    `transposed` says that the replaced layer kept its weight as (in, out), as GPT-2's Conv1D does.
    """

    def __init__(
        self,
        core: Core,
        in_mixer: Mixer | None = None,
        out_mixer: Mixer | None = None,
        bias: Tensor | None = None,
        *,
        transposed: bool = False,
    ) -> None:
        super().__init__()
        self.in_features, self.out_features, self.transposed = core.in_features, core.out_features, transposed
        for mixer, width in ((in_mixer, self.in_features), (out_mixer, self.out_features)):
            if mixer is not None and mixer.width != width:
                raise UserError(f"A mixer of width {mixer.width} cannot stand beside {width} channels of a core.")
        self.in_mixer, self.core, self.out_mixer = in_mixer, core, out_mixer
        self.bias = None if bias is None else nn.Parameter(bias)

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[-1] != self.in_features:
            raise ValueError(f"This layer takes {self.in_features} channels, but its input has {x.shape[-1]}.")
        if (fused := self._fused(x)) is not None:
            return fused
        if self.in_mixer is not None:
            x = self.in_mixer(x)
        y = self.core(x)
        if self.out_mixer is not None:
            y = self.out_mixer(y)
        return y if self.bias is None else y + self.bias.to(y.dtype)

    def _fused(self, x: Tensor) -> Tensor | None:
        """The whole layer in one call of the CPU kernel, where that can serve every part."""
        packed, bias = self.core.packed(), self.bias
        if packed is None or not cpu.serves(x, packed[0], bias):
            return None
        sides: list[Paths | None] = []
        for mixer in (self.in_mixer, self.out_mixer):
            paths = None if mixer is None else mixer.paths()
            if mixer is not None and (paths is None or not cpu.serves_paths(x, paths)):
                return None
            sides.append(paths)
        return cpu.structured_linear(x, sides[0], packed, sides[1], bias)

    def to_dense(self) -> Tensor:
        """The (out_features, in_features) weight of the equivalent Linear."""
        weight = self.core.to_dense()
        if self.in_mixer is not None:
            weight = self.in_mixer.after(weight)
        return weight if self.out_mixer is None else self.out_mixer(weight.T).T

    @property
    def depths(self) -> list[int]:
        """The factors in the input mixer and in the output mixer."""
        return [0 if mixer is None else mixer.depth for mixer in (self.in_mixer, self.out_mixer)]

    @property
    def weight(self) -> Tensor:
        """The dense weight as the replaced layer held it, for parents that read it. Writing to it changes nothing."""
        return _LazyWeight(self)

    def describe(self) -> dict[str, Any]:
        parts = {"in_mixer": self.in_mixer, "core": self.core, "out_mixer": self.out_mixer}
        described = {name: None if part is None else part.describe() for name, part in parts.items()}
        return {**described, "bias": self.bias is not None, "transposed": self.transposed}

    @classmethod
    def rebuild(cls, description: dict[str, Any]) -> Self:
        """A layer of the shape that `describe` recorded, ready to take its saved tensors."""
        core = Core.rebuild(description["core"])
        in_mixer, out_mixer = (
            None if description[side] is None else Mixer.rebuild(description[side])
            for side in ("in_mixer", "out_mixer")
        )
        bias = torch.zeros(core.out_features) if description["bias"] else None
        return cls(core, in_mixer, out_mixer, bias, transposed=description["transposed"])


class _LazyWeight(Tensor):
    """Knows its shape, dtype and device, and builds the matrix only when something computes with it.

    Many model families look at `child.weight.dtype` on every call.
    """

    layer: StructuredLinear
    _is_hf_initialized = True  # Tells transformers' initialisers to pass it by.
    _FREE = frozenset(
        [getattr(Tensor, name).__get__ for name in ("dtype", "device", "shape", "ndim", "is_cuda", "is_meta")]
        + [Tensor.size, Tensor.dim, Tensor.numel, Tensor.is_floating_point]
    )

    def __new__(cls, layer: StructuredLinear) -> Self:
        shape = (layer.out_features, layer.in_features)
        stand_in = next(layer.core.parameters()).new_empty(()).expand(shape[::-1] if layer.transposed else shape)
        weight = stand_in.as_subclass(cls)
        weight.layer = layer
        return weight

    def _build(self) -> Tensor:
        dense = self.layer.to_dense()
        return dense.T if self.layer.transposed else dense

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in cls._FREE:
            return super().__torch_function__(func, types, args, kwargs)
        args, kwargs = tree_map_only(cls, cls._build, (args, kwargs or {}))
        return func(*args, **kwargs)
