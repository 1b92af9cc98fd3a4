"""When the GPU kernels stand in for plain torch, and the ways into them.

Triton is imported only when a kernel runs, since it comes with torch's CUDA builds alone. Under torch.compile each
kernel is one custom operator. Eager calls go round the dispatcher, which is slow for one token.
"""

import functools
import importlib.util
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..formats.grouped import Grouped
from .packing import Form, Kind
from .tracing import is_exporting

DEVICE = "cuda"
_PLAIN = (Tensor, torch.nn.Parameter)  # A subclass, such as a fake or a sharded tensor, may have no address.
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_WIDEST = 2**14  # A program holds one whole token.
_compressed: Any = WeakIdKeyDictionary()


@functools.cache
def _has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


@torch.compiler.assume_constant_result
def _is_on() -> bool:
    return os.environ.get("STRUCTSURGEON_GPU_KERNELS") == "1" and _has_triton()


def supports(*tensors: Tensor | None) -> bool:
    """For inference on a GPU, in at most float32. An exported graph holds plain torch only."""
    if (compiling := torch.compiler.is_compiling()) and is_exporting():
        return False
    for tensor in tensors:
        if tensor is not None and (
            tensor.device.type != DEVICE
            or (tensor.is_floating_point() and tensor.dtype not in _DTYPES)
            or (tensor.requires_grad and torch.is_grad_enabled())
            or not (compiling or type(tensor) in _PLAIN)
        ):
            return False
    return _is_on()


def supports_mixer(form: Form) -> bool:
    return form.kind <= Kind.SOLVE and form.coefficients.shape[1] < _WIDEST


def apply_paths(x: Tensor, form: Form) -> Tensor:
    """`reference.apply_paths`."""
    _require_channels(x, form.coefficients.shape[1] + 1)
    return (_paths_operator if torch.compiler.is_compiling() else _paths)(x, *form)


def sparse_product(x: Tensor, values: Tensor, mask: Tensor) -> Tensor:
    """`x @ W.T`, for the W that `reference.sparse_to_dense` gives."""
    return (_sparse_operator if torch.compiler.is_compiling() else _sparse)(x, values, mask)


def low_bit_product(x: Tensor, form: Grouped) -> Tensor:
    """`x @ W.T` in the dtype of `x`, for a form that passed `low_bit.check`. The activations are not rounded."""
    _require_channels(x, form.shape[1])
    return (_low_bit_operator if torch.compiler.is_compiling() else _low_bit)(x, list(form))


def low_bit_rows(form: Grouped, rows: Tensor) -> Tensor:
    """`W[rows]` as (*rows.shape, columns). A row out of range is NaN, since raising would have to wait for the GPU."""
    return (_rows_operator if torch.compiler.is_compiling() else _rows)(rows, list(form))


def fits_tensor_cores(x: Tensor, values: Tensor, rows: int) -> bool:
    if torch.compiler.is_compiling() or not x.numel():
        return False
    return x.dtype == values.dtype != torch.float32 and rows % 64 == x.shape[-1] % 64 == 0


def two_four_product(x: Tensor, values: Tensor, to_dense: Callable[[], Tensor]) -> Tensor:
    """torch's semi-structured product. Its compressed copy of the core is made again whenever `values` change."""
    stamp = values.data_ptr(), values.dtype, 0 if values.is_inference() else values._version
    if _compressed.get(values, (None,))[0] != stamp:
        _compressed[values] = stamp, torch.sparse.to_sparse_semi_structured(to_dense().detach())
    weight = _compressed[values][1]
    return torch.nn.functional.linear(x.reshape(-1, x.shape[-1]), weight).reshape(*x.shape[:-1], weight.shape[0])


def _require_channels(x: Tensor, channels: int) -> None:
    if x.shape[-1] != channels:
        raise ValueError(f"This takes {channels} channels, but its input has {x.shape[-1]}.")


def _paths(x: Tensor, order: Tensor | None, coefficients: Tensor, kind: int) -> Tensor:
    from .triton import mixers as triton_mixers

    return triton_mixers.apply_paths(x, Form(order, coefficients, kind))


def _sparse(x: Tensor, values: Tensor, mask: Tensor) -> Tensor:
    from .triton import sparse as triton_sparse

    return triton_sparse.product(x, values, mask)


def _low_bit(x: Tensor, form: list[Tensor]) -> Tensor:
    from .triton import grouped as triton_low_bit

    return triton_low_bit.product(x, Grouped(*form))


def _rows(rows: Tensor, form: list[Tensor]) -> Tensor:
    from .triton import grouped as triton_low_bit

    return triton_low_bit.look_up(Grouped(*form), rows)


def _operator(function: Callable[..., Tensor], result: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """`result` gives an empty tensor like the function's."""
    operator = torch.library.custom_op(f"structsurgeon::gpu{function.__name__}", function, mutates_args=())
    operator.register_fake(result)
    return operator


_paths_operator = _operator(_paths, lambda x, *_: x.new_empty(x.shape))
_sparse_operator = _operator(_sparse, lambda x, _, mask: x.new_empty(*x.shape[:-1], mask.shape[0]))
_low_bit_operator = _operator(_low_bit, lambda x, form: x.new_empty(*x.shape[:-1], Grouped(*form).shape[0]))
_rows_operator = _operator(
    _rows, lambda rows, form: (scales := Grouped(*form).column_scales).new_empty(*rows.shape, scales.shape[0])
)
