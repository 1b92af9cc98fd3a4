"""Trellis codes at a byte a weight, since ONNX Runtime has no operator that decodes them.

A level is a whole number and a half. Up to 5 bits twice the level fits a byte. Above that the byte holds the whole
number, and the half is a float column of its own, which multiplies the sum of the inputs. The tail's columns stand
beside it, so both are one thin matmul.
"""

from typing import NamedTuple

import onnx_ir as ir
import torch
from torch import Tensor
from torch.nn.functional import pad

from ...formats.trellis import Trellis
from ...kernels.packing import GROUP, decode_scales
from ...kernels.trellis_code import LEVELS
from . import butterfly, int8
from .grouped import nbits_settings
from .nodes import Nodes

_ZERO = 128  # of the runtime's unsigned codes


class Bytes(NamedTuple):
    """Behind the butterfly, the matrix is `scales[:, None] * (codes + rest @ readers.T)`."""

    codes: Tensor  # int8 (rows, columns), with zeros in the tail
    scales: Tensor  # (rows,)
    rest: Tensor  # (rows, at most the tail's columns and one)
    readers: Tensor  # (columns, as many), of 0 and 1


def matmul(op: Nodes, x: ir.Value, form: Trellis, bias: Tensor | None = None) -> ir.Value:
    """`x @ W.T + bias`."""
    (rows, columns), matrix, mixed = form.shape, _in_bits(form, 8), butterfly.scaled(op, x, form.column_scales)
    codes, extras = _in_groups(matrix.codes), () if bias is None else (None, None, bias)
    scales = op("Expand", matrix.scales[:, None], [*codes.shape[:2]])
    y = op("MatMulNBits", mixed, codes, scales, *extras, bits=8, N=rows, **nbits_settings(columns))
    return _with_rest(op, y, mixed, matrix)


def int8_matmul(op: Nodes, x: ir.Value, form: Trellis, bias: Tensor | None = None) -> ir.Value:
    """The same in 7 bits, which are exact for the rows of up to 5."""
    matrix, mixed = _in_bits(form, 7), butterfly.scaled(op, x, form.column_scales)
    y = _with_rest(op, int8.matmul(op, mixed, matrix.codes, matrix.scales), mixed, matrix)
    return y if bias is None else op("Add", y, bias)


def lookup(op: Nodes, indices: ir.Value, form: Trellis) -> ir.Value:
    """`W[indices]`, from (count,) to (count, columns)."""
    columns, matrix = form.shape[1], _in_bits(form, 8)
    y = op("Flatten", op("Gather", _in_groups(matrix.codes), indices))
    y = op("Slice", y, [0], [columns], [1]) if columns % GROUP else y
    y = op("Sub", op("Cast", y, to=ir.DataType.FLOAT), float(_ZERO))
    if matrix.rest.numel():
        y = op("Add", y, op("MatMul", op("Gather", matrix.rest, indices), op("Transpose", matrix.readers)))
    return butterfly.scaled_after(op, op("Mul", y, op("Gather", matrix.scales[:, None], indices)), form.column_scales)


def _with_rest(op: Nodes, y: ir.Value, mixed: ir.Value, matrix: Bytes) -> ir.Value:
    if not matrix.rest.numel():
        return y
    weights = op("Transpose", op("Mul", matrix.rest, matrix.scales[:, None]))
    return op("Add", y, op("MatMul", op("MatMul", mixed, matrix.readers), weights))


def _in_bits(form: Trellis, bits: int) -> Bytes:
    """A row's unit is what one code stands for, in levels: the finest at which its rate's levels fit."""
    columns, coded = form.shape[1], form.coded_columns
    units = (LEVELS.abs().amax(1).log2().ceil() + 1 - bits).exp2()[form.rates.long(), None]
    codes = torch.cat([(form.unpack(rows) / units[rows]).floor().to(torch.int8) for _, rows in form.panels()])
    rest = torch.cat([form.decode_tail(form.every_row()) / units, (units >= 1) / 2], 1)
    channels = torch.arange(columns)[:, None]
    readers = torch.cat([channels == torch.arange(coded, columns), channels < coded], 1).float()
    used, scales = rest.any(0), decode_scales(form.scales.int()) * units[:, 0]
    return Bytes(pad(codes, (0, columns - coded)), scales, rest[:, used], readers[:, used])


def _in_groups(codes: Tensor) -> Tensor:
    """uint8 (rows, groups, GROUP). A tied embedding and output head read the same tensor."""
    return (pad(codes, (0, -codes.shape[1] % GROUP)).view(torch.uint8) ^ _ZERO).unflatten(1, (-1, GROUP))
