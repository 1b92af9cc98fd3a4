"""The compiled CPU routines in c/. They keep no state, so they always see the weights as they are now.

Under torch.compile they are the operators of operators.py.
`arguments` checks a layer's tensors and `launch` runs a routine. They are apart so that shortcut.py can skip the first.
"""

import ctypes
import functools
import importlib.util
import logging
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from ...errors import require_choice
from ...formats.grouped import GROUP, Grouped
from ..packing import Form, Kind
from ..tracing import is_exporting

logger = logging.getLogger(__name__)

CoreForm = tuple[Tensor, Tensor] | Grouped  # The first is a sparse core's values and packed mask.

INSTRUCTION_SETS = ("portable", "avx2", "avx512", "avx512-vnni", "neon")
ACTIVATIONS = ("int8", "float")
TYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
PLAIN = (Tensor, torch.nn.Parameter)  # A subclass, such as a fake or a sharded tensor, may have no address.
# `Call` in c/call.h: what changes from call to call, then the sizes, bias, two mixers, sparse core and low-bit core.
_HEAD = struct.Struct("5q2P")
_LAYER = struct.Struct("3qPq" + 2 * "2q2PqP" + "2q2Pq" + "2q4PPqPq")
_NO_MIXER: tuple[int, ...] = (0,) * 6
_NO_SPARSE: tuple[int, ...] = (0,) * 5
_NO_LOW_BIT: tuple[int, ...] = (0,) * 10
_FAILURES = {
    1: (ValueError, "The sparse core's mask disagrees with its values."),
    2: (ValueError, "A mixer's channel order holds an index out of range."),
    3: (MemoryError, "Out of memory in the CPU kernel."),
    4: (ValueError, "The low-bit core's widths are unknown, or disagree with its codes."),
    5: (ValueError, "The low-bit core's outlier positions do not rise within its weights."),
    6: (IndexError, "A row of the low-bit core was asked for that it does not have."),
}
_FAKE_MODE = torch._C._TorchDispatchModeKey.FAKE
_chosen_activations: ContextVar[str | None] = ContextVar("activations", default=None)


@functools.cache
def _library() -> Any:
    spec = importlib.util.find_spec(f"{__package__}._library")
    try:
        if spec is not None:
            return ctypes.CDLL(spec.origin)
        cause = "were not built: there was no C compiler, or it failed"
    except OSError as error:
        cause = f"cannot be loaded: {error}"
    logger.warning(
        "structsurgeon's kernels %s. So converted models run on plain torch, which is several times slower. Install "
        "gcc or clang, then install structsurgeon again; `pip install -v` shows the compiler's errors.",
        cause,
    )
    return None


@functools.cache
def _level() -> int:
    cap = os.environ.get("STRUCTSURGEON_CPU", INSTRUCTION_SETS[-1])
    require_choice("STRUCTSURGEON_CPU", cap, INSTRUCTION_SETS)
    return max(filter(_library().supports, range(INSTRUCTION_SETS.index(cap) + 1)))


@functools.cache
def _is_intel() -> bool:
    return bool(_library().is_intel())


@functools.cache
def _default_activations() -> str:
    kind = os.environ.get("STRUCTSURGEON_ACTIVATIONS", ACTIVATIONS[0])
    require_choice("STRUCTSURGEON_ACTIVATIONS", kind, ACTIVATIONS)
    return kind


@contextmanager
def activations(kind: str) -> Iterator[None]:
    """Within this, and in this thread, low-bit cores round their inputs to "int8" or keep them in "float"."""
    require_choice("activations", kind, ACTIVATIONS)
    before = _chosen_activations.set(kind)
    try:
        yield
    finally:
        _chosen_activations.reset(before)


def instruction_set() -> str | None:
    """The best that this processor has and STRUCTSURGEON_CPU allows, or None where nothing was compiled."""
    return INSTRUCTION_SETS[_level()] if _is_built() else None


