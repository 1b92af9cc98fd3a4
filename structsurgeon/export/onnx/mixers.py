"""Mixers as standard operators."""

import copy

import onnx_ir as ir
import torch
from torch import Tensor
from torch.nn.functional import pad

from ...kernels.packing import Kind, unpack_order
from ...kernels.reference import solve_pivots
from ...mixers.base import Factors, Mixer
from .nodes import Nodes

_NEGLIGIBLE = 2.0**-24  # beside 1, in float32


def mix(op: Nodes, x: ir.Value, mixer: Mixer) -> ir.Value:
    """`mixer(x)`"""
    if (form := mixer.kernel_form()) is None:
        return op("MatMul", x, mixer.to_dense().T)
    if form.order is None:
        return _series(op, x, copy.deepcopy(mixer).double().to_dense(), upper=form.kind == Kind.UPPER_SERIES)
    shape, coefficients = op.leading_shape(x), form.coefficients
    for order, c, pivots in zip(unpack_order(form.order), coefficients, solve_pivots(coefficients), strict=True):
        if form.kind == Kind.SOLVE:  # by the factors L D L^T
            x = _recurrence(op, x, shape, *_links(order.flip(0), (c / pivots[:-1]).flip(0)))
            x = op("Div", x, pivots[order.argsort()])
            x = _recurrence(op, x, shape, *_links(order, c / pivots[:-1]))
        elif c.any():
            x = _step(op, x, shape, *_links(order, c))
    return x


def mix_after(op: Nodes, x: ir.Value, mixer: Mixer) -> ir.Value:
    """`mixer.after(x)`"""
    return mix(op, x, mixer.transposed()) if isinstance(mixer, Factors) else op("MatMul", x, mixer.to_dense())


def _links(order: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
    """For each channel, the next one along the path and its coefficient, which is 0 at the end."""
    places = order.argsort()
    return order.roll(-1)[places].int(), pad(c, (0, 1))[places]


def _step(op: Nodes, x: ir.Value, shape: ir.Value, following: Tensor | ir.Value, c: Tensor | ir.Value) -> ir.Value:
    return op("Add", x, op("Mul", op.pick(x, following, shape), c))


def _recurrence(op: Nodes, x: ir.Value, shape: ir.Value, following: Tensor, c: Tensor) -> ir.Value:
    """z = x + c * z[following]. Each step reaches twice as far as the last, until the terms vanish."""
    links = op.constant(following), op.constant(c)
    while c.abs().max() > _NEGLIGIBLE:
        x = _step(op, x, shape, *links)
        following, c = following[following], c * c[following]
        links = op("Gather", links[0], links[0]), op("Mul", links[1], op("Gather", links[1], links[0]))
    return x


def _series(op: Nodes, x: ir.Value, matrix: Tensor, *, upper: bool) -> ir.Value:
    """A triangular matrix whose rows repeat at every second one is a convolution with two filters."""
    width = len(matrix)
    rows, columns = (matrix.abs() > _NEGLIGIBLE).nonzero().T
    reach = int((rows - columns).abs().max())
    padded, filters = pad(matrix, (reach, reach + 2)), torch.zeros(2, 1, 2 * reach + 2)
    for row in range(width)[:2] if upper else range(width)[-2:]:  # These hold all the terms.
        filters[row % 2, 0] = padded[row, row - row % 2 :][: 2 * reach + 2]
    pairs = op("Conv", op("Reshape", x, [-1, 1, width]), filters, strides=[2], pads=[reach, reach + 1 + width % 2])
    y = op("Flatten", op("Transpose", pairs, perm=[0, 2, 1]))
    return op("Reshape", op("Slice", y, [0], [width], [1]) if width % 2 else y, op("Shape", x))
