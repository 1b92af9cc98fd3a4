# mypy: ignore-errors
"""What the cores' Triton kernels share: the matmul with a tile that was unpacked in registers.

Triton reads a kernel's annotations as types of its own, so in all these files tensors and sizes have none.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl


class Tiling(NamedTuple):
    """What one program holds at a time. All are powers of two, and `tokens` is 1 or at least 16."""

    tokens: int
    rows: int
    columns: int
    warps: int


def tiling_for(tilings: dict[int, Tiling], tokens: int, dtype: torch.dtype) -> Tiling | None:
    """The first that serves so many tokens. A tile of several takes the matrix units, which would round float32."""
    usable = (tiling for most, tiling in tilings.items() if tokens <= most)
    return next((tiling for tiling in usable if tiling.tokens == 1 or dtype != torch.float32), None)


@triton.jit
def no_sums(TOKENS: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr):
    """One token has a sum for each place in the tile, so that threads meet only once, in `store_sums`."""
    return tl.zeros((ROWS, STEP if TOKENS == 1 else TOKENS), tl.float32)


@triton.jit
def add_tile(sums, weights, x, token, tokens, column, COLUMNS: tl.constexpr):
    """`sums` plus the matmul of (ROWS, STEP) `weights` with these columns of these tokens."""
    inside = (token[:, None] < tokens) & (column[None, :] < COLUMNS)
    inputs = tl.load(x + token[:, None] * COLUMNS + column[None, :], inside, 0.0)
    if token.shape[0] == 1:
        sums += weights.to(tl.float32) * inputs.to(tl.float32)
    else:
        sums = tl.dot(weights.to(inputs.dtype), tl.trans(inputs), sums)
    return sums


@triton.jit
def store_sums(y, sums, token, tokens, row, rows):
    if token.shape[0] == 1:
        sums = tl.sum(sums, 1, keep_dims=True)
    inside = (row[:, None] < rows) & (token[None, :] < tokens)
    tl.store(y + token[None, :] * rows + row[:, None], sums.to(y.dtype.element_ty), inside)
