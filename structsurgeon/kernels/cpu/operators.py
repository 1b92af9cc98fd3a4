"""The CPU routines as nodes of a compiled graph. Eager calls go round the dispatcher, which is slow for one token."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...formats.grouped import Grouped
from .. import cpu
from ..packing import Form

_LIBRARY = torch.library.Library("structsurgeon", "FRAGMENT")
# The checked arguments of a layer, by where its tensors lie, until one of their storages is freed.
_checked: dict[tuple[Any, ...], tuple[bytes, list[Any]]] = {}


def structured_linear(
    x: Tensor,
    core: list[Tensor],
    in_order: Tensor | None,
    in_coefficients: Tensor | None,
    in_kind: int,
    out_order: Tensor | None,
    out_coefficients: Tensor | None,
    out_kind: int,
    bias: Tensor | None,
) -> Tensor:
    x, tensors = x.contiguous(), (*core, in_order, in_coefficients, out_order, out_coefficients, bias)
    inputs, y = x.shape[-1], _linear_result(x, core)
    key = (inputs, in_kind, out_kind, *[None if each is None else (each.data_ptr(), each.numel()) for each in tensors])
    copies: list[Tensor] = []
    if checked := _checked.get(key):
        weights = checked[0]
    else:
        first = None if in_coefficients is None else Form(in_order, in_coefficients, in_kind)
        last = None if out_coefficients is None else Form(out_order, out_coefficients, out_kind)
        form = Grouped(*core) if len(core) > 2 else (core[0], core[1]) if core else None
        weights = cpu.arguments(inputs, y.shape[-1], first, form, last, bias, alive=copies)
        if not copies:
            storages, forget = [each.untyped_storage() for each in tensors if each is not None], _checked.pop
            _checked[key] = weights, [weakref.ref(storage, lambda _: forget(key, None)) for storage in storages]
    cpu.launch("structured_linear", x.numel() // inputs, x.data_ptr(), y, weights)
    return y


def _linear_result(x: Tensor, core: list[Tensor], *others: Any) -> Tensor:
    *leading, inputs = x.shape
    return x.new_empty(*leading, core[1].shape[0] if core else inputs)


def decode_rows(form: list[Tensor], rows: Tensor) -> Tensor:
    return cpu.decode_rows(Grouped(*form), rows)


def _rows_result(form: list[Tensor], rows: Tensor) -> Tensor:
    scales = Grouped(*form).column_scales
    return scales.new_empty(rows.shape[0], scales.shape[0])


def _register(function: Callable[..., Tensor], result: Callable[..., Tensor]) -> None:
    """`torch.library.custom_op` would wrap each call in checks that take as long as a small layer's product."""
    name = function.__name__
    _LIBRARY.define(torch.library.infer_schema(function, mutates_args=(), op_name=name))
    _LIBRARY.impl(name, function, "CPU")
    torch.library.register_fake(f"structsurgeon::{name}", result, lib=_LIBRARY)


_register(structured_linear, _linear_result)
_register(decode_rows, _rows_result)
