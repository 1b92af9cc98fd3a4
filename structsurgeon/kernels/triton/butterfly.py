# mypy: ignore-errors
"""The Triton kernel for the butterfly, which kernels/butterfly.py defines, together with a core's column scales."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_LONGEST_STEP = 2048  # pairs of channels


@triton.jit
def _sign(channel, stage):
    hashed = (channel + 1).to(tl.uint32) * 0x9E3779B1
    hashed = (hashed ^ (hashed >> 16)) * 0x85EBCA6B
    hashed = (hashed ^ (hashed >> 13)) * 0xC2B2AE35
    return 1.0 - 2.0 * ((hashed ^ (hashed >> 16)).to(tl.int32) >> (31 - stage) & 1).to(tl.float32)


@triton.jit
def _stage(source, target, stage, WIDTH: tl.constexpr, STEP: tl.constexpr, TRANSPOSED: tl.constexpr):
    for start in range(0, WIDTH // 2, STEP):
        i = start + tl.arange(0, STEP)
        inside, j, pair = i < WIDTH // 2, i + WIDTH // 2, 2 * i + WIDTH % 2
        first, second = _sign(i, stage) * 0.5**0.5, _sign(j, stage) * 0.5**0.5
        if TRANSPOSED:
            a, b = tl.load(source + pair, inside, 0.0), tl.load(source + pair + 1, inside, 0.0)
            tl.store(target + i, (a + b) * first, inside)
            tl.store(target + j, (a - b) * second, inside)
        else:
            a, b = tl.load(source + i, inside, 0.0) * first, tl.load(source + j, inside, 0.0) * second
            tl.store(target + pair, a + b, inside)
            tl.store(target + pair + 1, a - b, inside)
    if WIDTH % 2:
        front = tl.arange(0, 1)
        last = front + (WIDTH - 1)
        moved = tl.load(source + (front if TRANSPOSED else last)) * _sign(last, stage)
        tl.store(target + (last if TRANSPOSED else front), moved)


@triton.jit
def _copy(source, target, scales, WIDTH: tl.constexpr, STEP: tl.constexpr, SCALED: tl.constexpr):
    for start in range(0, WIDTH, STEP):
        i = start + tl.arange(0, STEP)
        z = tl.load(source + i, i < WIDTH, 0.0).to(tl.float32)
        if SCALED:
            z *= tl.load(scales + i, i < WIDTH, 0.0).to(tl.float32)
        tl.store(target + i, z.to(target.dtype.element_ty), i < WIDTH)


@triton.jit
def _butterfly(
    x, work, y, scales, WIDTH: tl.constexpr, STAGES: tl.constexpr, STEP: tl.constexpr, TRANSPOSED: tl.constexpr
):
    """Every stage in one launch. A program moves one token to and fro between its two rows of `work`."""
    start = tl.program_id(0).to(tl.int64) * WIDTH
    own = work + 2 * start
    _copy(x + start, own, scales, WIDTH, STEP, not TRANSPOSED)
    for k in range(STAGES):
        tl.debug_barrier()
        stage = STAGES - 1 - k if TRANSPOSED else k
        _stage(own + k % 2 * WIDTH, own + (k + 1) % 2 * WIDTH, stage, WIDTH, STEP, TRANSPOSED)
    tl.debug_barrier()
    _copy(own + STAGES % 2 * WIDTH, y + start, scales, WIDTH, STEP, TRANSPOSED)


def scaled_butterfly(x: Tensor, scales: Tensor, y: Tensor, transposed: bool = False) -> Tensor:
    """Fills `y` with `(x * scales) @ B.T`, or if `transposed` with `x @ B * scales`, computed in float32."""
    width = len(scales)
    tokens, stages = x.numel() // width, (width - 1).bit_length()
    work, step = x.new_empty(tokens, 2, width, dtype=torch.float32), min(2 ** (stages - 1), _LONGEST_STEP)
    with torch.cuda.device_of(x):
        _butterfly[tokens,](x.contiguous(), work, y, scales.contiguous(), width, stages, step, transposed, num_warps=8)
    return y
