# mypy: ignore-errors
"""Triton kernels for trellis codes, whose layout is in formats/trellis.py.

Each call sorts the rates on the GPU, to find the tiles. A row's place is its index in that order.
"""

import functools
import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from .. import trellis_code
from ..packing import CoreForm
from .butterfly import scaled_butterfly
from .tiles import Tiling, add_tile, no_sums, store_sums, tiling_for

TILINGS = {2: Tiling(1, 16, 256, 8), 16: Tiling(16, 16, 256, 8), 64: Tiling(32, 32, 128, 8)}
"""By the most tokens that each serves. For more, panels are unpacked for torch's dense matmul."""
UNPACKING = Tiling(1, 4, 512, 4)
PANEL = 2**25  # The most weights that are unpacked at once.
_TILE, _WINDOWS = tl.constexpr(trellis_code.TILE), tl.constexpr(trellis_code.WINDOWS)


class _Core(NamedTuple):
    """The kernels' arguments, in their order."""

    codes: Tensor
    rates: Tensor
    scales: Tensor
    tail: Tensor
    levels: Tensor  # (rates, WINDOWS)
    ends: Tensor  # (tiles,): the planes up to the end of each
    rows: int
    coded_columns: int
    columns: int


@triton.jit
def _streams(rates, ends, row, place, known):
    """Each row's rate, its tile's first plane, and the bit of a column at which its window ends."""
    rate = tl.load(rates + row, known, 2).to(tl.int32)
    first = tl.load(ends + place // _TILE, known, 2) - rate
    return rate[:, None], first[:, None], ((place % _TILE + 1).to(tl.int32) * rate // 2)[:, None]


@triton.jit
def _coded_levels(codes, levels, rate, first, end, known, column, CODED: tl.constexpr):
    """(ROWS, STEP). A window lies in three bytes, of which the first two may be the previous column's."""
    column, last = column[None, :], (end - 1) // 8
    inside = known[:, None] & (column < CODED)
    word = tl.zeros(inside.shape, tl.int32)
    for back in tl.static_range(3):
        byte = last - back
        at = column - (byte < 0).to(tl.int32)
        found = tl.load(codes + (first + (byte + rate) % rate) * CODED + at, inside & (at >= 0), 0)
        word |= found.to(tl.int32) << 8 * back
    window = word >> (8 * last + 8 - end) & (_WINDOWS - 1)
    return tl.load(levels + rate * _WINDOWS + window, inside, 0.0).to(tl.float32)


@triton.jit
def _tail_levels(tail, row, known, TAIL: tl.constexpr, STEP: tl.constexpr):
    """(ROWS, STEP). Byte by byte, since a loaded tensor may begin at an odd address."""
    column = tl.arange(0, STEP)[None, :]
    entry, inside = tail + 2 * (row[:, None] * TAIL + column), known[:, None] & (column < TAIL)
    bits = tl.load(entry, inside, 0).to(tl.uint16) | tl.load(entry + 1, inside, 0).to(tl.uint16) << 8
    return bits.to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _row_scales(scales, row, known):
    return ((tl.load(scales + row, known, 0).to(tl.int32) + 8 * (127 - 24)) << 20).to(tl.float32, bitcast=True)[:, None]


@triton.jit(do_not_specialize=["tokens"])
def _matmul(
    x,
    y,
    order,
    tokens,
    codes,
    rates,
    scales,
    tail,
    levels,
    ends,
    rows,
    CODED: tl.constexpr,
    COLUMNS: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
):
    """A program takes whole tiles of the code. Levels are exact in 16 bits, so the rows' scales come last."""
    token, place = tl.program_id(1) * TOKENS + tl.arange(0, TOKENS), tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    known = place < rows
    row, sums = tl.load(order + place, known, rows), no_sums(TOKENS, ROWS, STEP)
    rate, first, end = _streams(rates, ends, row, place, known)
    for start in range(0, CODED, STEP):
        column = start + tl.arange(0, STEP)
        weights = _coded_levels(codes, levels, rate, first, end, known, column, CODED)
        sums = add_tile(sums, weights, x, token, tokens, column, COLUMNS)
    if CODED < COLUMNS:
        weights = _tail_levels(tail, row, known, COLUMNS - CODED, STEP)
        sums = add_tile(sums, weights, x, token, tokens, CODED + tl.arange(0, STEP), COLUMNS)
    store_sums(y, sums * _row_scales(scales, row, known), token, tokens, row, rows)


@triton.jit(do_not_specialize=["count"])
def _unpack(
    dense,
    picks,
    places,
    count,
    codes,
    rates,
    scales,
    tail,
    levels,
    ends,
    rows,
    CODED: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
):
    """The picked rows, before the butterfly and the column scales. A pick out of range gives NaN."""
    slot = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    row = tl.load(picks + slot, slot < count, 0).to(tl.int64)
    known, wanted = (row >= 0) & (row < rows), slot[:, None] < count
    rate, first, end = _streams(rates, ends, row, tl.load(places + row, known, 0), known)
    scale = tl.where(known[:, None], _row_scales(scales, row, known), float("nan"))
    lines = dense + slot[:, None].to(tl.int64) * COLUMNS
    for start in range(0, CODED, STEP):
        column = start + tl.arange(0, STEP)
        weights = _coded_levels(codes, levels, rate, first, end, known, column, CODED)
        tl.store(lines + column[None, :], weights * scale, wanted & (column[None, :] < CODED))
    if CODED < COLUMNS:
        uncoded = CODED + tl.arange(0, STEP)[None, :]
        weights = _tail_levels(tail, row, known, COLUMNS - CODED, STEP)
        tl.store(lines + uncoded, weights * scale, wanted & (uncoded < COLUMNS))


@functools.cache
def _levels_on(device: torch.device) -> Tensor:
    return trellis_code.LEVELS.to(device, torch.float16)


def _sorted(form: CoreForm) -> tuple[_Core, Tensor]:
    """With the row at each place."""
    codes, rates, scales, tail = (tensor.contiguous() for tensor in form.tensors[:4])
    ordered, order = rates.sort(descending=True, stable=True)
    ends, sizes = ordered[:: trellis_code.TILE].cumsum(0), (form.rows, form.columns - tail.shape[1], form.columns)
    return _Core(codes, rates, scales, tail, _levels_on(codes.device), ends, *sizes), order


def _places(order: Tensor) -> Tensor:
    return torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))


