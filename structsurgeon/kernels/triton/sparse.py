# mypy: ignore-errors
"""Triton kernels for the sparse core: a value's place is the number of set bits before its own."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from ..packing import CoreForm
from .tiles import Tiling, add_tile, no_sums, store_sums, tiling_for

TILINGS = {2: Tiling(1, 4, 512, 4), 32: Tiling(16, 16, 256, 8)}
"""By the most tokens that each serves. For more, unpacking once for torch's dense matmul is faster."""
UNPACKING = Tiling(1, 4, 512, 4)


@triton.jit
def _bits(mask, row, rows, column, COLUMNS: tl.constexpr):
    inside = (row[:, None] < rows) & (column[None, :] < COLUMNS)
    byte = tl.load(mask + row[:, None] * ((COLUMNS + 7) // 8) + column[None, :] // 8, inside, 0).to(tl.int32)
    return (byte >> (column[None, :] % 8)) & 1


@triton.jit
def _count(mask, counts, rows, COLUMNS: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr):
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    count = tl.zeros((ROWS, STEP), tl.int32)
    for start in range(0, COLUMNS, STEP):
        count += _bits(mask, row, rows, start + tl.arange(0, STEP), COLUMNS)
    tl.store(counts + row, tl.sum(count, 1), row < rows)


@triton.jit
def _tile(values, mask, kept, cursor, row, rows, column, COLUMNS: tl.constexpr):
    """The tile's weights, and where each row's next values begin."""
    bits = _bits(mask, row, rows, column, COLUMNS)
    place = cursor[:, None] + tl.cumsum(bits, 1) - 1
    return tl.load(values + place, (bits == 1) & (place < kept), 0.0), cursor + tl.sum(bits, 1)


@triton.jit
def _matmul(
    x,
    y,
    values,
    mask,
    ends,
    kept,
    tokens,
    rows,
    COLUMNS: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
):
    token, row = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS), tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    cursor, sums = tl.load(ends + row - 1, (row > 0) & (row < rows), 0), no_sums(TOKENS, ROWS, STEP)
    for start in range(0, COLUMNS, STEP):
        column = start + tl.arange(0, STEP)
        weights, cursor = _tile(values, mask, kept, cursor, row, rows, column, COLUMNS)
        sums = add_tile(sums, weights, x, token, tokens, column, COLUMNS)
    store_sums(y, sums, token, tokens, row, rows)


@triton.jit
def _unpack(dense, values, mask, ends, kept, rows, COLUMNS: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr):
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    cursor = tl.load(ends + row - 1, (row > 0) & (row < rows), 0)
    for start in range(0, COLUMNS, STEP):
        column = start + tl.arange(0, STEP)
        weights, cursor = _tile(values, mask, kept, cursor, row, rows, column, COLUMNS)
        inside = (row[:, None] < rows) & (column[None, :] < COLUMNS)
        tl.store(dense + row[:, None].to(tl.int64) * COLUMNS + column[None, :], weights, inside)


def matmul(x: Tensor, form: CoreForm) -> Tensor:
    (values, mask), rows, columns, tokens = form.tensors, form.rows, form.columns, x.shape[:-1].numel()
    tiling = tiling_for(TILINGS, tokens, x.dtype)
    mask, counts = mask.contiguous(), mask.new_empty(rows, dtype=torch.int64)
    row_blocks, sizes = (math.ceil(rows / UNPACKING.rows),), (rows, columns, UNPACKING.rows, UNPACKING.columns)
    with torch.cuda.device_of(x):
        _count[row_blocks](mask, counts, *sizes, num_warps=UNPACKING.warps)
        core = values.contiguous(), mask, counts.cumsum_(0), values.numel()
        if tiling is None:
            dense = x.new_empty(rows, columns)
            _unpack[row_blocks](dense, *core, *sizes, num_warps=UNPACKING.warps)
            return nn.functional.linear(x, dense).to(x.dtype)
        y, grid = x.new_empty(*x.shape[:-1], rows), (math.ceil(tokens / tiling.tokens), math.ceil(rows / tiling.rows))
        _matmul[grid](x.contiguous(), y, *core, tokens, rows, columns, *tiling[:3], num_warps=tiling.warps)
    return y
