"""Write ONNX nodes as calls."""

import itertools
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from ...checkpoint.folder import digest

DOMAIN = "com.microsoft"  # of ONNX Runtime's own operators
_TYPES = {torch.float32: ir.DataType.FLOAT, torch.int32: ir.DataType.INT32}
_NARROWER = {torch.float32: (torch.float16, torch.bfloat16), torch.int32: (torch.uint8, torch.uint16)}
_WORTH_NARROWING = 64  # values. Fewer save less than the node that widens them takes.


class Nodes:
    """Appends to a graph. A tensor or a list that is given as an input becomes a constant, and equal ones are one.

    ONNX Runtime computes what depends on constants alone when it loads the file, so that costs no time in a call.
    """

    def __init__(self, graph: ir.Graph) -> None:
        self.graph, self._numbers = graph, itertools.count()
        self._constants: dict[str, ir.Value] = {}
        self._shapes: dict[Any, ir.Value] = {}

    def __call__(self, operator: str, *inputs: Any, domain: str = "", **attributes: Any) -> ir.Value:
        values = [
            each if isinstance(each, ir.Value | None) else self.constant(torch.as_tensor(each)) for each in inputs
        ]
        node = ir.node(operator, values, attributes, domain=domain, name=self._name())
        node.outputs[0].name = node.name
        self.graph.append(node)
        return node.outputs[0]

    def constant(self, tensor: Tensor) -> ir.Value:
        """It is stored in the narrowest type that holds it exactly."""
        tensor = tensor.detach().contiguous()
        key = digest(tensor.dtype, tensor.shape, tensors=[tensor])
        if key not in self._constants:
            stored = narrowed(tensor)
            value = ir.val(self._name(), const_value=ir.tensor(stored))
            self.graph.register_initializer(value)
            self._constants[key] = value if stored is tensor else self("Cast", value, to=_TYPES[tensor.dtype])
        return self._constants[key]

    def leading_shape(self, x: ir.Value) -> ir.Value:
        """That of `x[..., :1]`. It is computed once for all values whose sizes have the same symbols."""
        key = id(x) if x.shape.has_unknown_dim() else tuple(map(str, x.shape[:-1]))
        if key not in self._shapes:
            self._shapes[key] = self("Concat", self("Shape", x, end=-1), [1], axis=0)
        return self._shapes[key]

    def pick(self, x: ir.Value, channels: Tensor | ir.Value, shape: ir.Value) -> ir.Value:
        """`x[..., channels]`, which has a shape that `shape` broadcasts to. `Gather` is far slower on this axis."""
        return self("GatherElements", x, self("Expand", channels, shape), axis=-1)

    def _name(self) -> str:
        return f"s{next(self._numbers)}"


def narrowed(tensor: Tensor) -> Tensor:
    for dtype in _NARROWER.get(tensor.dtype, ()) if tensor.numel() >= _WORTH_NARROWING else ():
        if torch.equal((narrow := tensor.to(dtype)).to(tensor.dtype), tensor):
            return narrow
    return tensor
