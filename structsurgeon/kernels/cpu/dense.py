"""c/dense.c: a matmul of dense floats through 16-bit integers, for work that needs about four digits."""

import struct

import torch
from torch import Tensor

from . import library

_DENSE = struct.Struct("P4qP4q5q3P")  # `Dense` in c/dense.c
_AT_ONCE = 2**22  # values of `a`, whose integers take memory


def is_faster() -> bool:
    """Than float32. AVX-512 without VNNI gains nothing, and Intel's AMX does better in bfloat16."""
    return library.instruction_set() in ("avx2", "avx512-vnni") and not torch.cpu.get_capabilities().get("amx_tile")


def matmul(a: Tensor, b: Tensor, out: Tensor | None = None, sign: int = 1) -> Tensor:
    """`a @ b` in float32. With `out`, that times `sign` is added to it."""
    is_fit = out is None or (out.shape == (len(a), b.shape[1]) and out.dtype == torch.float32 and out.stride(1) == 1)
    if a.shape[1] != len(b) or not is_fit or not library.supports(a, b, out, gradients=True):
        raise ValueError(f"These are no plain matrices to multiply: {[*a.shape]} and {[*b.shape]}.")
    adds, out = (0, a.new_empty(len(a), b.shape[1], dtype=torch.float32)) if out is None else (sign, out)
    a, b = (each if 1 in each.stride() else each.contiguous() for each in (a, b.T))
    settings = a.shape[1], library.instruction_set() == "avx512-vnni", torch.get_num_threads(), out.stride(0), adds
    height = max(1200, _AT_ONCE // max(1, a.shape[1]))
    for part, sums in zip(a.split(height), out.split(height), strict=True):
        if library.load().dense_matmul(
            _DENSE.pack(*_described(part), *_described(b), *settings, sums.data_ptr(), 0, 0)
        ):
            raise MemoryError("There is no memory for a matmul.")
    return out


def _described(matrix: Tensor) -> tuple[int, ...]:
    return matrix.data_ptr(), library.TYPES[matrix.dtype], len(matrix), *matrix.stride()
