"""The layout of a float file from llama.cpp's own converter. Each of its rows is found in the model by its values."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import gguf
import torch
from torch import Tensor
from transformers import PreTrainedModel

from ...errors import UserError, explained
from ...formats.base import PANEL, panels
from ...formats.blocks import GGUFBlocks
from ...models.slots import EmbeddingSlot, Projection, Slot
from ...models.walk import EXPERTS, find_slots
from .layout import ALWAYS_FLOAT32, FLOAT_TYPES, Layout, Part, bias_entry, constant_entry, matrix_entry

_REWRITTEN = ("GGUF.", "general.architecture", "general.alignment", "general.file_type", "general.quantization_version")
_LEAST_ROWS = 8


def layout_like(file: Path, model: PreTrainedModel) -> Layout:
    errors = OSError, ValueError, LookupError, OverflowError, MemoryError
    with explained(f"--like {file} cannot be read as a GGUF file", *errors):
        reader = gguf.GGUFReader(file, "c")
        architecture = reader.fields["general.architecture"].contents()
        fields = [field for name, field in reader.fields.items() if not name.startswith(_REWRITTEN)]
        values = {each.name: (each.contents(), *each.types) for each in fields if each.data}
    if "split.count" in values:
        raise UserError(f"--like {file} is one part of a split file. Join the parts with llama-gguf-split.")
    tensors = {tensor.name: _floats(tensor, file) for tensor in reader.tensors}
    # Where the converter wrote halves, it kept in float32 what llama.cpp needs so.
    narrowest = min((tensor.itemsize for tensor in tensors.values()), default=4)
    finder, entries = _Finder(model), {name: constant_entry(name, tensor) for name, tensor in tensors.items()}
    for name, tensor in tensors.items():
        is_matrix = name.endswith(".weight") and tensor.ndim > 1 and tensor.shape[-2] >= _LEAST_ROWS
        if not (is_matrix and GGUFBlocks.suits(*tensor.shape[-2:])):
            continue
        if name.endswith(ALWAYS_FLOAT32) or tensor.itemsize > narrowest:
            continue
        if not (parts := finder.parts_of(name, tensor.flatten(0, -2))):
            raise _foreign(file, name)
        entries[name] = matrix_entry(name, tensor.shape, tensor.dtype, parts)
        if any(slot.bias is not None for slot, _ in parts):
            name = f"{name.removesuffix('.weight')}.bias"
            if name not in tensors or not _is_bias_of(tensors[name], parts):
                raise _foreign(file, name)
            entries[name] = bias_entry(name, tensors[name].shape, parts)
    return Layout(architecture, {key: gguf.GGUFValue(*each) for key, each in values.items()}, [*entries.values()])


def _floats(tensor: gguf.ReaderTensor, file: Path) -> Tensor:
    dtype = next((dtype for dtype, kind in FLOAT_TYPES.items() if kind == tensor.tensor_type), None)
    if dtype is None:
        raise UserError(f"--like needs a file of floats, and in {file} {tensor.name} is {tensor.tensor_type.name}.")
    return torch.from_numpy(tensor.data).view(dtype)


def _foreign(file: Path, name: str) -> UserError:
    cause = "The file is from other weights, or llama.cpp's converter changes this architecture's values"
    return UserError(f"--like {file} does not have the model's own values as {name}. {cause}.")


def _is_bias_of(tensor: Tensor, parts: Sequence[Part]) -> bool:
    biases = [slot.bias[rows] for slot, rows in parts if slot.bias is not None]
    return torch.equal(torch.cat(biases).to(tensor), tensor.flatten())


def _lies_at(name: str, slot: Slot) -> bool:
    """This tells equal weights apart: those of repeated blocks, or an embedding and a head that is its copy."""
    if name.startswith("blk."):
        return str(slot.block).rpartition(".")[2] == name.split(".")[1]
    return isinstance(slot, EmbeddingSlot) and bool(slot.heads if name == "output.weight" else slot.lookups)


class _Finder:
    def __init__(self, model: PreTrainedModel) -> None:
        self.slots = defaultdict(list)
        for slot in find_slots(model, embeddings=True):
            if isinstance(slot, Projection | EmbeddingSlot) or slot.word == EXPERTS:
                self.slots[slot.weight.shape[1]].append(slot)
        self.hashes = dict[tuple[str, torch.dtype], Tensor]()

    def parts_of(self, name: str, matrix: Tensor) -> list[Part]:
        """Empty unless every row is found. Rows can be equal, so the slot that has the most of them is tried first."""
        wanted = _hashes(matrix, matrix.dtype)
        slots = sorted(self.slots[matrix.shape[1]], key=lambda slot: not _lies_at(name, slot))
        own = [self._hashes_of(slot, matrix.dtype) for slot in slots]
        if whole := [slot for slot, each in zip(slots, own, strict=True) if torch.equal(each, wanted)]:
            return [Part(whole[0])]
        owners, rows = torch.full_like(wanted, -1), torch.zeros_like(wanted)
        counts = [int(torch.isin(each, wanted).sum()) for each in own]
        for at in sorted((at for at, count in enumerate(counts) if count), key=lambda at: -counts[at]):
            ordered, order = own[at].sort(stable=True)
            places = torch.searchsorted(ordered, wanted).clamp_max_(len(order) - 1)
            found = (ordered[places] == wanted) & (owners < 0)
            owners[found], rows[found] = at, order[places[found]]
        if (owners < 0).any():
            return []
        runs = [(at, len([*run])) for at, run in itertools.groupby(owners.tolist())]
        return [Part(slots[at], each) for (at, _), each in zip(runs, rows.split([n for _, n in runs]), strict=True)]

    def _hashes_of(self, slot: Slot, dtype: torch.dtype) -> Tensor:
        if (slot.name, dtype) not in self.hashes:
            self.hashes[slot.name, dtype] = _hashes(slot.weight, dtype)
        return self.hashes[slot.name, dtype]


def _hashes(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """Of each row, as `dtype` holds it."""
    factors = torch.randint(2**62, matrix.shape[1:], generator=torch.Generator().manual_seed(0)) * 2 + 1
    parts = (matrix[panel].to(dtype).float().contiguous() for panel in panels(matrix.shape, PANEL))
    return torch.cat([(part.view(torch.int32) * factors).sum(1) for part in parts])
