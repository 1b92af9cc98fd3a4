"""A low-bit core as ONNX Runtime's `MatMulNBits` and `GatherBlockQuantized`, which read the same tensors.

Their levels are `code - 2**(bits - 1)`, and ours lie half a step above that: they take a zero point that is no whole
number only on a path that is tens of times slower. So the half steps are a small product of their own, with the sums of
the input's groups. A code that is widened has a spare bit, which holds its half step.
"""

from typing import Any, NamedTuple

import onnx_ir as ir
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from ..cores.low_bit import LowBit
from ..kernels.low_bit import GROUP, LowBitForm, steps, unpack_codes
from ..recipes.recipe import RUNTIME_WIDTHS
from .nodes import Nodes

DOMAIN = "com.microsoft"
_INT8_ACTIVATIONS = 4  # as an `accuracy_level`
_PANEL = 2**22  # weights that are unpacked at once


class Rows(NamedTuple):
    """Those of a core that have one of the runtime's widths, or are widened to it."""

    bits: int
    indices: Tensor  # (rows,)
    codes: ir.Value  # uint8 (rows, groups, GROUP * bits / 8)
    scales: ir.Value  # float (rows, groups)


def runtime_widths(widths: Tensor) -> Tensor:
    own = widths.new_tensor(RUNTIME_WIDTHS["onnx"])
    return own[torch.bucketize(widths, own)]


def widened_bytes(model: nn.Module) -> int:
    cores = [module for module in model.modules() if isinstance(module, LowBit)]
    return sum(int((runtime_widths(core.widths) - core.widths).sum()) * core.in_features // 8 for core in cores)


def product(op: Nodes, x: ir.Value, form: LowBitForm) -> ir.Value:
    """`x @ W.T`, for an `x` whose rank is known."""
    columns, leading = form.shape[1], [0] * (x.shape.rank() - 1)
    parts, x = _by_width(op, form), op("Mul", x, form.column_scales)
    settings = {"domain": DOMAIN, "K": columns, "block_size": GROUP, "accuracy_level": _INT8_ACTIVATIONS}
    products = [op("MatMulNBits", x, *each[2:], bits=each.bits, N=len(each.indices), **settings) for each in parts]
    y = products[0]
    if len(parts) > 1:
        y = op("Concat", *products, axis=-1)
        y = op.pick(y, _places(parts), op("Shape", y))
    if (halves := _half_steps(op, form, parts)) is not None:
        padded = op("Pad", x, [0, -columns % GROUP], 0.0, [-1]) if columns % GROUP else x
        sums = op("ReduceSum", op("Reshape", padded, [*leading, form.scales.shape[1], GROUP]), [-1], keepdims=0)
        y = op("Add", y, op("MatMul", sums, op("Transpose", halves)))
    if len(positions := form.outlier_positions):
        shape = op("Concat", op("Shape", x, end=-1), [1], axis=0)
        terms = op("Mul", op.pick(x, positions % columns, shape), form.outlier_values)
        y = op("ScatterElements", y, op("Expand", positions // columns, shape), terms, axis=-1, reduction="add")
    return y


def lookup(op: Nodes, indices: ir.Value, form: LowBitForm) -> ir.Value:
    """`W[indices]`, from (count,) to (count, columns). Only these rows are decoded."""
    columns, parts = form.shape[1], _by_width(op, form)
    places, first, y = op("Gather", _places(parts), indices), 0, None
    for bits, own, codes, scales in parts:
        place = op("Clip", op("Sub", places, _int32(first)), _int32(0), _int32(len(own) - 1))
        settings: dict[str, Any] = {"bits": bits, "block_size": GROUP, "quantize_axis": 2}
        rows = op("GatherBlockQuantized", codes, place, op("Unsqueeze", scales, [2]), domain=DOMAIN, **settings)
        y = rows if y is None else op("Where", op("Unsqueeze", op("Less", places, _int32(first)), [1, 2]), y, rows)
        first += len(own)
    if (halves := _half_steps(op, form, parts)) is not None:
        y = op("Add", y, op("Unsqueeze", op("Gather", halves, indices), [2]))
    y = op("Slice", op("Flatten", y), [0], [columns], [1]) if columns % GROUP else op("Flatten", y)
    if len(form.outlier_positions):
        y = op("ScatterElements", y, *_outliers_in(op, indices, form), axis=1, reduction="add")
    return op("Mul", y, form.column_scales)


def _by_width(op: Nodes, form: LowBitForm) -> list[Rows]:
    widths, parts = runtime_widths(form.widths), []
    for bits in widths.unique().tolist():
        indices = (widths == bits).nonzero()[:, 0]
        codes = torch.cat([_packed(form, rows, bits) for rows in indices.split(max(1, _PANEL // form.shape[1]))])
        scales = op("Gather", steps(torch.arange(256)), form.scales[indices].int())
        if (widened := form.widths[indices] < bits).any():
            scales = op("Mul", scales, torch.where(widened, 0.5, 1.0)[:, None])
        parts.append(Rows(bits, indices, op.constant(codes), scales))
    return parts


def _packed(form: LowBitForm, rows: Tensor, bits: int) -> Tensor:
    """Neighbouring columns share a byte, the first in its low bits."""
    codes, widths = unpack_codes(form.codes, form.widths, form.shape[1], rows), form.widths[rows, None].int()
    codes = torch.where(widths < bits, 2 * codes + (2 ** (bits - 1) + 1 - 2**widths), codes).to(torch.uint8)
    fields = pad(codes, (0, -codes.shape[1] % GROUP)).view(len(rows), -1, GROUP * bits // 8, 8 // bits)
    return (fields << torch.arange(0, 8, bits, dtype=torch.uint8)).sum(-1, dtype=torch.uint8)


def _places(parts: list[Rows]) -> Tensor:
    """Where each of the core's rows lies when the parts are joined."""
    return torch.cat([part.indices for part in parts]).argsort().int()


def _half_steps(op: Nodes, form: LowBitForm, parts: list[Rows]) -> ir.Value | None:
    """(rows, groups): what the runtime's levels lack. None if that is nothing."""
    if not (lacking := runtime_widths(form.widths) == form.widths).any():
        return None
    scales = op("Gather", op("Concat", *(part.scales for part in parts), axis=0), _places(parts))
    return op("Mul", scales, 0.5 if lacking.all() else lacking[:, None] / 2)


def _outliers_in(op: Nodes, indices: ir.Value, form: LowBitForm) -> tuple[ir.Value, ir.Value]:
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
