"""The butterfly: an orthogonal map that spreads every channel over all the others, and stores nothing.

Each of its ceil(log2 n) stages flips some signs, then maps channels i and i + n // 2 to their sum and difference over
√2, side by side. Of an odd number of channels, the last sits the stage out and moves to the front.
"""

import torch
from torch import Tensor

from ..integrations.pytorch import is_traced
from . import cpu
from .reference import widened

_CACHED = 2**17  # So many numbers stay in a CPU's cache through all the stages.


def signs(width: int, device: torch.device | None = None) -> Tensor:
    """(stages, width) of 1 and -1. Stage s reads bit 31 - s of MurmurHash3's finalizer, which the format fixes."""

    def times(hashes: Tensor, factor: int) -> Tensor:  # Modulo 2^32, with no overflow.
        return (hashes * (factor % 2**16) + hashes * (factor >> 16) % 2**16 * 2**16) % 2**32

    hashes = times(torch.arange(1, width + 1, device=device), 0x9E3779B1)
    hashes = times(hashes ^ (hashes // 2**16), 0x85EBCA6B)
    hashes = times(hashes ^ (hashes // 2**13), 0xC2B2AE35)
    places = 2 ** (31 - torch.arange((width - 1).bit_length(), device=device))
    return 1 - 2 * ((hashes ^ (hashes // 2**16)) // places[:, None] % 2)


def reference(x: Tensor, transposed: bool = False) -> Tensor:
    """On the last axis, in plain torch."""
    width = int(x.shape[-1])  # torch.jit.trace gives sizes as tensors.
    rows = widened(x).reshape(-1, width).T
    flips = signs(width, x.device).to(rows.dtype)[..., None]
    whole = torch.compiler.is_compiling() or is_traced() or not x.is_cpu
    panels = [rows] if whole else rows.split(max(16, _CACHED // width), 1)
    mixed = [(_backwards if transposed else _forwards)(panel.contiguous(), flips).T for panel in panels]
    return torch.cat(mixed).reshape(x.shape).to(x.dtype)


def _forwards(rows: Tensor, flips: Tensor) -> Tensor:
    """rows: (width, tokens). Whole rows move much faster than single entries."""
    half, both = len(rows) // 2, rows.new_tensor([[[1], [1]], [[1], [-1]]]) * 0.5**0.5
    for flip in flips:
        first, second = (slice(start, start + half) for start in (0, half))
        pairs = rows[first, None] * (flip[first, None] * both[0])
        pairs = pairs.addcmul(rows[second, None], flip[second, None] * both[1]).flatten(0, 1)
        rows = torch.cat([rows[-1:] * flip[-1:], pairs]) if len(rows) % 2 else pairs
    return rows


def _backwards(rows: Tensor, flips: Tensor) -> Tensor:
    odd = len(rows) % 2
    for flip in flips.flip(0):
        sums, differences = rows[odd::2] * 0.5**0.5, rows[odd + 1 :: 2] * 0.5**0.5
        rows = torch.cat([sums + differences, sums - differences, rows[:odd]]) * flip
    return rows


def butterfly(x: Tensor, transposed: bool = False) -> Tensor:
    """`x @ B.T`, or with `transposed` its inverse `x @ B`."""
    return (cpu.butterfly if cpu.supports(x) and not torch.compiler.is_compiling() else reference)(x, transposed)
