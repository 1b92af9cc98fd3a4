"""The compiled CPU product of cpu.c. It keeps no state, so it always sees the weights as they are now."""

import ctypes
import functools
import importlib.util
import logging
from collections.abc import Callable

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
def _kernel() -> Callable[..., int] | None:
    spec = importlib.util.find_spec(f"{__package__}._cpu")
    if spec is None:
        logger.warning(
            "structsurgeon was installed without a C compiler, so converted models run on plain torch, which is "
            "several times slower. Install gcc or clang, then install structsurgeon again."
        )
        return None
    return ctypes.CDLL(spec.origin).structured_linear


def serves(x: Tensor, *weights: Tensor | None) -> bool:
    """Whether the kernel can stand in for the reference here: plain CPU inference, in at most float32."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or torch.is_autocast_enabled("cpu"):
        return False
    differentiating = torch.is_grad_enabled()
    for tensor in (x, *weights):
        if tensor is not None and (
            not tensor.is_cpu or tensor.dtype not in _DTYPES or (differentiating and tensor.requires_grad)
        ):
            return False
    return _kernel() is not None


def serves_paths(x: Tensor, paths: Paths) -> bool:
    return paths.order.shape[-1] == 2 and serves(x, paths.coefficients)


def structured_linear(
    x: Tensor,
    in_paths: Paths | None = None,
    core: tuple[Tensor, Tensor] | None = None,
    out_paths: Paths | None = None,
    bias: Tensor | None = None,
    *,
    portable: bool = False,
) -> Tensor:
    """`out_paths(core(in_paths(x))) + bias` in one call, for tensors that `serves` accepts.

    `core` is a sparse core's (values, packed mask). `portable` runs the code for processors without AVX2.
    """
    alive = []  # Converted copies must outlive the call.

    def address(tensor: Tensor, dtype: torch.dtype, *shape: int) -> int:
        if tensor.shape != shape:
            raise ValueError(f"Input of shape {tuple(x.shape)} needs a {shape} tensor, not {tuple(tensor.shape)}.")
        if tensor.dtype != dtype or not tensor.is_contiguous():
            tensor = tensor.to(dtype).contiguous()
            alive.append(tensor)
        return tensor.data_ptr()

    def describe(paths: Paths, width: int) -> _Paths:
        depth = paths.order.shape[0]
        order = address(paths.order, torch.uint8, depth, width, 2)
        return _Paths(depth, paths.solve, order, address(paths.coefficients, torch.float32, depth, width - 1))

    inputs = x.shape[-1]
    outputs = inputs if core is None else core[1].shape[0]
    y = torch.empty(*x.shape[:-1], outputs, dtype=torch.float32, device="cpu")
    call = _Call(x.numel() // inputs, inputs, outputs, 0, torch.get_num_threads(), portable)
    call.x, call.y = address(x, torch.float32, *x.shape), y.data_ptr()
    if core is not None:
        call.kept = core[0].numel()
        call.values = address(core[0], torch.float32, call.kept)
        call.mask = address(core[1], torch.uint8, outputs, (inputs + 7) // 8)
    if in_paths is not None:
        call.in_paths = describe(in_paths, inputs)
    if out_paths is not None:
        call.out_paths = describe(out_paths, outputs)
    if bias is not None:
        call.bias = address(bias, torch.float32, outputs)
    kernel = _kernel()
    assert kernel is not None
    if status := kernel(ctypes.byref(call)):
        error, message = _FAILURES[status]
        raise error(message)
    return y.to(x.dtype)
