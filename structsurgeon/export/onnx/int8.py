"""ONNX Runtime's plain 8-bit matmul, which for many tokens is faster than `MatMulNBits`.

The file holds a byte for each weight and a scale for each row, so loading it computes nothing. Each token has a scale
of its own too, so no output depends on the rest of its batch.
"""

import onnx_ir as ir
import torch
from torch import Tensor

from .nodes import DOMAIN, Nodes

_LARGEST_WEIGHT = 64.0  # Without VNNI the runtime adds two products in 16 bits, and larger weights would saturate.
_LARGEST_INPUT, _ZERO_POINT = 127.0, torch.tensor(128, dtype=torch.uint8)


def quantize(weight: Tensor) -> tuple[Tensor, Tensor]:
    """The (rows, columns) codes and the (rows,) scales."""
    scales = weight.abs().amax(1) / _LARGEST_WEIGHT
    return (weight / scales[:, None]).nan_to_num().round().to(torch.int8), scales


def matmul(op: Nodes, x: ir.Value, codes: Tensor, scales: Tensor) -> ir.Value:
    """`x @ codes.T * scales`, for codes of at most 64 in size."""
    sizes = op("ReduceMax", op("Abs", x), [-1])
    # A token of zeros divides by zero, but any codes will do for it, since its scale is zero.
    quantized = op("QuantizeLinear", op("Div", x, sizes), 1 / _LARGEST_INPUT, _ZERO_POINT)
    y = op("MatMulIntegerToFloat", quantized, codes.T, 1 / _LARGEST_INPUT, scales, _ZERO_POINT, domain=DOMAIN)
    return op("Mul", y, sizes)
