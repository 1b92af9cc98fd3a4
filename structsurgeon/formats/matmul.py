"""A quantized matrix's matmul and rows, by the best way that can serve. Both have gradients, on any device."""

from typing import Any

import torch
from torch import Tensor

from ..integrations.pytorch import is_traced
from ..kernels import cpu, gpu
from ..registry import FORMATS
from .base import Format


def matmul(x: Tensor, matrix: Format) -> Tensor:
    """`x @ W.T`, from (..., columns) to (..., rows). Only on a CPU, and with no gradient, are activations quantized."""
    if x.shape[-1] != matrix.shape[1]:
        raise ValueError(f"This core takes {matrix.shape[1]} channels, but its input has {x.shape[-1]}.")
    if is_traced() and torch.onnx.is_in_onnx_export():
        return x @ matrix.decode_for_onnx().T
    if (form := matrix.kernel_form()) is None or is_traced():
        return matrix.matmul(x)
    if gpu.supports(x, *form.floats):
        return gpu.checked(f"{form.kind} matmul", x, form.rows, lambda: gpu.matmul(x, form), lambda: matrix.matmul(x))
    if cpu.supports(x, *form.floats):
        return cpu.structured_linear(x, core=form)
    return _matmul(x, matrix.kind, form.tensors)


def decode_rows(matrix: Format, rows: Tensor | None = None) -> Tensor:
    """`W[rows]` as (len(rows), columns). Rows may repeat; the default is all."""
    rows, form = matrix.every_row() if rows is None else rows, matrix.kernel_form()
    if rows.is_floating_point():
        raise TypeError(f"Rows are looked up by integers, not by {rows.dtype}.")
    if is_traced() and torch.onnx.is_in_onnx_export():
        return matrix.decode_for_onnx().index_select(0, rows)
    if form is not None and gpu.supports(rows, *form.floats):
        form.tensors[1].index_select(0, rows)  # It has an entry for each row, so this fails as torch's lookup does.
        ways = (lambda: gpu.decode_rows(form, rows)), (lambda: matrix.decode(rows.long()))
        return gpu.checked(f"{form.kind} lookup", rows, form.columns, *ways)
    if form is not None and cpu.supports(*form.floats):
        return cpu.decode_rows(form, rows)
    return matrix.decode(rows.long())


@torch.library.custom_op("structsurgeon::quantized_matmul", mutates_args=())
def _matmul(x: Tensor, kind: str, tensors: list[Tensor]) -> Tensor:
    """With float activations. Its backward pass decodes the panels again, and keeps nothing but x."""
    matrix = FORMATS[kind](*tensors)
    with torch.no_grad(), cpu.activations("float"):
        form = matrix.kernel_form()
        return cpu.structured_linear(x, core=form) if cpu.supports(x, *form.floats) else matrix.matmul(x)


@torch.library.custom_op("structsurgeon::quantized_gradients", mutates_args=())
def _gradients(gradient: Tensor, x: Tensor, kind: str, tensors: list[Tensor]) -> list[Tensor]:
    found = FORMATS[kind](*tensors).gradients(gradient.reshape(-1, gradient.shape[-1]), x.reshape(-1, x.shape[-1]))
    return [each.view(like.shape).to(like) for each, like in zip(found, _floats(x, *tensors), strict=True)]


def _floats(*tensors: Tensor) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor.is_floating_point()]


def _keep_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, ctx.kind, tensors = inputs
    ctx.save_for_backward(x, *tensors)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    x, *tensors = ctx.saved_tensors
    found = iter(_gradients(gradient, x, ctx.kind, tensors))
    return next(found), None, [next(found) if tensor.is_floating_point() else None for tensor in tensors]


_matmul.register_autograd(_backward, setup_context=_keep_inputs)
_matmul.register_fake(lambda x, kind, tensors: x.new_empty(*x.shape[:-1], FORMATS[kind](*tensors).shape[0]))
_gradients.register_fake(lambda _, x, kind, tensors: [each.new_empty(each.shape) for each in _floats(x, *tensors)])
