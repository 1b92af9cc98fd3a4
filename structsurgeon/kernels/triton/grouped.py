# mypy: ignore-errors
"""Triton kernels for grouped integers, whose layout is in formats/grouped.py.

They keep no state: a program finds its rows' codes by summing the bit widths before them, and searches for outliers.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from ..packing import CoreForm
from .tiles import Tiling, add_tile, no_sums, store_sums, tiling_for

TILINGS = {2: Tiling(1, 4, 512, 4), 16: Tiling(16, 16, 256, 4), 64: Tiling(32, 32, 128, 4)}
"""By the most tokens that each serves. For more, unpacking panels for torch's dense matmul is faster."""
UNPACKING = Tiling(1, 4, 512, 4)
PANEL = 2**25  # The most weights that are unpacked at once.
_PROGRAMS = 2048  # With one for every few rows of a vocabulary, summing the bit widths would outlast the matmul.


@triton.jit
def _lines_before(widths, row):
    """A row has one line of ceil(columns / 8) bytes for each bit of its codes."""
    total, start = tl.zeros((2048,), tl.int32), 0
    while start < row:
        i = start + tl.arange(0, 2048)
        total += tl.load(widths + i, i < row, 0).to(tl.int32)
        start += 2048
    return tl.sum(total)


@triton.jit
def _outliers_before(positions, count, target):
    """Each round probes 256 places, and leaves the answer in `first` to `first + span`."""
    first, span = 0, count
    while span > 0:
        stride = tl.cdiv(span, 256)
        i = first + (tl.arange(0, 256) + 1) * stride - 1
        first += stride * tl.sum(((i < count) & (tl.load(positions + i, i < count, 0) < target)).to(tl.int32))
        span = stride - 1
    return first


