"""The butterfly of kernels/butterfly.py, in few nodes.

Where 2**k divides the width n, k stages in a row are n / 2**k small matrices of 1 and -1. Matrix j reads the channels
j, j + n / 2**k and so on, and writes 2**k neighbours. So they are one batched matmul, and most widths need two.
"""

import math

import onnx_ir as ir
import torch
from torch import Tensor

from ...kernels.butterfly import signs
from .nodes import Nodes

_MOST_STAGES = 6  # in one matmul, whose work doubles with each


def scaled(op: Nodes, x: ir.Value, column_scales: Tensor) -> ir.Value:
    """`(x * column_scales) @ B.T`, on the last axis."""
    y = op("Mul", x, _normalized(column_scales))
    for flips in _runs(len(column_scales)):
        y = _forwards(op, y, flips)
    return op("Reshape", y, op("Shape", x))


def scaled_after(op: Nodes, rows: ir.Value, column_scales: Tensor) -> ir.Value:
    """`rows @ B * column_scales`, for (count, width) rows."""
    for flips in reversed(_runs(len(column_scales))):
        rows = _backwards(op, rows, flips)
    return op("Mul", op("Flatten", rows), _normalized(column_scales))


def _normalized(column_scales: Tensor) -> Tensor:
    """With the 1 / sqrt(2) of every stage."""
    return column_scales * 0.5 ** ((len(column_scales) - 1).bit_length() / 2)


def _runs(width: int) -> tuple[Tensor, ...]:
    """The stages' signs, in runs of nearly equal length."""
    flips, twos = signs(width), (width & -width).bit_length() - 1
    return flips.tensor_split(math.ceil(len(flips) / min(max(twos, 1), _MOST_STAGES)))


def _forwards(op: Nodes, x: ir.Value, flips: Tensor) -> ir.Value:
    """The result has the tokens on its first axis."""
    size, width = 2 ** len(flips), flips.shape[1]
    if width % 2:
        paired, last = _split(op, op("Reshape", x, [-1, width]), width - 1)
        paired = op("Flatten", _forwards(op, paired, flips[:, :-1]))
        return op("Concat", op("Mul", last, flips[0, -1] * 2**0.5), paired, axis=1)
    groups = op("Transpose", op("Reshape", x, [-1, size, width // size]), perm=[2, 0, 1])
    return op("Transpose", op("MatMul", groups, _matrices(op, flips)), perm=[1, 0, 2])


def _backwards(op: Nodes, x: ir.Value, flips: Tensor) -> ir.Value:
    size, width = 2 ** len(flips), flips.shape[1]
    if width % 2:
        last, paired = _split(op, x, 1)
        paired = op("Flatten", _backwards(op, paired, flips[:, :-1]))
        return op("Concat", paired, op("Mul", last, flips[0, -1] * 2**0.5), axis=1)
    groups = op("Transpose", op("Reshape", x, [-1, width // size, size]), perm=[1, 0, 2])
    return op("Transpose", op("MatMul", groups, op("Transpose", _matrices(op, flips), perm=[0, 2, 1])), perm=[1, 2, 0])


def _split(op: Nodes, x: ir.Value, at: int) -> tuple[ir.Value, ir.Value]:
    return op("Slice", x, [0], [at], [1]), op("Slice", x, [at], [2**31], [1])


def _matrices(op: Nodes, flips: Tensor) -> ir.Value:
    """(groups, inputs, outputs). The stages act on the m-th input of every group at once, in row m."""
    size, width = 2 ** len(flips), flips.shape[1]
    rows = torch.eye(size).repeat_interleave(width // size, 1)
    for flip in flips:
        first, second = (rows * flip).chunk(2, 1)
        rows = torch.stack([first + second, first - second], -1).flatten(1)
    return op("Cast", rows.view(size, -1, size).transpose(0, 1).to(torch.int8), to=ir.DataType.FLOAT)