@torch.compiler.assume_constant_result
def _is_built() -> bool:
    return _library() is not None


def is_traced() -> bool:
    """Whether torch.export, torch.jit, fake tensors or a transform such as vmap is at work. Those need plain torch."""
    if torch.compiler.is_compiling():
        return is_exporting()
    faked = torch._C._get_dispatch_mode(_FAKE_MODE) is not None
    return faked or torch._C._is_tracing() or torch._C._are_functorch_transforms_active()


def supports(*tensors: Tensor | None, gradients: bool = False) -> bool:
    """Whether a routine can stand in for the reference here: plain CPU tensors, in at most float32.

    `gradients` says that the routine has a backward pass. Those routines are not traced by torch.compile.
    """
    compiling = torch.compiler.is_compiling()
    if is_traced() or (compiling and gradients):
        return False
    barred = not gradients and torch.is_grad_enabled()
    for tensor in tensors:
        if tensor is not None and (
            not (compiling or type(tensor) in PLAIN)
            or not tensor.is_cpu
            or tensor.dtype not in TYPES
            or (barred and tensor.requires_grad)
        ):
            return False
    return _is_built()


def floats_of(core: CoreForm) -> tuple[Tensor, ...]:
    """The tensors of a core that `supports` must see."""
    return (core.column_scales, core.outlier_values) if isinstance(core, Grouped) else core[:1]


def rows_of(core: CoreForm) -> int:
    return core[1].shape[0]


def supports_mixer(form: Form) -> bool:
    return form.order is None or form.order.shape[-1] == 2


def _address(tensor: Tensor, dtype: torch.dtype, shape: tuple[int, ...], alive: list[Tensor]) -> int:
    """Checks the shape. A converted copy stays in `alive` until the routine has run."""
    if tensor.shape != shape or not tensor.is_cpu:
        raise ValueError(f"The kernel needs a {shape} CPU tensor here, not {tuple(tensor.shape)} on {tensor.device}.")
    if tensor.dtype is not dtype or not tensor.is_contiguous():
        alive.append(tensor := tensor.to(dtype).contiguous())
    return tensor.data_ptr()


def _floats(tensor: Tensor, shape: tuple[int, ...], alive: list[Tensor]) -> tuple[int, int]:
    dtype = tensor.dtype if tensor.dtype in TYPES else torch.float32
    return _address(tensor, dtype, shape, alive), TYPES[dtype]


def _mixer(form: Form | None, width: int, alive: list[Tensor]) -> tuple[int, ...]:
    if form is None:
        return _NO_MIXER
    order, coefficients, kind = form
    depth = coefficients.shape[0]
    if kind >= Kind.LOWER_SERIES:
        return kind, depth, 0, *_floats(coefficients, (depth, 4), alive), 0
    assert order is not None
    at = _address(order, torch.uint8, (depth, width, 2), alive)
    return kind, depth, at, *_floats(coefficients, (depth, width - 1), alive), 0


