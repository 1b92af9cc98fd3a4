"""The compiled CPU routines in c/. They keep no state, so they always see the weights as they are now.

`arguments` checks a layer's tensors and `launch` runs a routine. They are apart so that shortcut.py can skip the first.
"""

import ctypes
import functools
import importlib.util
import logging
import os
import struct
from typing import Any

import torch
from torch import Tensor

from ..errors import require_choice
from .packing import Form, Kind

logger = logging.getLogger(__name__)

INSTRUCTION_SETS = ("portable", "avx2", "avx512")
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
PLAIN = (Tensor, torch.nn.Parameter)  # A subclass, such as a fake or a sharded tensor, may have no address.
_CALL = struct.Struct("3q2P4q3P" + 2 * "2q3P")  # `Call` in c/call.h
_NO_MIXER = (0, 0, 0, 0, 0)
_FAILURES = {
    1: (ValueError, "The sparse core's mask disagrees with its values."),
    2: (ValueError, "A mixer's channel order holds an index out of range."),
    3: (MemoryError, "Out of memory in the CPU kernel."),
}


@functools.cache
def _library() -> Any:
    spec = importlib.util.find_spec(f"{__package__}._cpu")
    if spec is None:
        logger.warning(
            "structsurgeon was installed without a C compiler, so converted models run on plain torch, which is "
            "several times slower. Install gcc or clang, then install structsurgeon again."
        )
        return None
    return ctypes.CDLL(spec.origin)


@functools.cache
def _level() -> int:
    cap = os.environ.get("STRUCTSURGEON_CPU", INSTRUCTION_SETS[-1])
    require_choice("STRUCTSURGEON_CPU", cap, INSTRUCTION_SETS)
    return min(_library().best_level(), INSTRUCTION_SETS.index(cap))


def instruction_set() -> str | None:
    """The best that this processor has and STRUCTSURGEON_CPU allows, or None where nothing was compiled."""
    return INSTRUCTION_SETS[_level()] if _is_built() else None


@torch.compiler.assume_constant_result
def _is_built() -> bool:
    return _library() is not None


def supports(*tensors: Tensor | None, gradients: bool = False) -> bool:
    """Whether a routine can stand in for the reference here: plain CPU tensors, in at most float32.

    `gradients` says that the routine has a backward pass. Those routines are not traced by torch.compile.
    """
    if compiling := torch.compiler.is_compiling():
        if gradients or torch.compiler.is_exporting():
            return False
    elif torch.jit.is_tracing() or torch._C._are_functorch_transforms_active():  # Under vmap there are no addresses.
        return False
    barred = not gradients and torch.is_grad_enabled()
    for tensor in tensors:
        if tensor is not None and (
            not (compiling or type(tensor) in PLAIN)
            or not tensor.is_cpu
            or tensor.dtype not in _DTYPES
            or (barred and tensor.requires_grad)
        ):
            return False
    return _is_built()


def supports_mixer(form: Form) -> bool:
    return form.order is None or form.order.shape[-1] == 2


def _address(tensor: Tensor, dtype: torch.dtype, shape: tuple[int, ...], alive: list[Tensor]) -> int:
    """Checks the shape. A converted copy stays in `alive` until the routine has run."""
    if tensor.shape != shape or not tensor.is_cpu:
        raise ValueError(f"The kernel needs a {shape} CPU tensor here, not {tuple(tensor.shape)} on {tensor.device}.")
    if tensor.dtype is not dtype or not tensor.is_contiguous():
        alive.append(tensor := tensor.to(dtype).contiguous())
    return tensor.data_ptr()


def _mixer(form: Form | None, width: int, alive: list[Tensor]) -> tuple[int, ...]:
    if form is None:
        return _NO_MIXER
    order, coefficients, kind = form
    depth = coefficients.shape[0]
    if kind >= Kind.LOWER_SERIES:
        return kind, depth, 0, _address(coefficients, torch.float32, (depth, 4), alive), 0
    assert order is not None
    at = _address(order, torch.uint8, (depth, width, 2), alive)
    return kind, depth, at, _address(coefficients, torch.float32, (depth, width - 1), alive), 0


