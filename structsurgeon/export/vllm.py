"""A converted model as a compressed-tensors checkpoint, for vLLM, SGLang and stock transformers."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import compressed_tensors
import torch
from compressed_tensors.compressors import PackedQuantizationCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme
from torch import nn
from transformers import PreTrainedModel

from ..checkpoint.loader import unmark_converted
from ..checkpoint.save import save_checkpoint
from ..checkpoint.side_files import SideFiles
from ..checkpoint.size import size_of
from ..errors import UserError
from ..formats.block_types import VLLM_TYPES, BlockType
from ..models.precision import HALVES, in_stored_precision
from ..models.slots import EXPERTS, Projection, Slot
from ..models.walk import find_slots
from ..nn.linear import StructuredLinear
from ..report.schema import Report
from ..surgery.runtime import Runtime

_FORMAT = "pack-quantized"
_FUSED = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)
_MORE_BYTES = 260  # of a layer, beside its name twice: its shape, and two more entries in a file's header


class VLLM(Runtime):
    name, least_bits = "vllm", 4.0

    def __init__(self, model: PreTrainedModel) -> None:
        if any(EXPERTS in slot.patterns for slot in find_slots(model, embeddings=False)):
            raise UserError("--runtime vllm cannot write a mixture of experts. --runtime gguf takes one.")
        has_towers = model.config.get_text_config() is not model.config and model.can_generate()
        self.model, self.text_modules = model, {*(model.get_decoder() if has_towers else model).modules()}

    def why_unfit(self, slot: Slot) -> str | None:
        if not (isinstance(slot, Projection) and isinstance(slot.module, nn.Linear)):
            return "vLLM's kernels take only Linear layers, but for the head"
        return None if slot.module in self.text_modules else "outside the language model"

    def fused(self, slot: Slot) -> str:
        parent, _, own = slot.name.rpartition(".")
        return next((f"{parent}.{'+'.join(names)}" for names in _FUSED if own in names), slot.name)

    def only_types(self, bits: float | None) -> tuple[str, ...] | None:
        return tuple(kind.name for kind in VLLM_TYPES if _bits(kind) == bits) or None

    def other_bytes(self, quantized: Sequence[Slot]) -> int:
        with in_stored_precision(self.model):
            whole = size_of(self.model).bytes
        return whole + sum(_MORE_BYTES + 2 * len(slot.name) - slot.weight.nbytes for slot in quantized)

    @torch.no_grad()
    def save(self, processor: Any, report: Report, out: Path, side_files: SideFiles) -> None:
        model, dtype, names = self.model, self.model.dtype, defaultdict(list)
        floats = [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]
        unmark_converted(model)
        layers: dict[str, Any] = {n: each for n, each in model.named_modules() if isinstance(each, StructuredLinear)}
        for name, layer in layers.items():
            names[kind := layer.core.matrix.block_type].append(name)
            model.set_submodule(name, _packed(layer, _scheme(kind, [name]), dtype))
        # vLLM tries a class before the names of a fused layer's parts, so only a lone scheme can go by the class.
        schemes = [_scheme(kind, own if len(names) > 1 else ["Linear"]) for kind, own in names.items()]
        config = QuantizationConfig(
            config_groups={f"group_{at}": scheme for at, scheme in enumerate(schemes)},
            format=_FORMAT,
            quantization_status="compressed",
            ignore=floats,
        )
        model.config.quantization_config = {**config.model_dump(mode="json"), "version": compressed_tensors.__version__}
        save_checkpoint(model, processor, report, out, side_files)


def _bits(kind: BlockType) -> int:
    return (len(kind.grid.levels) - 1).bit_length()


def _scheme(kind: BlockType, targets: list[str]) -> QuantizationScheme:
    weights = QuantizationArgs(
        num_bits=_bits(kind), type="int", symmetric=True, strategy="group", group_size=kind.group
    )
    return QuantizationScheme(targets=targets, weights=weights, format=_FORMAT)


def _packed(layer: Any, scheme: QuantizationScheme, dtype: torch.dtype) -> nn.Module:
    """It only holds the tensors. Both 16-bit formats hold the scales exactly."""
    levels, scales = layer.core.matrix.levels_and_scales(layer.core.data)
    dense = {"weight": (levels * scales.float()).flatten(1), "weight_scale": scales[..., 0].float()}
    tensors, holder = PackedQuantizationCompressor.compress(dense, scheme), nn.Module()
    tensors["weight_scale"] = tensors["weight_scale"].to(dtype if dtype in HALVES else torch.float16)
    for name, tensor in {**tensors, "bias": layer.bias}.items():
        holder.register_buffer(name, tensor)
    return holder