@triton.jit
def _plane_bytes(codes, first, bits, column, COLUMNS: tl.constexpr):
    """One plane's fields, for any number of columns. `first` is its first byte in each row, and `bits` may be 0."""
    group, j = column // 64, column % 64
    size = tl.maximum(tl.minimum((COLUMNS + 7) // 8 - 8 * group, 8) * bits, 1)
    byte = tl.load(codes + first + 8 * bits * group + j % size, (bits > 0) & (column < COLUMNS), 0)
    return (byte.to(tl.int32) >> (bits * (j // size))) & ((1 << bits) - 1)


@triton.jit
def _plane_words(words, first, bits, octet, COLUMNS: tl.constexpr):
    """The same for whole groups, where one 64-bit word holds the fields of eight columns, one in each byte."""
    within = octet % 8 & (bits - 1)
    word = tl.load(words + first + bits * (octet // 8) + within, (bits > 0) & (8 * octet < COLUMNS), 0)
    return (word >> (octet % 8 - within)) & (((1 << bits) - 1).to(tl.int64) * 0x0101010101010101)


@triton.jit
def _spread(first, second, third, fourth):
    return tl.interleave(tl.interleave(first, third), tl.interleave(second, fourth))


@triton.jit
def _level(code, centre, scale):
    """The code becomes digits of a float near 2**15, which is faster than converting it."""
    return ((code << 8 & 0xFF00 | 0x47000000).to(tl.float32, bitcast=True) - (32768 + centre)) * scale


@triton.jit
def _group_scales(scales, row, bits, group, COLUMNS: tl.constexpr):
    scale = tl.load(scales + row * ((COLUMNS + 63) // 64) + group, (bits > 0) & (64 * group < COLUMNS), 0)
    return ((scale.to(tl.int32) + 8 * (127 - 24)) << 20).to(tl.float32, bitcast=True)


@triton.jit
def _tile(codes, scales, row, bits, line, start, COLUMNS: tl.constexpr, STEP: tl.constexpr):
    """(ROWS, STEP) float32 weights, before outliers and column scales. A row of 0 bits reads nothing."""
    row, bits, line = row[:, None], bits[:, None], line[:, None].to(tl.int64)
    low = tl.where(bits == 8, 8, tl.where(bits >= 4, 4, bits & 2))
    centre = ((1 << bits) - 1).to(tl.float32) / 2
    if codes.dtype.element_ty == tl.int64:
        octet = start // 8 + tl.arange(0, STEP // 8)[None, :]
        word = _plane_words(codes, line * (COLUMNS // 64), low, octet, COLUMNS)
        word |= _plane_words(codes, (line + low) * (COLUMNS // 64), bits - low, octet, COLUMNS) << low
        quad = tl.interleave(word.to(tl.int32), (word >> 32).to(tl.int32))
        scale = _group_scales(scales, row, bits, octet // 8, COLUMNS)
        scale = tl.interleave(scale, scale)
        weights = _spread(
            _level(quad, centre, scale),
            _level(quad >> 8, centre, scale),
            _level(quad >> 16, centre, scale),
            _level(quad >> 24, centre, scale),
        )
    else:
        column = start + tl.arange(0, STEP)[None, :]
        code = _plane_bytes(codes, line * ((COLUMNS + 7) // 8), low, column, COLUMNS)
        code |= _plane_bytes(codes, (line + low) * ((COLUMNS + 7) // 8), bits - low, column, COLUMNS) << low
        weights = _level(code, centre, _group_scales(scales, row, bits, column // 64, COLUMNS))
    return weights


@triton.jit
def _scales_of(column_scales, column, COLUMNS: tl.constexpr):
    return tl.load(column_scales + column, column < COLUMNS, 0.0).to(tl.float32)


@triton.jit
def _outliers(positions, values, column_scales, count, cursor, end, COLUMNS: tl.constexpr, STEP: tl.constexpr):
    """The row, column and weight of up to STEP outliers from `cursor` on, in rows before `end`, and their number."""
    i = cursor + tl.arange(0, STEP)
    position = tl.load(positions + i, i < count, -1)
    taken = (position >= 0) & (position // COLUMNS < end)
    column = tl.where(taken, position % COLUMNS, COLUMNS)
    weight = tl.load(values + i, taken, 0.0).to(tl.float32) * _scales_of(column_scales, column, COLUMNS)
    return position // COLUMNS, column, weight, tl.sum(taken.to(tl.int32))


@triton.jit(do_not_specialize=["count", "tokens"])
def _matmul(
    x,
    y,
    codes,
    widths,
    scales,
    column_scales,
    positions,
    values,
    count,
    tokens,
    rows,
    BLOCKS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
):
    """A program takes BLOCKS blocks of rows. A block's outliers are further tiles, with one entry in each column."""
    token, first = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS), tl.program_id(1) * (BLOCKS * ROWS)
    lines, cursor = _lines_before(widths, first), _outliers_before(positions, count, first.to(tl.int64) * COLUMNS)
    for block in range(BLOCKS):
        row = first + block * ROWS + tl.arange(0, ROWS)
        bits = tl.load(widths + row, row < rows, 0).to(tl.int32)
        line, sums = lines + tl.cumsum(bits, 0) - bits, no_sums(TOKENS, ROWS, STEP)
        lines += tl.sum(bits)
        for start in range(0, COLUMNS, STEP):
            column = start + tl.arange(0, STEP)
            weights = _tile(codes, scales, row, bits, line, start, COLUMNS, STEP)
            weights *= _scales_of(column_scales, column, COLUMNS)[None, :]
            sums = add_tile(sums, weights, x, token, tokens, column, COLUMNS)
        more, end = cursor < count, first + (block + 1) * ROWS
        while more:
            at, place, weight, taken = _outliers(positions, values, column_scales, count, cursor, end, COLUMNS, STEP)
            entries = tl.where(row[:, None] == at[None, :], weight[None, :], 0.0)
            sums = add_tile(sums, entries, x, token, tokens, place, COLUMNS)
            cursor += taken
            more = taken == STEP
        store_sums(y, sums, token, tokens, row, rows)


@triton.jit(do_not_specialize=["count", "begin"])
def _unpack(
    dense,
    picks,
    codes,
    widths,
    scales,
    column_scales,
    positions,
    values,
    count,
    begin,
    end,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
):
    """The rows from `begin` to `end`, or with `picks` one row for each program. A pick out of range gives NaN."""
    slot = tl.program_id(0) * ROWS
    first = begin + slot
    if picks is not None:
        pick = tl.load(picks + slot)
        first = tl.where((pick >= 0) & (pick < end), pick, end).to(tl.int32)
    dense += slot.to(tl.int64) * COLUMNS
    i = tl.arange(0, ROWS)
    row = first + i
    bits = tl.load(widths + row, row < end, 0).to(tl.int32)
    line = _lines_before(widths, first) + tl.cumsum(bits, 0) - bits
    for start in range(0, COLUMNS, STEP):
        column = start + tl.arange(0, STEP)
        weights = _tile(codes, scales, row, bits, line, start, COLUMNS, STEP)
        weights *= _scales_of(column_scales, column, COLUMNS)[None, :]
        inside = column[None, :] < COLUMNS
        if picks is not None:
            weights = tl.where(first < end, weights, float("nan"))
        else:
            inside &= row[:, None] < end
        tl.store(dense + i[:, None] * COLUMNS + column[None, :], weights, inside)
    tl.debug_barrier()
    cursor, last = _outliers_before(positions, count, first.to(tl.int64) * COLUMNS), tl.minimum(first + ROWS, end)
    more = cursor < count
    while more:
        at, place, weight, taken = _outliers(positions, values, column_scales, count, cursor, last, COLUMNS, 256)
        entry, mine = dense + (at - first) * COLUMNS + place, (place < COLUMNS) & (at >= first)
        grid_value = tl.load(entry, mine, 0.0).to(tl.float32)
        tl.debug_barrier()  # Several threads may hold one outlier.
        tl.store(entry, grid_value + weight, mine)
        cursor += taken
        more = taken == 256


def _arguments(form: CoreForm) -> tuple[Tensor | int, ...]:
    codes, *others = (tensor.contiguous() for tensor in form.tensors)
    if form.columns % 64 == codes.data_ptr() % 8 == codes.storage_offset() % 8 == 0:
        codes = codes.view(torch.int64)
    return codes, *others, others[-1].numel()


def matmul(x: Tensor, form: CoreForm) -> Tensor:
    rows, columns, tokens = form.rows, form.columns, x.shape[:-1].numel()
    tiling = tiling_for(TILINGS, tokens, x.dtype)
    if tiling is None:
        return _by_panels(x, form)
    blocks, y = math.ceil(rows / (tiling.rows * _PROGRAMS)), x.new_empty(*x.shape[:-1], rows)
    grid = math.ceil(tokens / tiling.tokens), math.ceil(rows / (tiling.rows * blocks))
    sizes = tokens, rows, blocks, columns, *tiling[:3]
    with torch.cuda.device_of(x):
        _matmul[grid](x.contiguous(), y, *_arguments(form), *sizes, num_warps=tiling.warps)
    return y


def _by_panels(x: Tensor, form: CoreForm) -> Tensor:
    rows, columns, arguments = form.rows, form.columns, _arguments(form)
    height = max(1, PANEL // columns // 64) * 64
    panel, parts = x.new_empty(min(rows, height), columns), []
    with torch.cuda.device_of(x):
        for begin in range(0, rows, height):
            end = min(begin + height, rows)
            sizes = begin, end, columns, UNPACKING.rows, UNPACKING.columns
            _unpack[math.ceil((end - begin) / UNPACKING.rows),](
                panel, None, *arguments, *sizes, num_warps=UNPACKING.warps
            )
            parts.append(nn.functional.linear(x, panel[: end - begin]))
    return (parts[0] if len(parts) == 1 else torch.cat(parts, -1)).to(x.dtype)


def look_up(form: CoreForm, picks: Tensor) -> Tensor:
    found = form.empty_rows(picks)
    if picks.numel():
        with torch.cuda.device_of(found):
            _unpack[picks.numel(),](found, picks.contiguous(), *_arguments(form), 0, form.rows, form.columns, 1, 1024)
    return found