def arguments(
    inputs: int,
    outputs: int,
    in_mixer: Form | None = None,
    core: tuple[Tensor, Tensor] | None = None,
    out_mixer: Form | None = None,
    bias: Tensor | None = None,
    *,
    alive: list[Tensor],
) -> tuple[int, ...]:
    """The fields of a call that describe a layer's weights."""
    kept = narrow = values_at = mask_at = 0
    bias_at = 0 if bias is None else _address(bias, torch.float32, (outputs,), alive)
    if core is not None:
        values, mask = core
        kept, narrow = values.numel(), values.dtype is torch.bfloat16
        values_at = _address(values, torch.bfloat16 if narrow else torch.float32, (kept,), alive)
        mask_at = _address(mask, torch.uint8, (outputs, (inputs + 7) // 8), alive)
    mixers = (*_mixer(in_mixer, inputs, alive), *_mixer(out_mixer, outputs, alive))
    return inputs, outputs, kept, narrow, bias_at, values_at, mask_at, *mixers


def launch(routine: str, x: Tensor | None, y: Tensor, weights: tuple[int, ...], extra: Any = None) -> None:
    """`x` and `y` are contiguous float32, and `weights` comes from `arguments`."""
    if x is not None and not x.is_cpu:
        raise ValueError(f"The kernel needs a CPU tensor here, not one on {x.device}.")
    tokens, x_at = (0, 0) if x is None else (x.numel() // weights[0], x.data_ptr())
    call = _CALL.pack(tokens, torch.get_num_threads(), _level(), x_at, y.data_ptr(), *weights)
    if status := getattr(_library(), routine)(call, extra):
        error, message = _FAILURES[status]
        raise error(message)


def _run(routine: str, x: Tensor | None, y: Tensor, *layer: Any, extra: Any = None) -> None:
    alive: list[Tensor] = []
    launch(routine, None if x is None else x.float().contiguous(), y, arguments(*layer, alive=alive), extra)


def structured_linear(
    x: Tensor,
    in_mixer: Form | None = None,
    core: tuple[Tensor, Tensor] | None = None,
    out_mixer: Form | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """`out_mixer(core(in_mixer(x))) + bias` in one call, with no backward pass. `core` is (values, packed mask)."""
    if torch.compiler.is_compiling():
        absent = (None, None, 0)
        return _operator(x, *(in_mixer or absent), *(core or (None, None)), *(out_mixer or absent), bias)
    *leading, inputs = x.shape
    outputs = inputs if core is None else core[1].shape[0]
    y = x.new_empty((*leading, outputs), dtype=torch.float32)
    _run("structured_linear", x, y, inputs, outputs, in_mixer, core, out_mixer, bias)
    return y if x.dtype is torch.float32 else y.to(x.dtype)


@torch.library.custom_op("structsurgeon::structured_linear", mutates_args=(), device_types="cpu")
def _operator(
    x: Tensor,
    in_order: Tensor | None,
    in_coefficients: Tensor | None,
    in_kind: int,
    values: Tensor | None,
    mask: Tensor | None,
    out_order: Tensor | None,
    out_coefficients: Tensor | None,
    out_kind: int,
    bias: Tensor | None,
) -> Tensor:
    """The same as one node of a compiled graph. Eager calls go round the dispatcher, which is slow for one token."""
    first = None if in_coefficients is None else Form(in_order, in_coefficients, in_kind)
    last = None if out_coefficients is None else Form(out_order, out_coefficients, out_kind)
    return structured_linear(x, first, None if values is None or mask is None else (values, mask), last, bias)


@_operator.register_fake
def _operator_shape(x: Tensor, *parts: Any) -> Tensor:
    mask = parts[4]
    return x.new_empty((*x.shape[:-1], x.shape[-1] if mask is None else mask.shape[0]))


def apply_paths(x: Tensor, form: Form) -> Tensor:
    """`reference.apply_paths`, with a backward pass that keeps only `x`, and not the input of every factor."""
    return _ApplyPaths.apply(x, *form)


def sparse_to_dense(values: Tensor, mask: Tensor, columns: int) -> Tensor:
    """`reference.sparse_to_dense`, with a backward pass."""
    return _SparseToDense.apply(values, mask, columns)


class _ApplyPaths(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, order: Tensor, coefficients: Tensor, kind: int) -> Tensor:
        ctx.save_for_backward(x, order, coefficients)
        ctx.kind = kind
        return structured_linear(x, Form(order, coefficients, kind))

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, order, coefficients = ctx.saved_tensors
        width, passed = x.shape[-1], x.new_empty(x.shape, dtype=torch.float32).copy_(gradient)
        sums = passed.new_zeros(torch.get_num_threads(), *coefficients.shape)
        form = Form(order, coefficients, ctx.kind)
        _run("paths_gradient", x, passed, width, width, form, extra=ctypes.c_void_p(sums.data_ptr()))
        return passed, None, sums.sum(0), None


class _SparseToDense(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, mask: Tensor, columns: int) -> Tensor:
        ctx.save_for_backward(mask)
        ctx.kept, dense = values.numel(), values.new_zeros(len(mask), columns, dtype=torch.float32)
        _run("move_values", None, dense, columns, len(mask), None, (values.float(), mask), extra=False)
        return dense.to(values.dtype)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (mask,), values = ctx.saved_tensors, gradient.new_empty(ctx.kept, dtype=torch.float32)
        _run("move_values", gradient, values, gradient.shape[1], len(mask), None, (values, mask), extra=True)
        return values, None, None