def _decode(core: _Core, places: Tensor, picks: Tensor, dtype: torch.dtype) -> Tensor:
    count = picks.numel()
    dense, grid = picks.new_empty(count, core.columns, dtype=dtype), (math.ceil(count / UNPACKING.rows),)
    with torch.cuda.device_of(dense):
        _unpack[grid](dense, picks.contiguous(), places, count, *core, *UNPACKING[1:3], num_warps=UNPACKING.warps)
    return dense


def matmul(x: Tensor, form: CoreForm) -> Tensor:
    tokens = x.shape[:-1].numel()
    mixed, (core, order) = scaled_butterfly(x, form.floats[0], x.new_empty(x.shape)), _sorted(form)
    tiling = tiling_for(TILINGS, tokens, x.dtype)
    if tiling is None:
        return _by_panels(mixed, core, _places(order))
    y = x.new_empty(*x.shape[:-1], form.rows)
    grid = math.ceil(form.rows / tiling.rows), math.ceil(tokens / tiling.tokens)
    with torch.cuda.device_of(x):
        _matmul[grid](mixed, y, order, tokens, *core, *tiling[:3], num_warps=tiling.warps)
    return y


def _by_panels(mixed: Tensor, core: _Core, places: Tensor) -> Tensor:
    panels = torch.arange(core.rows, device=mixed.device).split(max(1, PANEL // core.columns // 64) * 64)
    parts = [nn.functional.linear(mixed, _decode(core, places, rows, mixed.dtype)) for rows in panels]
    return (parts[0] if len(parts) == 1 else torch.cat(parts, -1)).to(mixed.dtype)


def look_up(form: CoreForm, picks: Tensor) -> Tensor:
    found = form.empty_rows(picks)
    if not picks.numel():
        return found
    core, order = _sorted(form)
    return scaled_butterfly(_decode(core, _places(order), picks, torch.float32), form.floats[0], found, transposed=True)
