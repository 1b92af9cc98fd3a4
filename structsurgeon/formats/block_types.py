"""The block types of other runtimes: their levels, their scales, and how a block lies in bytes.

GGUF's layouts are those of ggml-common.h in llama.cpp.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..kernels.cpu.blocks import Grid


class Fields(NamedTuple):
    """Of many blocks, each as (blocks, bytes) uint8."""

    codes: Tensor  # one for each weight, counted from the lowest level
    scales: Tensor  # one for each group, counted from the least
    mins: Tensor
    unit: Tensor  # a float16: what a scale of 1 stands for, or in a block of one group its scale
    min_unit: Tensor


class BlockType(NamedTuple):
    name: str
    grid: Grid
    group: int  # columns that share a scale
    block: int  # columns that share a unit
    size: int  # bytes of a block
    layout: Callable[[Fields], tuple[Tensor, ...]]

    def row_bytes(self, columns: int) -> int:
        return columns // self.block * self.size


def _packed(values: Tensor, bits: int, run: int) -> Tensor:
    """The low `bits` of each value. A run of values lies in as many bytes, and the next run in the bits above."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=values.device)[:, None]
    return ((values & (2**bits - 1)).unflatten(1, (-1, 8 // bits, run)) << shifts).sum(2, dtype=torch.uint8).flatten(1)


def _nibbles(f: Fields) -> tuple[Tensor, ...]:
    return f.unit, _packed(f.codes, 4, f.codes.shape[1] // 2)


def _q5_0(f: Fields) -> tuple[Tensor, ...]:
    return f.unit, _packed(f.codes >> 4, 1, 1), _packed(f.codes, 4, 16)


def _bytes(f: Fields) -> tuple[Tensor, ...]:
    return f.unit, f.codes - 127


def _q2_k(f: Fields) -> tuple[Tensor, ...]:
    return f.scales | f.mins << 4, _packed(f.codes, 2, 32), f.unit, f.min_unit


def _q3_k(f: Fields) -> tuple[Tensor, ...]:
    scales = _packed(f.scales, 4, 8), _packed(f.scales >> 4, 2, 4)
    return _packed(f.codes >> 2, 1, 32), _packed(f.codes, 2, 32), *scales, f.unit


def _scales_and_mins(f: Fields) -> tuple[Tensor, ...]:
    """Six bits each. Those of the last four groups are split."""
    firsts = (each[:, :4] | each[:, 4:] >> 4 << 6 for each in (f.scales, f.mins))
    return f.unit, f.min_unit, *firsts, f.scales[:, 4:] & 15 | f.mins[:, 4:] << 4


def _q4_k(f: Fields) -> tuple[Tensor, ...]:
    return *_scales_and_mins(f), _packed(f.codes, 4, 32)


def _q5_k(f: Fields) -> tuple[Tensor, ...]:
    return *_scales_and_mins(f), _packed(f.codes >> 4, 1, 32), _packed(f.codes, 4, 32)


def _q6_k(f: Fields) -> tuple[Tensor, ...]:
    return _packed(f.codes, 4, 64), _packed(f.codes >> 4, 2, 32), f.scales - 127, f.unit


def _iq4_xs(f: Fields) -> tuple[Tensor, ...]:
    return f.unit, _packed(f.scales >> 4, 2, 1), _packed(f.scales, 4, 1), _packed(f.codes, 4, 16)


_NONLINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_BYTE = range(-127, 128)  # Some kernels negate a level.

GGUF_TYPES = (
    BlockType("Q2_K", Grid(range(4), 0, 15, 15), 16, 256, 84, _q2_k),
    BlockType("Q3_K", Grid(range(-4, 4), -32, 31), 16, 256, 110, _q3_k),
    BlockType("IQ4_XS", Grid(_NONLINEAR, -32, 31), 32, 256, 136, _iq4_xs),
    BlockType("Q4_0", Grid(range(-8, 8)), 32, 32, 18, _nibbles),
    BlockType("IQ4_NL", Grid(_NONLINEAR), 32, 32, 18, _nibbles),
    BlockType("Q4_K", Grid(range(16), 0, 63, 63), 32, 256, 144, _q4_k),
    BlockType("Q5_0", Grid(range(-16, 16)), 32, 32, 22, _q5_0),
    BlockType("Q5_K", Grid(range(32), 0, 63, 63), 32, 256, 176, _q5_k),
    BlockType("Q6_K", Grid(range(-32, 32), -127, 127), 16, 256, 210, _q6_k),
    BlockType("Q8_0", Grid(_BYTE), 32, 32, 34, _bytes),
)
# Their scales are positive, since Marlin with 8-bit activations misreads others.
VLLM_TYPES = tuple(
    BlockType(f"W{bits}A16-g{group}", Grid(levels, 0), group, group, 2 + group * bits // 8, layout)
    for bits, levels, layout in ((4, range(-8, 8), _nibbles), (8, _BYTE, _bytes))
    for group in (128, 64, 32)
)
