"""What the kernels compute, in plain torch: differentiable, on any device and in any precision."""

import torch
from torch import Tensor, nn

from .packing import Form, Kind, unpack_mask, unpack_order


def widened(x: Tensor) -> Tensor:
    """`x` in float32 or better."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def sparse_to_dense(values: Tensor, mask: Tensor, columns: int) -> Tensor:
    """The (rows, columns) matrix that holds `values`, row by row, at the bits of the packed `mask`."""
    kept = unpack_mask(mask, columns)
    return values.new_zeros(kept.shape).masked_scatter(kept, values)


def apply_paths(x: Tensor, form: Form) -> Tensor:
    """The products or solves of `form` on the last axis of `x`."""
    assert form.order is not None
    width = x.shape[-1]
    rows = widened(x).reshape(-1, width).T.contiguous()  # Whole rows move much faster than single entries.
    place = torch.arange(width, device=x.device)  # The row that holds each channel.
    for order, c in zip(unpack_order(form.order), form.coefficients.to(rows.dtype), strict=True):
        rows = rows.index_select(0, place[order])
        place = order.argsort()
        if form.kind == Kind.SOLVE:
            rows = _solve_tridiagonal(c[:, None], rows)
        else:
            rows = torch.cat([torch.addcmul(rows[:-1], c[:, None], rows[1:]), rows[-1:]])
    return rows.index_select(0, place).T.contiguous().view(x.shape).to(x.dtype)


def solve_pivots(coefficients: Tensor) -> Tensor:
    """The (depth, width) pivots of the solves. Their recurrence is a contraction, so it can run everywhere at once."""
    pivots, squares = coefficients.new_ones(len(coefficients), coefficients.shape[1] + 1), coefficients.square()
    for _ in range(28):
        pivots[:, 1:] = 1 - squares / pivots[:, :-1]
    return pivots


def _solve_tridiagonal(c: Tensor, rows: Tensor) -> Tensor:
    """Solve `z[i] - c[i-1] z[i-1] - c[i] z[i+1] = rows[i]` by cyclic reduction: O(n) work in O(log n) steps.

    c: (n - 1, 1), rows: (n, tokens). Each level removes the odd unknowns, which couple to even ones only.
    """
    pad = nn.functional.pad

    def solve(diagonal: Tensor, c: Tensor, rows: Tensor) -> Tensor:
        n = len(rows)
        if n == 1:
            return rows / diagonal
        if n == 2:
            return (diagonal.flip(0) * rows + c * rows.flip(0)) / (diagonal.prod() - c.square())
        if n % 2 == 0:
            last = (0, 0, 0, 1)
            return solve(pad(diagonal, last, value=1.0), pad(c, last), pad(rows, last))[:n]
        left, right, odd = c[0::2] / diagonal[1::2], c[1::2] / diagonal[1::2], rows[1::2]

        def onto_even(from_left: Tensor, from_right: Tensor) -> Tensor:
            return pad(from_left, (0, 0, 0, 1)) + pad(from_right, (0, 0, 1, 0))

        even = solve(
            diagonal[0::2] - onto_even(left * c[0::2], right * c[1::2]),
            left * c[1::2],
            rows[0::2] + onto_even(left * odd, right * odd),
        )
        odd = odd / diagonal[1::2] + left * even[:-1] + right * even[1:]
        return torch.cat([torch.stack([even[:-1], odd], 1).flatten(0, 1), even[-1:]])

    return solve(c.new_ones(len(rows), 1), c, rows)
