# mypy: ignore-errors
"""The Triton kernel for a mixer's products or solves."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..packing import Form, Kind

_CHANNELS_A_WARP, _PIVOT_BLOCK = 256, 256


@triton.jit
def _compose(first_gain, first_shift, gain, shift):
    """Two steps of the recurrence `z = gain * z + shift` as one."""
    return first_gain * gain, first_shift * gain + shift


@triton.jit
def _pivots(coefficients, pivots, width, BLOCK: tl.constexpr):
    """Their recurrence is a contraction, so each pivot follows from the 28 coefficients before it."""
    k, i = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    pivot = tl.full((BLOCK,), 1.0, tl.float32)
    for back in tl.static_range(28, 0, -1):
        c = tl.load(coefficients + k * (width - 1) + i - back, (i >= back) & (i < width), 0.0).to(tl.float32)
        pivot = 1 - c * c / pivot
    tl.store(pivots + k * width + i, pivot, i < width)


@triton.jit
def _mix(x, work, y, orders, coefficients, pivots, width, DEPTH: tl.constexpr, BLOCK: tl.constexpr):
    """Every factor in one launch. A program holds one token in `work`, and its barriers order reads and writes."""
    start, i = tl.program_id(0).to(tl.int64) * width, tl.arange(0, BLOCK)
    inside, edge, token = i < width, i < width - 1, work + start
    tl.store(token + i, tl.load(x + start + i, inside).to(tl.float32), inside)
    for k in range(DEPTH):
        order, c = orders + k * width + i, coefficients + k * (width - 1) + i
        channel = tl.load(order, inside, -1).to(tl.int32)
        known = (channel >= 0) & (channel < width)
        ahead = tl.load(c, edge, 0.0).to(tl.float32)
        if pivots is not None:
            pivot = tl.load(pivots + k * width + i, inside, 1.0)
            behind = tl.load(c - 1, inside & (i > 0), 0.0).to(tl.float32)
            tl.debug_barrier()
            z = tl.load(token + channel, known, 0.0)
            _, z = tl.associative_scan((behind / pivot, z / pivot), 0, _compose)
            _, z = tl.associative_scan((ahead / pivot, z), 0, _compose, reverse=True)
        else:
            neighbour = tl.load(order + 1, edge, -1).to(tl.int32)
            tl.debug_barrier()
            z = tl.load(token + channel, known, 0.0)
            z += ahead * tl.load(token + neighbour, (neighbour >= 0) & (neighbour < width), 0.0)
        tl.debug_barrier()
        tl.store(token + channel, z, known)
    tl.debug_barrier()
    tl.store(y + start + i, tl.load(token + i, inside).to(y.dtype.element_ty), inside)


def apply_paths(x: Tensor, form: Form) -> Tensor:
    depth, width = form.order.shape[:2]
    if not x.numel() or width == 1:
        return x.clone(memory_format=torch.contiguous_format)
    y, pivots = x.new_empty(x.shape), None
    work = y if y.dtype is torch.float32 else torch.empty_like(y, dtype=torch.float32)
    order, coefficients = form.order.contiguous().view(torch.int16), form.coefficients.contiguous()
    block = 1 << (width - 1).bit_length()
    warps = min(32, max(1, block // _CHANNELS_A_WARP))
    with torch.cuda.device_of(x):
        if form.kind == Kind.SOLVE:
            pivots = work.new_empty(depth, width)
            _pivots[depth, math.ceil(width / _PIVOT_BLOCK)](coefficients, pivots, width, _PIVOT_BLOCK)
        tensors = x.contiguous(), work, y, order, coefficients, pivots
        _mix[x.numel() // width,](*tensors, width, depth, block, num_warps=warps, num_stages=1)
    return y
