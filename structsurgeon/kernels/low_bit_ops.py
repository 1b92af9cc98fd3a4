"""A low-bit matrix's product and rows, by the best way that can serve. Both have gradients, on any device.

No product holds the whole weight: where the compiled one cannot serve, it goes by panels of rows.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..formats import grouped as low_bit
from ..formats.grouped import Grouped
from . import cpu

_CPU_PANEL, _DEVICE_PANEL = 2**20, 2**24  # weights


def product(x: Tensor, form: Grouped) -> Tensor:
    """`x @ W.T`, from (..., columns) to (..., rows). Only on a CPU, and with no gradient, are activations rounded."""
    if x.shape[-1] != form.shape[1]:
        raise ValueError(f"This core takes {form.shape[1]} channels, but its input has {x.shape[-1]}.")
    if cpu.supports(x, *cpu.floats_of(form)):
        return cpu.structured_linear(x, core=form)
    if _is_for_onnx():
        return x @ low_bit.decode_for_onnx(form).T
    return _by_panels(x, form) if cpu.is_traced() else _product(x, *form)


def decode_rows(form: Grouped, rows: Tensor | None = None) -> Tensor:
    """`W[rows]` as (len(rows), columns), in the dtype of the column scales. Rows may repeat; the default is all."""
    if rows is None:
        rows = torch.arange(form.shape[0], device=form.codes.device)
    elif rows.is_floating_point():
        raise TypeError(f"Rows are looked up by integers, not by {rows.dtype}.")
    if cpu.supports(*cpu.floats_of(form)):
        return cpu.decode_rows(form, rows)
    if _is_for_onnx():
        return low_bit.decode_for_onnx(form).index_select(0, rows)
    return low_bit.complete_rows(form, rows.long(), _grid(form, rows.long()))


def _is_for_onnx() -> bool:
    return cpu.is_traced() and torch.onnx.is_in_onnx_export()


def _grid(form: Grouped, rows: Tensor) -> Tensor:
    """`low_bit.decode_grid`, compiled where it can be."""
    ones = form.codes.new_ones(form.shape[1], dtype=torch.float32)
    if not cpu.supports(ones):
        return low_bit.decode_grid(form, rows)
    return cpu.decode_rows(Grouped(*form[:3], ones, form.outlier_positions[:0], ones[:0]), rows)


def _panels(form: Grouped, dtype: torch.dtype) -> Iterator[tuple[slice, Tensor]]:
    rows, columns = form.shape
    height = max(1, (_CPU_PANEL if form.codes.is_cpu else _DEVICE_PANEL) // columns)
    for first in range(0, rows, height):
        last = min(first + height, rows)
        yield slice(first, last), _grid(form, torch.arange(first, last, device=form.codes.device)).to(dtype)


def _outlier_places(form: Grouped) -> tuple[Tensor, Tensor]:
    positions, columns = form.outlier_positions.long(), form.shape[1]
    return positions // columns, positions % columns


def _scaled(x: Tensor, form: Grouped) -> Tensor:
    """(tokens, columns), in float32 or better."""
    return x.reshape(-1, x.shape[-1]).to(torch.promote_types(x.dtype, torch.float32)) * form.column_scales


def _by_panels(x: Tensor, form: Grouped) -> Tensor:
    scaled, (rows, columns) = _scaled(x, form), _outlier_places(form)
    y = torch.cat([(scaled @ grid.T).to(scaled.dtype) for _, grid in _panels(form, scaled.dtype)], 1)
    y = y.index_add(1, rows, scaled.index_select(1, columns) * form.outlier_values)
    return y.to(x.dtype).view(*x.shape[:-1], form.shape[0])


@torch.library.custom_op("structsurgeon::low_bit_product", mutates_args=())
def _product(
    x: Tensor, codes: Tensor, widths: Tensor, scales: Tensor, column_scales: Tensor, positions: Tensor, values: Tensor
) -> Tensor:
    """With float activations. Its backward pass decodes the panels again, and keeps nothing but x."""
    form = Grouped(codes, widths, scales, column_scales, positions, values)
    with torch.no_grad(), cpu.activations("float"):
        compiled = cpu.supports(x, column_scales, values)
        return cpu.structured_linear(x, core=form) if compiled else _by_panels(x, form)


@torch.library.custom_op("structsurgeon::low_bit_gradients", mutates_args=())
def _gradients(gradient: Tensor, x: Tensor, tensors: list[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    """At x, at the column scales and at the outliers' values."""
    form = Grouped(*tensors)
    scaled, (rows, columns) = _scaled(x, form), _outlier_places(form)
    gradient, at_scaled = gradient.reshape(-1, form.shape[0]), scaled.new_zeros(scaled.shape)
    for panel, grid in _panels(form, scaled.dtype):
        at_scaled.addmm_(gradient[:, panel].to(scaled.dtype), grid)
    at_values = scaled.new_empty(len(rows))
    for first in range(0, len(rows), count := max(1, _CPU_PANEL // max(1, len(scaled)))):
        some = slice(first, first + count)
        at_outputs = gradient.index_select(1, rows[some]).to(scaled.dtype)
        at_scaled.index_add_(1, columns[some], at_outputs * form.outlier_values[some])
        at_values[some] = (at_outputs * scaled.index_select(1, columns[some])).sum(0)
    at_x, at_scales = at_scaled * form.column_scales, (at_scaled * x.reshape(scaled.shape)).sum(0)
    return at_x.view(x.shape).to(x.dtype), at_scales.to(form.column_scales), at_values.to(form.outlier_values)


@_product.register_fake
def _product_shape(x: Tensor, *form: Tensor) -> Tensor:
    return x.new_empty((*x.shape[:-1], Grouped(*form).shape[0]))


@_gradients.register_fake
def _gradient_shapes(gradient: Tensor, x: Tensor, tensors: list[Tensor]) -> tuple[Tensor, ...]:
    return tuple(tensor.new_empty(tensor.shape) for tensor in (x, *cpu.floats_of(Grouped(*tensors))))


def _keep_inputs(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    x, *form = ctx.saved_tensors
    at_x, at_scales, at_values = _gradients(gradient, x, form)
    return at_x, None, None, None, at_scales, None, at_values


_product.register_autograd(_backward, setup_context=_keep_inputs)
