"""A converted model's graph, by way of transformers' exporter."""

import io
import logging
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any, NamedTuple

import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes
from transformers import PreTrainedModel
from transformers.exporters.exporter_onnx import OnnxConfig, OnnxExporter

from ...errors import explained, first_line
from ...integrations.transformers import supports_sdpa
from . import DATA, attention, parts
from .interface import PAST, PRESENT, Flat, axes, example
from .narrowing import narrow_constants
from .nodes import Nodes

_OPSET, _IR_VERSION = 21, 10
_LARGEST_FILE = 2**31 - 2**26  # Protobuf's limit, less room for the nodes.
_LONGEST_CAUSE = 300  # characters
_BATCH, _LENGTH, _EARLIER = 2, 3, 4  # A size of 1, or two that are equal, would be taken for fixed.


class Traced(NamedTuple):
    model: ir.Model  # with a stand-in node for each part
    writers: list[parts.Writer]


@torch.no_grad()
def trace(model: PreTrainedModel, processor: Any, last_logits: bool) -> Traced:
    """This uses the float32 `model` up."""
    flat = Flat(model, last_logits).eval()
    inputs = _traced_inputs(flat, processor)
    writers = parts.stand_in(model)
    shapes = {name: _dynamic(name, value) for name, value in inputs.items()}
    config = OnnxConfig(dynamic_shapes=shapes, opset_version=attention.OPSET if PAST in inputs else _OPSET)
    fusing = attention.fused() if PAST in inputs and supports_sdpa(model) else nullcontext()
    with explained(f"{type(model).__name__} cannot be traced", Exception, cause=_root_cause), _quiet(), fusing:
        return Traced(OnnxExporter().export_program(flat, inputs, config)[0], writers)


def build(traced: Traced, products: str) -> ir.Model:
    exported = traced.model.clone()
    passes.CommonSubexpressionEliminationPass()(exported)  # Each fused rotation has made its own cosines and sines.
    op = Nodes(exported.graph)
    parts.write_out(op, traced.writers, products)
    narrow_constants(op)
    exported.graph.sort()
    for tidy in (passes.IdentityEliminationPass, passes.RemoveUnusedNodesPass, passes.ClearMetadataAndDocStringPass):
        tidy()(exported)  # The metadata holds paths of the machine that traced.
    _name_axes(exported.graph)
    exported.ir_version = _IR_VERSION
    return exported


def with_float_activations(traced: Traced) -> ir.Model:
    """It computes what the checkpoint does, but for the order of sums."""
    exported = build(traced, "low-bit")
    for node in exported.graph:
        node.attributes.pop("accuracy_level", None)
    return exported


def save(exported: ir.Model, file: Path) -> None:
    size = sum(value.const_value.nbytes for value in exported.graph.initializers.values())
    file.parent.mkdir(exist_ok=True)
    ir.save(exported, file, external_data=Path(DATA).name if size > _LARGEST_FILE else None)


def _traced_inputs(flat: Flat, processor: Any) -> dict[str, Any]:
    whole = example(flat.model, processor, _BATCH, _EARLIER + _LENGTH)
    cache = flat(**whole).get(PRESENT)
    if cache is None:
        return whole
    inputs: dict[str, Any] = {name: tensor[:, _EARLIER:].clone() for name, tensor in whole.items()}
    past = [{name: tensor[:, :, :_EARLIER].clone() for name, tensor in layer.items()} for layer in cache]
    return {**inputs, "attention_mask": whole["attention_mask"], PAST: past}


def _dynamic(name: str, value: Any) -> Any:
    varying = dict.fromkeys(axes(name), torch.export.Dim.DYNAMIC)
    return [dict.fromkeys(layer, varying) for layer in value] if name == PAST else varying


def _name_axes(graph: ir.Graph) -> None:
    """The tracer's symbols become words.

    A decoder keeps its inner shapes, without which ONNX Runtime before 1.32 plans its memory in quadratic time.
    An encoder does not, since the runtime would then fuse each residual into a norm that is slower.
    """
    words: dict[str, str] = {}
    names = [value.name for value in graph.inputs]
    apart = {"pixel_values": {0: "image_batch_size"}} if "input_ids" in names else {}
    if is_decoder := any(name.startswith(PAST) for name in names):
        apart["attention_mask"] = {1: "total_sequence_length"}
    for value in graph.inputs:
        own = axes(value.name) | apart.get(value.name, {})
        words |= {str(value.shape[axis]): word for axis, word in own.items()}
        value.shape = ir.Shape([own.get(axis, size) for axis, size in enumerate(value.shape)])
    for value in (value for node in graph for value in node.outputs):
        if value.shape is None or not (is_decoder or value.is_graph_output()):
            value.shape = value.type = None
            continue
        sizes = [size if isinstance(size, int) else words.get(str(size)) for size in value.shape]
        if value.name.startswith(PRESENT):
            sizes[2] = "total_sequence_length"
        value.shape = ir.Shape(sizes)


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter reports its stages and prints the graph of a failed trace. Its libraries warn of one another."""
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(logging.NOTSET)


def _root_cause(error: Exception) -> str:
    """With the model's own line that raised it, since the tracer's message speaks only of its symbols."""
    while isinstance(error.__cause__, Exception):
        error = error.__cause__
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if "model" in Path(frame.filename).name]
    places = (
        f"\nThe cause is `{frame.line}`, in {frame.name} of {Path(frame.filename).name}." for frame in frames[::-1]
    )
    return first_line(error)[:_LONGEST_CAUSE] + next(places, "")
