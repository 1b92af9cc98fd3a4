"""Write ONNX nodes as calls."""

import itertools
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from ...checkpoint.folder import digest

DOMAIN = "com.microsoft"  # of ONNX Runtime's own operators


class Nodes:
    """Appends to a graph. A tensor or a list that is given as an input becomes a constant, and equal ones are one.

    ONNX Runtime computes what depends on constants alone when it loads the file, so that costs no time in a call.
    """

    def __init__(self, graph: ir.Graph) -> None:
        self.graph, self._numbers = graph, itertools.count()
        self._constants: dict[str, ir.Value] = {}
        self._shapes: dict[Any, ir.Value] = {}
        self._leading: dict[ir.Value, list[Any]] = {}  # the sizes that each of those holds

    def __call__(self, operator: str, *inputs: Any, domain: str = "", **attributes: Any) -> ir.Value:
        values = [
            each if isinstance(each, ir.Value | None) else self.constant(torch.as_tensor(each)) for each in inputs
        ]
        node = ir.node(operator, values, attributes, domain=domain, name=self._name())
        node.outputs[0].name = node.name
        self.graph.append(node)
        return node.outputs[0]

    def constant(self, tensor: Tensor) -> ir.Value:
        tensor = tensor.detach().contiguous()
        key = digest(tensor.dtype, tensor.shape, tensors=[tensor])
        if key not in self._constants:
            self._constants[key] = ir.val(self._name(), const_value=ir.tensor(tensor))
            self.graph.register_initializer(self._constants[key])
        return self._constants[key]

    def leading_shape(self, x: ir.Value) -> ir.Value:
        """That of `x[..., :1]`. It is computed once for all values whose sizes have the same symbols."""
        key = id(x) if x.shape.has_unknown_dim() else tuple(map(str, x.shape[:-1]))
        if key not in self._shapes:
            self._shapes[key] = self("Concat", self("Shape", x, end=-1), [1], axis=0)
            self._leading[self._shapes[key]] = [*x.shape[:-1]]
        return self._shapes[key]

    def pick(self, x: ir.Value, channels: Tensor | ir.Value, shape: ir.Value) -> ir.Value:
        """`x[..., channels]`, which has a shape that `shape` broadcasts to. `Gather` is far slower on this axis."""
        return self("GatherElements", x, self.spread(channels, shape), axis=-1)

    def spread(self, channels: Tensor | ir.Value, shape: ir.Value) -> ir.Value:
        """The int32 `channels` for each token of a `leading_shape`. The runtime could not infer the result's shape."""
        spread = self("Expand", channels, shape)
        spread.dtype = ir.DataType.INT32
        spread.shape = ir.Shape([*self._leading[shape], len(channels) if isinstance(channels, Tensor) else None])
        return spread

    def _name(self) -> str:
        return f"s{next(self._numbers)}"
