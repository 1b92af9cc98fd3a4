"""Run a module on the CPU in float32, with its large matmuls in integers. Its weights may stay in 16 bits."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..integrations.pytorch import tree_map_only
from ..kernels import cpu
from ..kernels.cpu import dense
from .precision import HALVES

_LARGE = 2**16  # weights. A smaller matmul gains less than the Python around it costs.


def gains(module: nn.Module) -> bool:
    weights = [*module.parameters()]
    return any(each.numel() >= _LARGE for each in weights) and cpu.supports(*weights, gradients=True)


def run_quickly(module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with _Quick():
        return forward(*args, **kwargs)


class _Quick(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if function is nn.functional.linear and not kwargs and _is_large(args[1]):
            return _linear(args[0], args[1].T, *args[2:])
        if function is torch.addmm and not kwargs and _is_large(args[2]):  # Conv1D
            return _linear(args[1], args[2], args[0])
        if function is Tensor.__getitem__:  # One of many fused experts is widened alone.
            return _widened(function(*args))
        if kwargs or any(type(each) in (list, tuple) or getattr(each, "dtype", None) in HALVES for each in args):
            args, kwargs = tree_map_only(Tensor, _widened, (args, kwargs))
        return function(*args, **kwargs or {})


def _is_large(weight: Tensor) -> bool:
    return weight.ndim == 2 and weight.numel() >= _LARGE and not weight.requires_grad


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in HALVES else tensor


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    y = _Matmul.apply(_widened(x).reshape(-1, len(weight)), weight)
    return (y if bias is None else y.add_(bias)).view(*x.shape[:-1], weight.shape[1])


class _Matmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.weight = weight
        return dense.matmul(x, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return dense.matmul(gradient, ctx.weight.T), None