def _sparse(values: Tensor, mask: Tensor, inputs: int, outputs: int, alive: list[Tensor]) -> tuple[int, ...]:
    kept, narrow = values.numel(), values.dtype is torch.bfloat16
    values_at = _address(values, torch.bfloat16 if narrow else torch.float32, (kept,), alive)
    mask_at = _address(mask, torch.uint8, (outputs, (inputs + 7) // 8), alive)
    return kept, narrow, values_at, mask_at, _unpack_from(kept / max(inputs * outputs, 1))


def _unpack_from(density: float) -> int:
    """The tokens from which a sparse core is unpacked, a panel at a time, for a dense product.

    The packed product needs a load for each multiply-add, so it wins only below some density. That is lowest on Intel.
    """
    return 128 if density > (0.5 if _is_intel() else 0.7) else 2**62


def _low_bit(form: Grouped, inputs: int, outputs: int, alive: list[Tensor]) -> tuple[int, ...]:
    length, outliers = form.codes.numel(), form.outlier_positions.numel()
    return (
        length,
        outliers,
        _address(form.codes, torch.uint8, (length,), alive),
        _address(form.widths, torch.uint8, (outputs,), alive),
        _address(form.scales, torch.uint8, (outputs, (inputs + GROUP - 1) // GROUP), alive),
        _address(form.outlier_positions, torch.int32, (outliers,), alive),
        *_floats(form.column_scales, (inputs,), alive),
        *_floats(form.outlier_values, (outliers,), alive),
    )


def arguments(
    inputs: int,
    outputs: int,
    in_mixer: Form | None = None,
    core: CoreForm | None = None,
    out_mixer: Form | None = None,
    bias: Tensor | None = None,
    *,
    alive: list[Tensor],
) -> bytes:
    """The fields of a call that describe a layer's weights."""
    if inputs < 1:
        raise ValueError("The kernel needs at least one input channel.")
    if core is None:
        kind, cores = 0, (*_NO_SPARSE, *_NO_LOW_BIT)
    elif isinstance(core, Grouped):
        kind, cores = 2, (*_NO_SPARSE, *_low_bit(core, inputs, outputs, alive))
    else:
        kind, cores = 1, (*_sparse(*core, inputs, outputs, alive), *_NO_LOW_BIT)
    biases = (0, 0) if bias is None else _floats(bias, (outputs,), alive)
    mixers = (*_mixer(in_mixer, inputs, alive), *_mixer(out_mixer, outputs, alive))
    return _LAYER.pack(inputs, outputs, kind, *biases, *mixers, *cores)


def launch(routine: str, tokens: int, x_at: int, y: Tensor, weights: bytes, extra: Any = None) -> None:
    """x and `y` are contiguous and on the CPU, and `weights` comes from `arguments`."""
    rounded = (_chosen_activations.get() or _default_activations()) == "int8"
    head = _HEAD.pack(tokens, torch.get_num_threads(), _level(), rounded, TYPES[y.dtype], x_at, y.data_ptr())
    if status := getattr(_library(), routine)(head + weights, extra):
        error, message = _FAILURES[status]
        raise error(message)


def _run(routine: str, x: Tensor | None, y: Tensor, inputs: int, *layer: Any, extra: Any = None) -> None:
    alive: list[Tensor] = []
    weights = arguments(inputs, *layer, alive=alive)
    tokens, x_at = (0, 0) if x is None else (x.numel() // inputs, _address(x, y.dtype, x.shape, alive))
    launch(routine, tokens, x_at, y, weights, extra)


def structured_linear(
    x: Tensor,
    in_mixer: Form | None = None,
    core: CoreForm | None = None,
    out_mixer: Form | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """`out_mixer(core(in_mixer(x))) + bias` in one call, with no backward pass."""
    if torch.compiler.is_compiling():
        absent = (None, None, 0)
        parts = list(core or ()), *(in_mixer or absent), *(out_mixer or absent), bias
        return torch.ops.structsurgeon.structured_linear(x, *parts)
    *leading, inputs = x.shape
    outputs = inputs if core is None else rows_of(core)
    y = x.new_empty((*leading, outputs), dtype=x.dtype if x.dtype in TYPES else torch.float32)
    _run("structured_linear", x, y, inputs, outputs, in_mixer, core, out_mixer, bias)
    return y if x.dtype is y.dtype else y.to(x.dtype)


def decode_rows(form: Grouped, rows: Tensor) -> Tensor:
    """`low_bit.decode_rows`, with no backward pass."""
    if torch.compiler.is_compiling():
        return torch.ops.structsurgeon.decode_rows(list(form), rows)
    alive: list[Tensor] = []
    (outputs, inputs), count = form.shape, rows.numel()
    weights, y = arguments(inputs, outputs, core=form, alive=alive), form.column_scales.new_empty((count, inputs))
    launch("decode_rows", count, _address(rows, torch.int64, (count,), alive), y, weights)
    return y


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
