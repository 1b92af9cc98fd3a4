"""Grouped integers as ONNX Runtime's `MatMulNBits`. A tied embedding looks its rows up in the same tensors.

Its levels are `code - 2**(bits - 1)`, and ours lie half a step above that: it takes a zero point that is no whole
number only on a path that is tens of times slower. So the half steps are a small matmul of their own, with the sums of
the input's groups. A code of 3, 5 or 6 bits is stored with a spare bit, which holds its half step.

For one token a call takes as long in its small nodes as in its matmuls. So the rows, which the file groups by bit
width, are joined when it is loaded, and one matmul gives the outputs in their order.
"""

import dataclasses
from typing import Any, NamedTuple

import onnx_ir as ir
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from ...formats.grouped import Grouped
from ...formats.matmul import decode_rows
from ...kernels.packing import GROUP, decode_scales
from ...nn.cores.quantized import Quantized
from ...recipes.recipe import RUNTIME_BITS
from . import int8
from .nodes import DOMAIN, Nodes

_FLOAT_ACTIVATIONS, _INT8_ACTIVATIONS = 1, 4  # as an `accuracy_level`
_PANEL = 2**22  # weights that are unpacked at once
_MOST_APART = 1 / 3  # With a larger share of 8-bit rows, all are multiplied at 8 bits.


class Rows(NamedTuple):
    """As the runtime takes them."""

    bits: int
    indices: Tensor  # (rows,)
    codes: ir.Value  # uint8 (rows, groups, GROUP * bits / 8)
    scales: ir.Value  # float (rows, groups)


class Loaded(NamedTuple):
    """A core, less its outliers and column scales, is the sum of these."""

    every: Rows  # in order, with scales of zero where a row is `wider`
    wider: Rows | None
    halves: ir.Value | None  # (rows, groups): the scales of the rows whose levels lack half a step, and else 0


def runtime_bits(row_bits: Tensor) -> Tensor:
    allowed = row_bits.new_tensor(RUNTIME_BITS["onnx"])
    return allowed[torch.bucketize(row_bits, allowed)]


