"""A grouped core's matmul as ONNX Runtime's plain 8-bit one, which for many tokens is faster than `MatMulNBits`.

The file holds the same codes. When the runtime loads it, it decodes them and quantizes each row again, with one scale.
Each token has a scale of its own too, so no output depends on the rest of its batch.
"""

import onnx_ir as ir
import torch
from torch import Tensor

from ...formats.grouped import Grouped
from .grouped import DOMAIN, matrix
from .nodes import Nodes

_LARGEST_WEIGHT = 64.0  # Without VNNI the runtime adds two products in 16 bits, and larger weights would saturate.
_LARGEST_INPUT, _ZERO_POINT = 127.0, torch.tensor(128, dtype=torch.uint8)


def matmul(op: Nodes, x: ir.Value, form: Grouped, bias: Tensor | None = None) -> ir.Value:
    """`x @ W.T + bias`."""
    weight, x = matrix(op, form), op("Mul", x, form.column_scales)
    row_scales, sizes = op("Div", _largest(op, weight), _LARGEST_WEIGHT), _largest(op, x)
    # Zeros divide by zero, but any codes will do for them, since their scale is zero.
    codes = op("Transpose", op("Cast", op("Round", op("Div", weight, row_scales)), to=ir.DataType.INT8))
    quantized = op("QuantizeLinear", op("Div", x, sizes), 1 / _LARGEST_INPUT, _ZERO_POINT)
    scales = 1 / _LARGEST_INPUT, op("Reshape", row_scales, [-1])
    y = op("Mul", op("MatMulIntegerToFloat", quantized, codes, *scales, _ZERO_POINT, domain=DOMAIN), sizes)
    return y if bias is None else op("Add", y, bias)


def _largest(op: Nodes, rows: ir.Value) -> ir.Value:
    return op("ReduceMax", op("Abs", rows), [-1])
