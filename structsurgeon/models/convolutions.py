"""A convolution as one matrix, which multiplies each patch of the input."""

import dataclasses
from typing import Any, Self

import torch
from torch import Tensor, nn

from ..integrations.modules import convolves_alike, margins
from ..nn.lazy_weight import ComputedWeight, LazyWeight
from ..nn.linear import StructuredLinear
from .lowered import DenseMatmul, Lowered
from .slots import CONVOLUTIONS, TIED, Slot

AnyConvolution = nn.Conv1d | nn.Conv2d | nn.Conv3d
_CLASSES = {1: nn.Conv1d, 2: nn.Conv2d, 3: nn.Conv3d}
_SETTINGS = ("in_channels", "out_channels", "kernel_size", "stride", "padding", "dilation", "groups", "padding_mode")


class LoweredConvolution(Lowered, ComputedWeight):
    """(batch, in_channels, *size) -> (batch, out_channels, *size'). It keeps the settings, which parents read.

    The columns of `linear` run over the kernel's places, and within each over the channels.
    """

    in_channels: int
    out_channels: int
    kernel_size: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    padding_mode: str

    def __init__(self, convolution: Any, linear: Any = None) -> None:
        super().__init__()
        vars(self).update({name: getattr(convolution, name) for name in _SETTINGS})
        self.margins = margins(convolution)
        self.linear = linear or DenseMatmul(_as_matrix(convolution.weight), convolution.bias)

    def forward(self, input: Tensor) -> Tensor:
        axes = len(self.kernel_size)
        if input.ndim == axes + 1:
            return self.forward(input[None])[0]
        y = self.linear(self._patches(input)).movedim(-1, 1)
        # As in torch, the channels lie last in memory only if the input's do: a parent may take a view.
        return y if axes > 1 and input.stride(1) == 1 < self.in_channels else y.contiguous()

    def _patches(self, x: Tensor) -> Tensor:
        """(batch, *size', columns)"""
        if any(self.margins):
            x = nn.functional.pad(x, self.margins, "constant" if self.padding_mode == "zeros" else self.padding_mode)
        x, axes = x.movedim(1, -1).contiguous(), len(self.kernel_size)  # Each place of a patch is one run in memory.
        for axis, (size, stride, step) in enumerate(zip(self.kernel_size, self.stride, self.dilation, strict=True), 1):
            x = x.unfold(axis, step * (size - 1) + 1, stride)[..., ::step]
        return x.movedim(axes + 1, -1).flatten(axes + 1).contiguous()  # Or torch multiplies row by row.

    @property
    def weight(self) -> Tensor:
        """As the convolution held it, for parents that read it."""
        return self.kernel() if torch.compiler.is_exporting() else _LazyKernel(self)

    @property
    def bias(self) -> Tensor | None:
        return self.linear.bias

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "bias":
            self.linear.bias = value
        else:
            super().__setattr__(name, value)

    def kernel(self) -> Tensor:
        """(out_channels, in_channels, *kernel_size)"""
        kernel = self.linear.weight.unflatten(1, (*self.kernel_size, self.in_channels)).movedim(-1, 1)
        return kernel.clone(memory_format=torch.contiguous_format)

    def guards(self) -> dict[str, tuple[int, ...]]:
        return {"weight": (0, 0)}

    def dense(self) -> nn.Module:
        settings = {name: getattr(self, name) for name in _SETTINGS}
        convolution = _CLASSES[len(self.kernel_size)](**settings, device="meta")
        convolution.weight, convolution.bias = nn.Parameter(self.kernel()), self.linear.bias
        return convolution


class _LazyKernel(LazyWeight):
    def __new__(cls, layer: LoweredConvolution) -> Self:
        shape, matrix = (layer.out_channels, layer.in_channels, *layer.kernel_size), layer.linear.weight
        return cls.standing_for(layer, shape, matrix)

    def _plain(self) -> Tensor:
        return self.layer.kernel()


@dataclasses.dataclass(frozen=True)
class Convolution(Slot):
    """A Conv1d, Conv2d or Conv3d."""

    module: AnyConvolution
    tied: bool
    word = CONVOLUTIONS
    slides = True

    @property
    def weight(self) -> Tensor:
        return _as_matrix(self.module.weight.detach())

    @property
    def bias(self) -> Tensor | None:
        return None if self.module.bias is None else self.module.bias.detach()

    @property
    def matmul_module(self) -> str:
        return f"{self.name}.linear"

    @property
    def lowered(self) -> str:
        return self.name

    def why_unfit(self) -> str | None:
        return TIED if self.tied else why_not_lowered(self.module)

    def why_not_kept(self, *, named: bool) -> str | None:
        if reason := self.why_unfit():
            return reason
        if max(self.module.kernel_size) > 1:
            return "a convolution larger than 1 x 1, which only --bits and --size convert"
        return None if named else f"a 1 x 1 convolution, which --bits, --size or --targets {CONVOLUTIONS} converts"

    def replacements(self, layer: StructuredLinear) -> dict[str, nn.Module]:
        return {self.name: LoweredConvolution(self.module, layer)}


def why_not_lowered(convolution: AnyConvolution) -> str | None:
    own, plain = type(convolution), _CLASSES[len(convolution.kernel_size)]
    if convolution.groups > 1:
        return "a grouped or depthwise convolution"
    if convolves_alike(own, plain) and convolution.state_dict().keys() <= {"weight", "bias"}:
        return None
    return f"{own.__name__} does more than a convolution does"


def _as_matrix(kernel: Tensor) -> Tensor:
    return kernel.movedim(1, -1).flatten(1)