def widened_bytes(model: nn.Module) -> int:
    matrices = (module.matrix for module in model.modules() if isinstance(module, Quantized))
    grouped = (each for each in matrices if isinstance(each, Grouped))
    return sum(int((runtime_bits(each.widths) - each.widths).sum()) * each.shape[1] // 8 for each in grouped)


def nbits_settings(columns: int) -> dict[str, Any]:
    """The attributes of `MatMulNBits` that follow from its input."""
    level = _INT8_ACTIVATIONS if columns > 3 * GROUP else _FLOAT_ACTIVATIONS  # Where our kernels refine every group.
    return {"domain": DOMAIN, "K": columns, "block_size": GROUP, "accuracy_level": level}


def matmul(op: Nodes, x: ir.Value, form: Grouped, bias: Tensor | None = None) -> ir.Value:
    """`x @ W.T + bias`, for an `x` whose rank is known."""
    columns, (every, wider, halves) = form.shape[1], _loaded(op, form)
    settings = nbits_settings(columns)
    scaled, extras = op("Mul", x, form.column_scales), () if bias is None else (None, None, bias)
    y = op("MatMulNBits", scaled, *every[2:], *extras, bits=every.bits, N=len(every.indices), **settings)
    if halves is not None:
        means = _group_means(op, scaled, x.shape.rank(), columns)
        y = op("Add", y, op("FusedMatMul", means, halves, transB=1, alpha=GROUP / 2, domain=DOMAIN))
    terms, rows = [], []
    if wider is not None:
        terms.append(op("MatMulNBits", scaled, *wider[2:], bits=wider.bits, N=len(wider.indices), **settings))
        rows.append(wider.indices.int())
    if len(positions := form.outlier_positions):
        terms.append(op("Mul", op.pick(scaled, positions % columns, op.leading_shape(x)), form.outlier_values))
        rows.append(positions // columns)
    if not terms:
        return y
    joined = terms[0] if len(terms) == 1 else op("Concat", *terms, axis=-1)
    places = op.spread(torch.cat(rows), op.leading_shape(x))
    return op("ScatterElements", y, places, joined, axis=-1, reduction="add")


def int8_matmul(op: Nodes, x: ir.Value, form: Grouped, bias: Tensor | None = None) -> ir.Value:
    """The same, with each row quantized again to one scale."""
    unscaled = dataclasses.replace(form, column_scales=torch.ones_like(form.column_scales))
    codes, scales = zip(*(int8.quantize(decode_rows(unscaled, rows)) for _, rows in form.panels()), strict=True)
    y = int8.matmul(op, op("Mul", x, form.column_scales), torch.cat(codes), torch.cat(scales))
    return y if bias is None else op("Add", y, bias)


def lookup(op: Nodes, indices: ir.Value, form: Grouped) -> ir.Value:
    """`W[indices]`, from (count,) to (count, columns). Only these rows are decoded."""
    (rows, columns), (every, wider, halves) = form.shape, _loaded(op, form)
    y = _decoded(op, every, groups := form.scales.shape[1], indices)
    if wider is not None:
        among = op("Gather", torch.zeros(rows).index_fill(0, wider.indices, 1)[:, None, None], indices)
        places = op("Gather", _places(wider.indices, rows), indices)
        y = op("Add", y, op("Mul", _decoded(op, wider, groups, places), among))
    if halves is not None:
        y = op("Add", y, op("Unsqueeze", op("Mul", op("Gather", halves, indices), 0.5), [2]))
    y = op("Slice", op("Flatten", y), [0], [columns], [1]) if columns % GROUP else op("Flatten", y)
    if len(form.outlier_positions):
        y = op("ScatterElements", y, *_outliers_in(op, indices, form), axis=1, reduction="add")
    return op("Mul", y, form.column_scales)


def _decoded(op: Nodes, rows: Rows, groups: int, places: ir.Value) -> ir.Value:
    """By a table of each byte's levels, since transformers.js has no `GatherBlockQuantized` in a page."""
    codes = op("Cast", op("Gather", rows.codes, places), to=ir.DataType.INT32)
    levels = op("Reshape", op("Gather", _levels(rows.bits).float(), codes), [-1, groups, GROUP])
    return op("Mul", levels, op("Unsqueeze", op("Gather", rows.scales, places), [2]))


def _levels(bits: int) -> Tensor:
    """(256, 8 / bits): those that each byte holds."""
    return (torch.arange(256)[:, None] >> torch.arange(0, 8, bits)) % 2**bits - 2 ** (bits - 1)


def _group_means(op: Nodes, x: ir.Value, rank: int, columns: int) -> ir.Value:
    """A short last group is filled up with zeros."""
    x = op("Pad", x, [0, -columns % GROUP], 0.0, [-1]) if columns % GROUP else x
    return op("ReduceMean", op("Reshape", x, [*[0] * (rank - 1), -(-columns // GROUP), GROUP]), [-1], keepdims=0)


def _loaded(op: Nodes, form: Grouped) -> Loaded:
    """All of this depends on constants alone. The runtime's 2-bit matmul is slower than its 4-bit one."""
    row_bits, count = runtime_bits(form.widths), form.shape[0]
    bits = 8 if (row_bits == 8).float().mean() > _MOST_APART else 4
    scales = op("Gather", decode_scales(torch.arange(256)), form.scales.int())
    scales = _times(op, scales, torch.where(form.widths < row_bits, 0.5, 1.0))
    groups = {own: (row_bits == own).nonzero()[:, 0] for own in row_bits.unique().tolist()}
    stored = {own: op.constant(_packed(form, indices, own)) for own, indices in groups.items()}
    parts = {own: _widened(op, codes, own, bits) for own, codes in stored.items() if own <= bits}
    codes = op("Concat", *parts.values(), axis=0) if len(parts) > 1 else next(iter(parts.values()))
    if len(groups) > 1:
        codes = op("Gather", codes, _places(torch.cat([groups[own] for own in parts]), count))
    every = Rows(bits, torch.arange(count), codes, _times(op, scales, (row_bits <= bits).float()))
    wider = Rows(8, groups[8], stored[8], op("Gather", scales, groups[8].int())) if max(groups) > bits else None
    lacking = form.widths == row_bits
    return Loaded(every, wider, _times(op, scales, lacking.float()) if lacking.any() else None)


def _times(op: Nodes, matrix: ir.Value, factors: Tensor) -> ir.Value:
    """Each row by its own."""
    if (factors == 1).all():
        return matrix
    return op("Mul", matrix, factors[0] if (factors == factors[0]).all() else factors[:, None])


def _packed(form: Grouped, indices: Tensor, bits: int) -> Tensor:
    def panel(rows: Tensor) -> Tensor:
        codes, row_bits = form.unpack(rows), form.widths[rows, None].int()
        codes = torch.where(row_bits < bits, 2 * codes + (2 ** (bits - 1) + 1 - 2**row_bits), codes)
        return _in_bytes(pad(codes, (0, -codes.shape[1] % GROUP)).view(len(rows), -1, GROUP), bits)

    return torch.cat([*map(panel, indices.split(max(1, _PANEL // form.shape[1])))])


def _in_bytes(codes: Tensor, bits: int) -> Tensor:
    """Neighbours on the last axis share a byte, the first in its low bits."""
    return (codes.unflatten(-1, (-1, 8 // bits)) << torch.arange(0, 8, bits)).sum(-1).to(torch.uint8)


def _widened(op: Nodes, codes: ir.Value, bits: int, wide: int) -> ir.Value:
    """The same levels in wider codes, by a table of what each byte becomes."""
    if bits == wide:
        return codes
    table = _in_bytes(_levels(bits) + 2 ** (wide - 1), wide)
    return op("Reshape", op("Gather", table, op("Cast", codes, to=ir.DataType.INT32)), [0, 0, -1])


def _places(indices: Tensor, count: int) -> Tensor:
    """Where each of `count` rows lies among `indices`, or 0 if it is not there."""
    return torch.zeros(count, dtype=torch.int32).index_put((indices,), torch.arange(len(indices), dtype=torch.int32))


def _outliers_in(op: Nodes, indices: ir.Value, form: Grouped) -> tuple[ir.Value, ir.Value]:
    """The columns and the values of these rows' outliers, each (count, the most in any row) and filled up with 0."""
    (rows, columns), positions = form.shape, form.outlier_positions
    counts = (positions // columns).bincount(minlength=rows).int()
    ends = op("CumSum", counts, 0)
    within = op("Unsqueeze", op("Gather", counts, indices), [1])
    back = torch.arange(1, int(counts.max()) + 1, dtype=torch.int32)
    places = op("Sub", op("Unsqueeze", op("Gather", ends, indices), [1]), back)
    places = op("Where", op("LessOrEqual", back, within), places, _int32(len(positions)))
    values = op("Concat", form.outlier_values, [0.0], axis=0)
    return op("Gather", op("Concat", positions % columns, _int32([0]), axis=0), places), op("Gather", values, places)


def _int32(value: int | list[int]) -> Tensor:
    return torch.tensor(value, dtype=torch.int32)
