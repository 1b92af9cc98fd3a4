"""When the GPU kernels stand in for plain torch, and the ways into them.

Triton is imported only when a kernel runs, since it comes with torch's CUDA builds alone. Under torch.compile each
kernel is one custom operator. Eager calls go round the dispatcher, which is slow for one token.
"""

import importlib.util
import logging
import math
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..integrations.pytorch import is_traced, writes
from .cpu.library import PLAIN, TYPES
from .packing import CoreForm, Form, Kind

logger = logging.getLogger(__name__)

DEVICE = "cuda"
HAS_TRITON = importlib.util.find_spec("triton") is not None
_WIDEST = 2**14  # A program holds one whole token.
_TOLERANCE = 0.02  # of the result's norm: five roundings to bfloat16
_compressed: Any = WeakIdKeyDictionary()
_verdicts: dict[tuple[Any, ...], bool] = {}  # by the kernel's name and what it is compiled for


@torch.compiler.assume_constant_result
def _setting() -> str | None:
    return os.environ.get("STRUCTSURGEON_GPU_KERNELS") if HAS_TRITON else "0"


@torch.compiler.assume_constant_result
def _has_passed(name: str) -> bool:
    return {verdict for key, verdict in _verdicts.items() if key[0] == name} == {True}


def checked(name: str, x: Tensor, size: int, kernel: Callable[[], Tensor], plain: Callable[[], Tensor]) -> Tensor:
    """The kernel's result if it matched plain torch's when it first met such an input, and else plain torch's.

    `size` tells apart the layers that take one input. A compiled graph goes by the calls before it.
    """
    if _setting() == "1":
        return kernel()
    if torch.compiler.is_compiling():
        return kernel() if _has_passed(name) else plain()
    key = name, size, x.device, x.dtype, x.shape[-1] if x.is_floating_point() else 0, x.numel().bit_length()
    if key in _verdicts:
        return kernel() if _verdicts[key] else plain()
    expected = plain()
    if not 0 < (norm := float(_sample(expected).norm())) < math.inf:  # Such an input shows nothing.
        return expected
    try:
        difference = float((_sample(found := kernel()) - _sample(expected)).norm()) / norm
        cause = None if difference <= _TOLERANCE else f"differs from plain torch by {difference:.1%}"
    except torch.OutOfMemoryError:
        return expected
    except Exception as failure:  # Triton raises many kinds, from its compiler and from the driver.
        cause = f"cannot run: {failure}"
    if cause:
        logger.warning("The GPU kernel for the %s %s. Plain torch takes its place, which is slower.", name, cause)
    _verdicts[key] = not cause
    return expected if cause else found


def _sample(result: Tensor) -> Tensor:
    """Logits are too large to copy. The step is odd, so it meets every place in a tile."""
    return result.flatten()[:: result.numel() // 2**20 | 1].float()


def supports(*tensors: Tensor | None) -> bool:
    """For inference on a GPU, in at most float32. An exported or traced graph holds plain torch only."""
    if is_traced():
        return False
    compiling = torch.compiler.is_compiling()
    for tensor in tensors:
        if tensor is not None and (
            tensor.device.type != DEVICE
            or (tensor.is_floating_point() and tensor.dtype not in TYPES)
            or (tensor.requires_grad and torch.is_grad_enabled())
            or not (compiling or type(tensor) in PLAIN)
        ):
            return False
    return _setting() != "0"


def supports_mixer(form: Form) -> bool:
    return form.kind <= Kind.SOLVE and form.coefficients.shape[1] < _WIDEST


def apply_paths(x: Tensor, form: Form) -> Tensor:
    """`reference.apply_paths`."""
    _require_channels(x, form.coefficients.shape[1] + 1)
    return (_paths_operator if torch.compiler.is_compiling() else _paths)(x, *form)


def matmul(x: Tensor, core: CoreForm) -> Tensor:
    """`x @ W.T` in the dtype of `x`, for a core that passed its check. The activations are not quantized."""
    _require_channels(x, core.columns)
    return (_matmul_operator if torch.compiler.is_compiling() else _matmul)(x, *core)


def decode_rows(core: CoreForm, rows: Tensor) -> Tensor:
    """`W[rows]` as (*rows.shape, columns). A row out of range is NaN, since raising would have to wait for the GPU."""
    return (_rows_operator if torch.compiler.is_compiling() else _rows)(rows, *core)


def fits_tensor_cores(x: Tensor, values: Tensor, rows: int) -> bool:
    if torch.compiler.is_compiling() or not x.numel():
        return False
    return x.dtype == values.dtype != torch.float32 and rows % 64 == x.shape[-1] % 64 == 0


def two_four_matmul(x: Tensor, values: Tensor, to_dense: Callable[[], Tensor]) -> Tensor:
    """torch's semi-structured matmul. Its compressed copy of the core is made again whenever `values` change."""
    stamp = values.data_ptr(), values.dtype, writes(values)
    if _compressed.get(values, (None,))[0] != stamp:
        _compressed[values] = stamp, torch.sparse.to_sparse_semi_structured(to_dense().detach())
    weight = _compressed[values][1]
    return torch.nn.functional.linear(x.reshape(-1, x.shape[-1]), weight).reshape(*x.shape[:-1], weight.shape[0])


def _require_channels(x: Tensor, channels: int) -> None:
    if x.shape[-1] != channels:
        raise ValueError(f"This takes {channels} channels, but its input has {x.shape[-1]}.")


def _kernels(name: str) -> Any:
    return importlib.import_module(f".triton.{name}", __package__)


def _paths(x: Tensor, order: Tensor | None, coefficients: Tensor, kind: int) -> Tensor:
    return _kernels("mixers").apply_paths(x, Form(order, coefficients, kind))


def _matmul(x: Tensor, kind: str, rows: int, columns: int, tensors: list[Tensor], flags: int) -> Tensor:
    if not x.shape[:-1].numel():
        return x.new_empty(*x.shape[:-1], rows)
    return _kernels(kind).matmul(x, CoreForm(kind, rows, columns, tensors, flags))


def _rows(picks: Tensor, kind: str, rows: int, columns: int, tensors: list[Tensor], flags: int) -> Tensor:
    return _kernels(kind).look_up(CoreForm(kind, rows, columns, tensors, flags), picks)


def _operator(function: Callable[..., Tensor], result: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """`result` gives an empty tensor like the function's."""
    operator = torch.library.custom_op(f"structsurgeon::gpu{function.__name__}", function, mutates_args=())
    operator.register_fake(result)
    return operator


_paths_operator = _operator(_paths, lambda x, *_: x.new_empty(x.shape))
_matmul_operator = _operator(_matmul, lambda x, kind, rows, *_: x.new_empty(*x.shape[:-1], rows))
_rows_operator = _operator(_rows, lambda picks, *core: CoreForm(*core).empty_rows(picks))
