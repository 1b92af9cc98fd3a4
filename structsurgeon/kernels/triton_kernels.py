# mypy: ignore-errors
"""Triton kernels for the mixers and the packed core. Tested in Triton's interpreter, and not yet on a GPU.

Triton reads a kernel's annotations as types of its own, so tensors and sizes have none.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .packing import Form, Kind
from .reference import solve_pivots

_ROWS, _COLUMNS = 64, 64


@triton.jit
def _compose(first_gain, first_shift, gain, shift):
    """Two steps of the recurrence `z = gain * z + shift` as one."""
    return first_gain * gain, first_shift * gain + shift


@triton.jit
def _mix(y, orders, coefficients, pivots, width, DEPTH: tl.constexpr, SOLVE: tl.constexpr, BLOCK: tl.constexpr):
    """Every factor in one launch, in place. A program holds one token, and its barriers order reads and writes."""
    token = y + tl.program_id(0).to(tl.int64) * width
    i = tl.arange(0, BLOCK)
    inside, edge = i < width, i < width - 1
    for k in range(DEPTH):
        order, c = orders + k * width + i, coefficients + k * (width - 1) + i
        channel = tl.load(order, inside, 0).to(tl.int32)
        inside_token = inside & (channel >= 0) & (channel < width)
        z = tl.load(token + channel, inside_token, 0.0)
        ahead = tl.load(c, edge, 0.0)
        if SOLVE:
            pivot = tl.load(pivots + k * width + i, inside, 1.0)
            behind = tl.load(c - 1, inside & (i > 0), 0.0)
            _, z = tl.associative_scan((behind / pivot, z / pivot), 0, _compose)
            _, z = tl.associative_scan((ahead / pivot, z), 0, _compose, reverse=True)
        else:
            neighbour = tl.load(order + 1, edge, 0).to(tl.int32)
            z += ahead * tl.load(token + neighbour, edge & (neighbour >= 0) & (neighbour < width), 0.0)
        tl.debug_barrier()
        tl.store(token + channel, z, inside_token)
        tl.debug_barrier()


@triton.jit
def _bits(mask, row, column, rows, columns):
    inside = (row[:, None] < rows) & (column[None, :] < columns)
    byte = tl.load(mask + row[:, None] * ((columns + 7) // 8) + column[None, :] // 8, inside, 0).to(tl.int32)
    return (byte >> (column[None, :] % 8)) & 1


@triton.jit
def _count(mask, counts, rows, COLUMNS: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr):
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    count = tl.zeros((ROWS,), tl.int32)
    for start in range(0, COLUMNS, STEP):
        count += tl.sum(_bits(mask, row, start + tl.arange(0, STEP), rows, COLUMNS), 1)
    tl.store(counts + row, count, row < rows)


@triton.jit
def _product(
    x,
    values,
    mask,
    starts,
    y,
    tokens,
    rows,
    kept,
    COLUMNS: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
):
    """Each tile of the core is unpacked in registers: a value's place is the number of set bits before its own."""
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
    row = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    cursor = tl.load(starts + row, row < rows, 0)
    total = tl.zeros((TOKENS, ROWS), tl.float32)
    for start in range(0, COLUMNS, STEP):
        column = start + tl.arange(0, STEP)
        bits = _bits(mask, row, column, rows, COLUMNS)
        place = cursor[:, None] + tl.cumsum(bits, 1) - 1
        weights = tl.load(values + place, (bits == 1) & (place < kept), 0.0)
        inside = (token[:, None] < tokens) & (column[None, :] < COLUMNS)
        inputs = tl.load(x + token[:, None] * COLUMNS + column[None, :], inside, 0.0)
        total = tl.dot(inputs, tl.trans(weights), total, input_precision="ieee")
        cursor += tl.sum(bits, 1)
    inside = (token[:, None] < tokens) & (row[None, :] < rows)
    tl.store(y + token[:, None] * rows + row[None, :], total.to(y.dtype.element_ty), inside)


def apply_paths(x: Tensor, form: Form) -> Tensor:
    width, solve = x.shape[-1], form.kind == Kind.SOLVE
    y = x.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
    if y.numel() and width > 1:
        order, coefficients = form.order.contiguous().view(torch.int16), form.coefficients.float().contiguous()
        pivots, block = solve_pivots(coefficients) if solve else coefficients, triton.next_power_of_2(width)
        with torch.cuda.device_of(x):
            _mix[y.numel() // width,](y, order, coefficients, pivots, width, len(order), solve, block, num_warps=8)
    return y.to(x.dtype)


def sparse_product(x: Tensor, values: Tensor, mask: Tensor) -> Tensor:
    rows, columns, tokens = len(mask), x.shape[-1], x.shape[:-1].numel()
    y, counts = x.new_empty(*x.shape[:-1], rows), mask.new_empty(rows, dtype=torch.int64)
    if tokens:
        tile, blocks = (16 if tokens <= 16 else 64), triton.cdiv(rows, _ROWS)
        inputs, mask = x.to(values.dtype).contiguous(), mask.contiguous()
        with torch.cuda.device_of(x):
            _count[blocks,](mask, counts, rows, columns, _ROWS, _COLUMNS)
            tensors = inputs, values.contiguous(), mask, counts.cumsum(0) - counts, y
            sizes = tokens, rows, len(values), columns, tile, _ROWS, _COLUMNS
            _product[triton.cdiv(tokens, tile), blocks](*tensors, *sizes)
    return y
