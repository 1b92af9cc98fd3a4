"""Matrix helpers shared by the fitting code."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np
import torch
from torch import Tensor

from .cpu import dense

_PANEL = 384
_LEAST_FOR_INTEGERS = 96  # rows or columns
_is_exact = ContextVar("is_exact", default=True)


@contextmanager
def fast_matmul(*, exact: bool) -> Iterator[None]:
    """Send the CPU's float32 matmuls to oneDNN, which is up to three times faster than MKL on AMD.

    torch does that only where the processor has bfloat16. The matmuls stay float32, except on Intel's AMX, where
    they round to bfloat16: enough for fitting, and left off if `exact`. So are the integers of `matmul`.
    """
    settings = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before = settings.fp32_precision
    has = torch.cpu.get_capabilities().get
    quick = has("avx512_bf16") and not (exact and has("amx_tile"))
    settings.fp32_precision = "bf16" if quick else "ieee"
    was_exact = _is_exact.set(exact)
    try:
        yield
    finally:
        settings.fp32_precision = before
        _is_exact.reset(was_exact)


def matmul(a: Tensor, b: Tensor, out: Tensor | None = None, sign: int = 1) -> Tensor:
    """`a @ b`, or `out` with that times `sign` added. To about four digits within an inexact `fast_matmul`."""
    is_plain = a.is_cpu and a.dtype == b.dtype == torch.float32 and not (a.requires_grad or b.requires_grad)
    if is_plain and not _is_exact.get() and min(*a.shape, *b.shape) >= _LEAST_FOR_INTEGERS and dense.is_faster():
        return dense.matmul(a, b, out, sign)
    return a @ b if out is None else out.add_(a @ b, alpha=sign)


def panels_size(width: int) -> int:
    """The values that hold a symmetric matrix as panels of rows, each cut off after the diagonal."""
    return sum((stop - start) * stop for start, stop in _panels(width))


def add_gram(panels: Tensor, rows: Tensor) -> None:
    """Add `rows.T @ rows`, for about half the work of the whole matmul."""
    columns = rows.T if dense.is_faster() else rows.T.contiguous()
    for start, stop, panel in _views(panels, len(columns)):
        matmul(columns[start:stop], columns[:stop].T, panel)


def from_panels(panels: Tensor, width: int) -> Tensor:
    matrix = panels.new_empty(width, width)
    for start, stop, panel in _views(panels, width):
        matrix[start:stop, :stop], matrix[:start, start:stop] = panel, panel[:, :start].T
    return matrix


def _panels(width: int) -> list[tuple[int, int]]:
    return [(start, min(start + _PANEL, width)) for start in range(0, width, _PANEL)]


def _views(panels: Tensor, width: int) -> Iterator[tuple[int, int, Tensor]]:
    parts = panels.split([(stop - start) * stop for start, stop in _panels(width)])
    for (start, stop), part in zip(_panels(width), parts, strict=True):
        yield start, stop, part.view(-1, stop)


def cholesky_(matrix: Tensor) -> bool:
    """Replaces a symmetric matrix with its lower factor, or spoils it and is False if it is not positive definite.

    By panels, so that most of the work is in matmuls, which can be quicker than LAPACK's.
    """
    for start, stop in _panels(len(matrix)):
        panel = matrix[start:, start:stop]
        with fast_matmul(exact=_is_exact.get() or not dense.is_faster()):  # bfloat16 would not do.
            matmul(matrix[start:, :start], matrix[start:stop, :start].T, panel, -1)
        corner, failed = torch.linalg.cholesky_ex(panel[: stop - start])
        if failed:
            return False
        matrix[stop:, start:stop] = torch.linalg.solve_triangular(
            corner.T, panel[stop - start :], upper=True, left=False
        )
        matrix[start:stop, start:stop], matrix[start:stop, stop:] = corner, 0
    return True


def kth_largest(values: Tensor, k: int) -> float:
    flat = values.flatten()
    place = len(flat) - k
    if flat.is_cpu:  # numpy's selection is several times faster than torch's.
        return float(np.partition(flat.numpy(), place)[place])
    return float(flat.topk(k, sorted=False).values.min())  # CUDA's `kthvalue` gives one vector one block of threads.
