"""Trace a model with one stand-in node for each quantized core and each mixer, and then write those nodes out.

The exporter's time grows with the nodes that it traces, and it knows neither packed codes nor the runtime's operators.
"""

import functools
from collections.abc import Callable
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor, nn

from ...formats.grouped import Grouped
from ...formats.trellis import Trellis
from ...mixers.base import Mixer
from ...nn.cores.base import Core, Factorization
from ...nn.cores.quantized import Quantized
from ...nn.cores.sparse import Sparse
from ...nn.embedding import StructuredEmbedding
from ...nn.linear import StructuredLinear
from . import grouped, mixers, trellis
from .nodes import DOMAIN, Nodes

_DOMAIN = "structsurgeon"
_FORMATS: dict[type, Any] = {Grouped: grouped, Trellis: trellis}  # Each has `matmul`, `int8_matmul` and `lookup`.

Writer = Callable[[Nodes, ir.Value, str], ir.Value]  # It also takes the choice of `--products`.


class _Dense(nn.Module):
    """In place of a core."""

    forward, rows, kernel_form = Core.forward, Core.rows, Core.kernel_form

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight.contiguous())

    def to_dense(self) -> Tensor:
        return self.weight


@torch.no_grad()
def multiply_out(model: nn.Module) -> int:
    """Make one matrix of each layer that would be larger and slower in parts, and count them.

    ONNX has no matmul with a sparse matrix, and a mixer that has no kernel form is written as its own dense matrix.
    """
    count = 0
    for layer in [module for module in model.modules() if isinstance(module, StructuredLinear)]:
        whole = Factorization(layer.core, layer.in_mixer, layer.out_mixer)
        if _has_no_operator(layer.core) or any(mixer.kernel_form() is None for mixer in whole.mixers):
            layer.core, layer.in_mixer, layer.out_mixer = _Dense(whole.to_dense()), None, None  # type: ignore[assignment]
            count += 1
    return count


def has_trellis(model: nn.Module) -> bool:
    return any(isinstance(module, Quantized) and module.format is Trellis for module in model.modules())


def _has_no_operator(core: nn.Module) -> bool:
    return isinstance(core, Sparse) or (isinstance(core, Quantized) and core.format not in _FORMATS)


def stand_in(model: nn.Module) -> list[Writer]:
    """After this the model can only be traced. Returns what writes each stand-in, by its number."""
    writers: list[Writer] = []
    looked_up = {module.table.core for module in model.modules() if isinstance(module, StructuredEmbedding)}

    def traced(write: Callable[..., ir.Value], part: Any, width: int, *, lookup: bool = False) -> Callable:
        writers.append(lambda op, x, _: write(op, x, part))
        return functools.partial(_node, len(writers) - 1, width, lookup)

    def matmul(core: Quantized, bias: Tensor | None = None) -> Callable:
        nodes, form, tied = _FORMATS[core.format], core.matrix, core in looked_up  # A tied head shares its codes.
        by_products = {"low-bit": nodes.matmul, "int8": nodes.matmul if tied else nodes.int8_matmul}
        writers.append(lambda op, x, products: by_products[products](op, x, form, bias))
        return functools.partial(_node, len(writers) - 1, core.out_features, False)

    module: Any
    for module in model.modules():
        if isinstance(module, Quantized):
            rows = traced(_FORMATS[module.format].lookup, module.matrix, module.in_features, lookup=True)
            vars(module).update(forward=matmul(module), rows=rows)
            vars(module)["to_dense"] = lambda rows=rows, count=module.out_features: rows(torch.arange(count))
        elif isinstance(module, Mixer):
            mixer = Mixer.rebuild(module.describe())
            mixer.load_state_dict(module.state_dict(), assign=True)
            vars(module).update(mix=traced(mixers.mix, mixer, mixer.width))
            vars(module).update(after=traced(mixers.mix_after, mixer, mixer.width))
        elif _is_plain_quantized(module):  # Its matmul adds the bias too.
            vars(module).update(forward=matmul(module.core, module.bias))
    return writers


def _is_plain_quantized(module: Any) -> bool:
    quantized = type(module) is StructuredLinear and isinstance(module.core, Quantized)
    return quantized and not (module.in_mixer or module.out_mixer or module.low_rank)


def _node(number: int, width: int, lookup: bool, x: Tensor) -> Tensor:
    shape = [*(x.shape if lookup else x.shape[:-1]), width]
    attributes: dict[str, Any] = {"number": number}
    return torch.onnx.ops.symbolic(f"{_DOMAIN}::Part", [x], attributes, dtype=torch.float32, shape=shape, version=1)


@torch.no_grad()
def write_out(op: Nodes, writers: list[Writer], products: str) -> None:
    """The graph is left unsorted."""
    for node in [node for node in op.graph if node.domain == _DOMAIN]:
        (x,), (old,) = node.inputs, node.outputs
        new = op("Identity", writers[node.attributes.get_int("number")](op, x, products))
        new.name, new.shape, new.dtype = old.name, old.shape, old.dtype
        old.replace_all_uses_with(new, replace_graph_outputs=True)
        op.graph.remove(node, safe=True)
    op.graph.opset_imports.pop(_DOMAIN, None)
    op.graph.opset_imports[DOMAIN] = 1
