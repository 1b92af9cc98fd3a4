"""A matrix in a block type of another runtime. It lives only within a conversion, and no checkpoint holds one."""

import dataclasses
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import gguf
import torch
from torch import Tensor

from .base import Format
from .block_quantizer import BlockQuantizer
from .block_types import GGUF_TYPES, VLLM_TYPES, BlockType


@dataclasses.dataclass(frozen=True, eq=False)
class Blocks(Format):
    data: Tensor  # uint8 (rows, bytes): each row's blocks in turn
    like: Tensor  # empty, in the dtype of the decoded weights
    columns: int
    type_name: str

    quantizer: ClassVar[type[BlockQuantizer]]

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.data), self.columns

    @property
    def block_type(self) -> BlockType:
        return self.types_for(self.columns, [self.type_name])[0]

    @classmethod
    def types_for(cls, columns: int, names: Sequence[Any] | None = None) -> list[BlockType]:
        return cls.quantizer.types_for(columns, names)

    @classmethod
    def suits(cls, rows: int, columns: int) -> bool:
        return bool(cls.types_for(columns))

    def settings(self) -> dict[str, Any]:
        return {"type_name": self.type_name}

    @classmethod
    def empty(cls, rows: int, columns: int, type_name: str) -> Self:
        (kind,) = cls.types_for(columns, [type_name])
        return cls.pack(torch.zeros(rows, kind.row_bytes(columns), dtype=torch.uint8), columns, type_name)

    @classmethod
    def sized(cls, rows: int, columns: int, spare: int) -> Self:
        sizes = {each.name: rows * each.row_bytes(columns) for each in cls.types_for(columns)}
        return cls.empty(rows, columns, [name for name in sizes if sizes[name] <= min(sizes.values()) + spare][-1])

    @classmethod
    def pack(cls, data: Tensor, columns: int, type_name: str) -> Self:
        return cls(data, data.new_empty(0, dtype=torch.float32), columns, type_name)

    def check(self) -> None:
        """Any bytes are valid."""

    def decode(self, rows: Tensor) -> Tensor:
        return self.dequantize(self.data.index_select(0, rows)).to(self.like)

    @abstractmethod
    def dequantize(self, data: Tensor) -> Tensor: ...


class GGUFBlocks(Blocks):
    class quantizer(BlockQuantizer):
        every_type = GGUF_TYPES

    kind = "gguf"

    def dequantize(self, data: Tensor) -> Tensor:
        """By llama.cpp's own package, so that what is measured is what the bytes mean there."""
        if not len(data):
            return data.new_empty(0, self.columns)
        return torch.from_numpy(gguf.quants.dequantize(data.cpu().numpy(), gguf.GGMLQuantizationType[self.type_name]))


class VLLMBlocks(Blocks):
    class quantizer(BlockQuantizer):
        every_type = VLLM_TYPES

    kind = "vllm"

    def levels_and_scales(self, data: Tensor) -> tuple[Tensor, Tensor]:
        """(rows, groups, group) int8 and (rows, groups, 1) float16."""
        kind = self.block_type
        scales, codes = data.unflatten(1, (-1, kind.size)).split([2, kind.size - 2], 2)
        levels = codes if codes.shape[2] == kind.group else torch.cat([codes & 15, codes >> 4], 2) - 8
        return levels.view(torch.int8), scales.contiguous().view(torch.float16)

    def dequantize(self, data: Tensor) -> Tensor:
        levels, scales = self.levels_and_scales(data)
        return (levels * scales.float()).flatten(1)
