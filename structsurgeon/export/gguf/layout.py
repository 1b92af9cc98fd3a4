"""What a GGUF file holds, and where in the model each of its tensors comes from."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import gguf
import torch
from torch import Tensor, nn

from ...errors import UserError
from ...models.slots import Slot

FLOAT_TYPES = {
    torch.float32: gguf.GGMLQuantizationType.F32,
    torch.float16: gguf.GGMLQuantizationType.F16,
    torch.bfloat16: gguf.GGMLQuantizationType.BF16,
}
ALWAYS_FLOAT32 = (
    "token_types.weight",
    "ffn_gate_inp.weight",
)  # llama.cpp adds the first as it is, and routes by the other.


class Part(NamedTuple):
    slot: Slot
    rows: Tensor | slice = slice(None)

    @property
    def height(self) -> int:
        return len(torch.arange(len(self.slot.weight))[self.rows])


class Entry(NamedTuple):
    """One tensor of the file."""

    name: str
    shape: tuple[int, ...]  # as torch has it
    dtype: torch.dtype  # unless it is quantized
    floats: Callable[[nn.Module], Tensor]  # from the converted model
    parts: Sequence[Part] = ()  # Where it can be quantized, its rows in turn.

    @property
    def float_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Layout(NamedTuple):
    architecture: str
    metadata: dict[str, gguf.GGUFValue]
    entries: list[Entry]
    is_known: bool = False  # We know what llama.cpp computes with the entries, so some can take a part of others.


def constant_entry(name: str, tensor: Tensor) -> Entry:
    return Entry(name, (*tensor.shape,), tensor.dtype, lambda _: tensor)


def matrix_entry(name: str, shape: Sequence[int], dtype: torch.dtype, parts: Sequence[Part]) -> Entry:
    def floats(_: nn.Module) -> Tensor:
        return torch.cat([slot.weight[rows] for slot, rows in parts])

    return Entry(name, (*shape,), dtype, floats, parts)


def bias_entry(name: str, shape: Sequence[int], parts: Sequence[Part]) -> Entry:
    """A quantized layer's bias takes up its error on the mean input."""

    def floats(model: Any) -> Tensor:
        modules = dict(model.named_modules())
        return torch.cat([modules.get(slot.name, slot).bias[rows] for slot, rows in parts])

    return Entry(name, (*shape,), torch.float32, floats)


def typed(values: dict[str, Any]) -> dict[str, gguf.GGUFValue]:
    """None is left out, and a lone integer is unsigned."""
    kinds = {key: gguf.GGUFValueType.get_type(value) for key, value in values.items() if value is not None}
    unsigned = {gguf.GGUFValueType.INT32: gguf.GGUFValueType.UINT32}
    return {key: gguf.GGUFValue(values[key], unsigned.get(kind, kind)) for key, kind in kinds.items()}


def _refusal(what: str, cause: str) -> UserError:
    advice = "If llama.cpp's convert_hf_to_gguf.py takes the model, pass the float file from that as --like."
    return UserError(f"--runtime gguf cannot write this {what} exactly: {cause}. {advice}")


refused_model, refused_tokenizer = (functools.partial(_refusal, what) for what in ("model", "tokenizer"))
