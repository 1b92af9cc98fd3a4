"""A backward pass that rebuilds each input from its output, as in RevNet (Gomez et al., 2017)."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import UserError
from ..kernels.reference import widened

_MOST_DRIFT = 1e-3


class Reversible(nn.Module):
    """Apply involutions in turn, and keep only the last output for the backward pass, however many there are.

    Rounding errors in the rebuilt inputs grow with the condition number of the product, so the stack runs in
    float32 or better, and the backward pass warns if they pass one part in a thousand.
    """

    def __init__(self, *mixers: nn.Module) -> None:
        super().__init__()
        for mixer in mixers:
            if not getattr(mixer, "is_involution", False):
                raise UserError(f"Reversible takes mixers that are their own inverse, and {mixer} is not.")
        self.mixers = nn.ModuleList(mixers)

    def forward(self, x: Tensor) -> Tensor:
        return _Stack.apply(self.mixers, widened(x), *self.parameters()).to(x.dtype)


class _Stack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, mixers: nn.ModuleList, x: Tensor, *parameters: Tensor) -> Tensor:
        ctx.sample = _sample(x).clone()
        for mixer in mixers:
            x = mixer(x)
        ctx.mixers = mixers
        ctx.save_for_backward(x, *parameters)  # With the parameters, torch notices if they change before backward.
        return x

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        y = ctx.saved_tensors[0]
        totals: dict[Tensor, Tensor] = {}
        for mixer in reversed(ctx.mixers):
            y = mixer(y).requires_grad_()
            trained = [parameter for parameter in mixer.parameters() if parameter.requires_grad]
            with torch.enable_grad():
                gradient, *parts = torch.autograd.grad(mixer(y), [y, *trained], gradient)
            for parameter, part in zip(trained, parts, strict=True):
                totals[parameter] = totals.get(parameter, 0) + part
        if (_sample(y.detach()) - ctx.sample).norm() > _MOST_DRIFT * ctx.sample.norm():
            warnings.warn("Rounding has spoilt this stack's gradients. Split it, or use float64.", stacklevel=1)
        return None, gradient, *map(totals.get, ctx.mixers.parameters())


def _sample(x: Tensor) -> Tensor:
    """The last few entries, where a causal mixer's errors gather."""
    return x.flatten()[-64:]
