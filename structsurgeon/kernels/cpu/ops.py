"""The routines as functions of tensors. Under torch.compile, those with no backward pass are one operator each."""

import ctypes
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..packing import CoreForm, Form, sparse_form
from .call import Call
from .library import TYPES

_OPERATORS = torch.library.Library("structsurgeon", "FRAGMENT")
_calls: Any = WeakIdKeyDictionary()  # A graph hands over no layer to keep its call in, so the core's first tensor does.


def supports_mixer(form: Form) -> bool:
    return form.order is None or form.order.shape[-1] == 2


def structured_linear(
    x: Tensor,
    in_mixer: Form | None = None,
    core: CoreForm | None = None,
    out_mixer: Form | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """`out_mixer(core(in_mixer(x))) + bias` in one call, with no backward pass."""
    if not torch.compiler.is_compiling():
        return Call(x.shape[-1], in_mixer, core, out_mixer, bias).linear(x)
    absent, no_core = (None, None, 0), CoreForm("", x.shape[-1], 0, [])
    return torch.ops.structsurgeon.structured_linear(
        x, *(core or no_core), *(in_mixer or absent), *(out_mixer or absent), bias
    )


def _structured_linear(x: Tensor, *parts: Any) -> Tensor:
    core, first, last, bias = CoreForm(*parts[:5]), Form(*parts[5:8]), Form(*parts[8:11]), parts[11]
    sources = [*core.tensors, *first[:2], *last[:2], bias]
    call = _calls.get(sources[0]) if core.tensors else None
    if call is None or call.inputs != x.shape[-1] or not call.is_bound_to(sources):
        in_mixer, out_mixer = (None if form.coefficients is None else form for form in (first, last))
        call = Call(x.shape[-1], in_mixer, core if core.tensors else None, out_mixer, bias)
        if core.tensors and call.bind(sources):
            _calls[sources[0]] = call
    return call.linear(x)


def decode_rows(core: CoreForm, rows: Tensor) -> Tensor:
    """These rows of a quantized core, in the dtype of its floats, with no backward pass."""
    return (torch.ops.structsurgeon.decode_rows if torch.compiler.is_compiling() else _decode_rows)(rows, *core)


def _decode_rows(rows: Tensor, *core: Any) -> Tensor:
    form = CoreForm(*core)
    return _decode("decode_rows", form, rows, form.empty_rows(rows))


def decode_codes(core: CoreForm, rows: Tensor) -> Tensor:
    """These rows of a trellis core in float32, without the butterfly and the column scales. No backward pass."""
    if core.kind != "trellis":
        raise ValueError(f"The kernel decodes the codes of a trellis core, not of a {core.kind} one.")
    return _decode("decode_codes", core, rows, rows.new_empty(*rows.shape, core.columns, dtype=torch.float32))


def _decode(routine: str, core: CoreForm, rows: Tensor, y: Tensor) -> Tensor:
    if rows.ndim != 1 or not rows.is_cpu:
        raise ValueError(f"The kernel needs a CPU vector of rows, not {tuple(rows.shape)} on {rows.device}.")
    return Call(core.columns, core=core).run(routine, len(rows), rows.long().contiguous(), y)


def butterfly(x: Tensor, transposed: bool = False) -> Tensor:
    """The trellis core's butterfly, or its transpose, along the last axis of `x`. No backward pass."""
    if not x.is_cpu or x.dtype not in TYPES:
        raise ValueError(f"The kernel needs a CPU tensor in at most float32, not {x.dtype} on {x.device}.")
    call = Call(x.shape[-1])
    return call.run("apply_butterfly", x.numel() // call.inputs, x.contiguous(), x.new_empty(x.shape), bool(transposed))


def _register(schema: str, function: Callable[..., Tensor], result: Callable[..., Tensor]) -> None:
    """`torch.library.custom_op` would wrap each call in checks that take as long as a small layer's matmul."""
    name = _OPERATORS.define(f"{schema} -> Tensor")
    _OPERATORS.impl(name, function, "CPU")
    torch.library.register_fake(f"structsurgeon::{name}", result, lib=_OPERATORS)


_CORE = "str kind, SymInt rows, SymInt columns, Tensor[] tensors, int flags"
_MIXERS = ", ".join(f"Tensor? {side}_order, Tensor? {side}_coefficients, int {side}_kind" for side in ("in", "out"))
_register(
    f"structured_linear(Tensor x, {_CORE}, {_MIXERS}, Tensor? bias)",
    _structured_linear,
    lambda x, kind, rows, *_: x.new_empty(*x.shape[:-1], rows),
)
_register(f"decode_rows(Tensor picks, {_CORE})", _decode_rows, lambda rows, *core: CoreForm(*core).empty_rows(rows))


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
        call, sums_at = Call(width, Form(order, coefficients, ctx.kind)), ctypes.c_void_p(sums.data_ptr())
        call.run("paths_gradient", x.numel() // width, x.float().contiguous(), passed, sums_at)
        return passed, None, sums.sum(0), None


class _SparseToDense(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, mask: Tensor, columns: int) -> Tensor:
        ctx.save_for_backward(mask)
        ctx.kept, dense, wide = (
            values.numel(),
            values.new_zeros(len(mask), columns, dtype=torch.float32),
            values.float(),
        )
        Call(columns, core=sparse_form(wide, mask, columns)).run("move_values", 0, dense, dense, False)
        return dense.to(values.dtype)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (mask,), values = ctx.saved_tensors, gradient.new_empty(ctx.kept, dtype=torch.float32)
        call = Call(gradient.shape[1], core=sparse_form(values, mask, gradient.shape[1]))
        return call.run("move_values", len(mask), gradient.float().contiguous(), values, True), None, None
