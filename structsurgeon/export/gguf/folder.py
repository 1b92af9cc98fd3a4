"""A folder with the GGUF file, a Modelfile, the card and the report."""

import functools
import math
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import gguf
import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from ...checkpoint.folder import staged
from ...checkpoint.save import write_records
from ...checkpoint.side_files import SideFiles
from ...formats.blocks import Blocks
from ...models.slots import EmbeddingSlot, Slot
from ...nn.linear import StructuredLinear
from ...registry import MODELFILE
from ...report.schema import Report
from ...surgery.runtime import Runtime
from .layout import FLOAT_TYPES, Entry, Layout
from .modelfile import modelfile
from .vocabulary import end_ids

_TOKENS, _POSITIONS, _LAST_NORM = "token_embd.weight", "position_embd.weight", "output_norm."


class GGUF(Runtime):
    name, computes_in_float32, rounds_activations = "gguf", True, True

    def __init__(self, model: PreTrainedModel, layout: Layout, name: str) -> None:
        self.model, self.layout = model, layout
        self.file = f"{re.sub(r'[^A-Za-z0-9_.-]+', '-', name).strip('.-') or 'model'}.gguf"
        self.rows, self.tensors = Counter[str](), dict[str, str]()
        for entry in layout.entries:
            joined = {self.tensors.get(part.slot.name) for part in entry.parts}  # by an earlier entry
            self.tensors |= {slot: entry.name for slot, tensor in self.tensors.items() if tensor in joined}
            for part in entry.parts:
                self.tensors[part.slot.name] = entry.name
                self.rows[part.slot.name] += part.height

    def why_unfit(self, slot: Slot) -> str | None:
        return None if slot.name in self.tensors else "llama.cpp needs it in floats, or not at all"

    def fused(self, slot: Slot) -> str:
        return self.tensors.get(slot.name, slot.name)

    def rows_written(self, slot: Slot) -> int:
        return self.rows[slot.name]

    def mean_row(self, slot: Slot, quantized: Sequence[Slot]) -> Tensor:
        """The tokens' mean moves into the position embedding. A tied head's logits then all shift alike."""
        tables, pair = {self.fused(each): each for each in quantized}, {_TOKENS, _POSITIONS}
        if not (self.layout.is_known and self.fused(slot) in pair and pair <= tables.keys()):
            return super().mean_row(slot, quantized)
        mean = tables[_TOKENS].weight.mean(0, dtype=torch.float32)
        return mean if self.fused(slot) == _TOKENS else -mean

    def scales_head(self, slot: Slot) -> bool:
        return self.layout.is_known and isinstance(slot, EmbeddingSlot) and bool(slot.heads)

    def other_bytes(self, quantized: Sequence[Slot]) -> int:
        names = {slot.name for slot in quantized}
        floats = (each for each in self.layout.entries if not (each.parts and each.parts[0].slot.name in names))
        padding = gguf.GGUF_DEFAULT_ALIGNMENT * (len(self.layout.entries) + 1)
        return self._header_bytes + sum(entry.float_bytes for entry in floats) + padding

    @functools.cached_property
    def _header_bytes(self) -> int:
        with TemporaryDirectory() as scratch:
            self._start(Path(scratch, self.file), [[] for _ in self.layout.entries]).close()
            return Path(scratch, self.file).stat().st_size

    @torch.no_grad()
    def save(self, processor: Any, report: Report, out: Path, side_files: SideFiles) -> None:
        named = self.model.named_modules(remove_duplicate=False)
        layers: dict[str, Any] = {
            n.removesuffix(".table"): each for n, each in named if isinstance(each, StructuredLinear)
        }
        matrices = [
            [layers[slot.name].core.matrix for slot, _ in entry.parts if slot.name in layers]
            for entry in self.layout.entries
        ]
        tokenizer = getattr(processor, "tokenizer", processor)
        with staged(out) as folder:
            writer = self._start(folder / self.file, matrices)
            try:
                for entry, own in zip(self.layout.entries, matrices, strict=True):
                    writer.write_tensor_data(self._bytes(entry, own).cpu().numpy())
            finally:
                writer.close()
            ends = end_ids(tokenizer, self.model) if tokenizer else []
            (folder / MODELFILE).write_text(modelfile(self.file, tokenizer, ends), encoding="utf-8", newline="\n")
            side_files.without_the_models().copy_into(folder, report)
            embeds = f"{self.layout.architecture}.pooling_type" in self.layout.metadata
            use = "embed" if embeds else "chat" if "tokenizer.chat_template" in self.layout.metadata else "complete"
            report["gguf"] = {"file": self.file, "use": use}
            write_records(folder, report, out, [folder / self.file])

    def _bytes(self, entry: Entry, matrices: Sequence[Blocks]) -> Tensor:
        if matrices:
            return torch.cat([matrix.data[rows] for matrix, (_, rows) in zip(matrices, entry.parts, strict=True)])
        floats, head = entry.floats(self.model), getattr(self.model.get_output_embeddings(), "table", None)
        if entry.name.startswith(_LAST_NORM) and head is not None and head.head_scales is not None:
            floats = floats / head.head_scales
        return floats.to(entry.dtype).contiguous().view(torch.uint8)

    def _start(self, file: Path, matrices: Sequence[Sequence[Blocks]]) -> gguf.GGUFWriter:
        """Write all but the tensors' data. An entry with no matrices is in floats."""
        writer, weights = gguf.GGUFWriter(file, self.layout.architecture), Counter[str]()
        for entry, own in zip(self.layout.entries, matrices, strict=True):
            kind = gguf.GGMLQuantizationType[own[0].type_name] if own else FLOAT_TYPES[entry.dtype]
            shape = gguf.quant_shape_to_byte_shape(entry.shape, kind)
            writer.add_tensor_info(entry.name, shape, np.dtype(np.uint8), math.prod(shape), kind)
            weights[kind.name] += math.prod(entry.shape)
        presets = {
            each.name.split("_", 1)[1].removesuffix("_M"): each for each in gguf.LlamaFileType if "_" in each.name
        }
        writer.add_file_type(presets[weights.most_common(1)[0][0]])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        for key, each in self.layout.metadata.items():
            writer.add_key_value(key, each.value, each.type, each.sub_type)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        return writer
