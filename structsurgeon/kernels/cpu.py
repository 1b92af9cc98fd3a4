"""The compiled CPU routines of cpu.c. They keep no state, so they always see the weights as they are now."""

import ctypes
import functools
import importlib.util
import logging
from typing import Any

import torch
from torch import Tensor

from .packing import Paths

logger = logging.getLogger(__name__)

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_FAILURES = {
    1: (ValueError, "The sparse core's mask disagrees with its values."),
    2: (ValueError, "A mixer's channel order holds an index out of range."),
    3: (MemoryError, "Out of memory in the CPU kernel."),
}


class _Paths(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in ("depth", "solve")),
        *((name, ctypes.c_void_p) for name in ("order", "coefficients")),
    )


class _Call(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in ("tokens", "inputs", "outputs", "kept", "threads", "portable")),
        *((name, ctypes.c_void_p) for name in ("x", "values", "bias", "mask", "y")),
        *((name, _Paths) for name in ("in_paths", "out_paths")),
    )


@functools.cache
def _kernel() -> ctypes.CDLL | None:
    spec = importlib.util.find_spec(f"{__package__}._cpu")
    if spec is None:
        logger.warning(
            "structsurgeon was installed without a C compiler, so converted models run on plain torch, which is "
            "several times slower. Install gcc or clang, then install structsurgeon again."
        )
        return None
    return ctypes.CDLL(spec.origin)


def serves(*tensors: Tensor | None, gradients: bool = False) -> bool:
    """Whether a routine can stand in for the reference here: plain CPU tensors, in at most float32.

    `gradients` says that the routine has a backward pass.
    """
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or torch.is_autocast_enabled("cpu"):
        return False
    if torch._C._are_functorch_transforms_active():  # Under vmap and its kin, tensors have no address.
        return False
    barred = torch.is_grad_enabled() and not gradients
    for tensor in tensors:
        if tensor is not None and (
            not tensor.is_cpu or tensor.dtype not in _DTYPES or (barred and tensor.requires_grad)
        ):
            return False
    return _kernel() is not None


def serves_paths(x: Tensor, paths: Paths, *, gradients: bool = False) -> bool:
    return paths.order.shape[-1] == 2 and serves(x, paths.coefficients, gradients=gradients)


class _Arguments:
    """Checks each tensor's shape, and keeps converted copies alive until the routine has run."""

    def __init__(self, tokens: int, inputs: int, outputs: int, y: Tensor, portable: bool = False) -> None:
        self.call = _Call(tokens, inputs, outputs, 0, torch.get_num_threads(), portable, y=y.data_ptr())
        self._alive: list[Tensor] = []

    def address(self, tensor: Tensor, dtype: torch.dtype, *shape: int) -> int:
        if tensor.shape != shape:
            raise ValueError(f"The kernel needs a {shape} tensor here, not {tuple(tensor.shape)}.")
        if tensor.dtype != dtype or not tensor.is_contiguous():
            tensor = tensor.to(dtype).contiguous()
            self._alive.append(tensor)
        return tensor.data_ptr()

    def paths(self, paths: Paths, width: int) -> _Paths:
        depth = paths.order.shape[0]
        order = self.address(paths.order, torch.uint8, depth, width, 2)
        return _Paths(depth, paths.solve, order, self.address(paths.coefficients, torch.float32, depth, width - 1))

    def core(self, values: Tensor, mask: Tensor) -> None:
        call = self.call
        call.kept = values.numel()
        call.values = self.address(values, torch.float32, call.kept)
        call.mask = self.address(mask, torch.uint8, call.outputs, (call.inputs + 7) // 8)

    def run(self, routine: str, *more: Any) -> None:
        if status := getattr(_kernel(), routine)(ctypes.byref(self.call), *more):
            error, message = _FAILURES[status]
            raise error(message)


def structured_linear(
    x: Tensor,
    in_paths: Paths | None = None,
    core: tuple[Tensor, Tensor] | None = None,
    out_paths: Paths | None = None,
    bias: Tensor | None = None,
    *,
    portable: bool = False,
) -> Tensor:
    """`out_paths(core(in_paths(x))) + bias` in one call, with no backward pass.

    `core` is a sparse core's (values, packed mask). `portable` runs the code for processors without AVX2.
    """
    inputs = x.shape[-1]
    outputs = inputs if core is None else core[1].shape[0]
    y = x.new_empty(*x.shape[:-1], outputs, dtype=torch.float32)
    arguments = _Arguments(x.numel() // inputs, inputs, outputs, y, portable)
    call = arguments.call
    call.x = arguments.address(x, torch.float32, *x.shape)
    if core is not None:
        arguments.core(*core)
    if in_paths is not None:
        call.in_paths = arguments.paths(in_paths, inputs)
    if out_paths is not None:
        call.out_paths = arguments.paths(out_paths, outputs)
    if bias is not None:
        call.bias = arguments.address(bias, torch.float32, outputs)
    arguments.run("structured_linear")
    return y.to(x.dtype)


def apply_paths(x: Tensor, paths: Paths) -> Tensor:
    """`reference.apply_paths`, with a backward pass that keeps only `x`, and not the input of every factor."""
    return _ApplyPaths.apply(x, *paths)


def sparse_to_dense(values: Tensor, mask: Tensor, columns: int) -> Tensor:
    """`reference.sparse_to_dense`, with a backward pass."""
    return _SparseToDense.apply(values, mask, columns)


class _ApplyPaths(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, order: Tensor, coefficients: Tensor, solve: bool) -> Tensor:
        ctx.save_for_backward(x, order, coefficients)
        ctx.solve = solve
        return structured_linear(x, Paths(order, coefficients, solve))

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, order, coefficients = ctx.saved_tensors
        width, passed = x.shape[-1], x.new_empty(x.shape, dtype=torch.float32).copy_(gradient)
        arguments = _Arguments(x.numel() // width, width, width, passed)
        arguments.call.x = arguments.address(x, torch.float32, *x.shape)
        arguments.call.in_paths = arguments.paths(Paths(order, coefficients, ctx.solve), width)
        sums = passed.new_zeros(arguments.call.threads, *coefficients.shape)
        arguments.run("paths_gradient", ctypes.c_void_p(sums.data_ptr()))
        return passed, None, sums.sum(0), None


class _SparseToDense(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, mask: Tensor, columns: int) -> Tensor:
        ctx.save_for_backward(mask)
        ctx.kept, dense = values.numel(), values.new_zeros(len(mask), columns, dtype=torch.float32)
        arguments = _Arguments(0, columns, len(mask), dense)
        arguments.core(values, mask)
        arguments.run("move_values", False)
        return dense.to(values.dtype)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (mask,), values = ctx.saved_tensors, gradient.new_empty(ctx.kept, dtype=torch.float32)
        arguments = _Arguments(0, gradient.shape[1], len(mask), values)
        arguments.core(values, mask)
        arguments.call.x = arguments.address(gradient, torch.float32, len(mask), gradient.shape[1])
        arguments.run("move_values", True)
        return values, None, None
