"""The packed form of a low-bit matrix, and what it means in plain torch.

    W[r, c] = column_scales[c] * (steps(scales[r, c // 64]) * (code[r, c] - (2**widths[r] - 1) / 2) + outlier[r, c])

A row's codes, padded with zeros to a multiple of 8 columns, lie in one or two planes, the one of the low bits first:
3 = 2 + 1, 5 = 4 + 1 and 6 = 4 + 2, and 2, 4 and 8 are one plane. A plane of p bits holds the groups in order. A group
of n columns (64, or fewer in the last) takes b = n p / 8 bytes, with column j in byte j % b, from bit p * (j // b).
So one load, one shift and one mask give a vector of consecutive columns, at any size of vector.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..errors import UserError

GROUP = 64
BITS = (2, 3, 4, 5, 6, 8)
_PLANES = (8, 4, 2, 1)  # A width's planes are its binary digits.


class Grouped(NamedTuple):
    """A (rows, columns) matrix as checkpoints store it and kernels read it."""

    codes: Tensor  # uint8, flat: widths[r] * ceil(columns / 8) bytes for each row in turn
    widths: Tensor  # uint8 (rows,), each in BITS
    scales: Tensor  # uint8 (rows, ceil(columns / GROUP))
    column_scales: Tensor  # float (columns,)
    outlier_positions: Tensor  # int32 (n,): r * columns + c, strictly rising
    outlier_values: Tensor  # float (n,)

    @property
    def shape(self) -> tuple[int, int]:
        return self.widths.shape[0], self.column_scales.shape[0]


def steps(scales: Tensor) -> Tensor:
    """`(1 + (s & 7) / 8) * 2**((s >> 3) - 24)` in float32: a scale is a float's exponent and three leading digits."""
    return (8 + (scales & 7)).float() * (2 ** (scales // 8).long()).float() * 2.0**-27


def pack_codes(codes: Tensor, widths: Tensor) -> Tensor:
    """(rows, columns) uint8 codes, each below `2**widths[row]`, as flat bytes."""
    codes = nn.functional.pad(codes, (0, -codes.shape[1] % 8))
    starts = _first_lines(widths)
    lines = codes.new_zeros(int(widths.sum()), codes.shape[1] // 8)
    for bits in _PLANES:
        rows = (widths & bits).nonzero()[:, 0]
        below = _bits_below(widths[rows], bits)
        plane = _pack_plane((codes[rows] >> below[:, None]) & (2**bits - 1), bits)
        lines[_plane_lines(starts[rows] + below, bits)] = plane.view(len(rows), bits, lines.shape[1])
    return lines.flatten()


def unpack_codes(packed: Tensor, widths: Tensor, columns: int, rows: Tensor | None = None) -> Tensor:
    """The (len(rows), columns) uint8 codes, of all rows by default. No shape depends on a value, so it traces."""
    lines, starts = packed.view(-1, (columns + 7) // 8), _first_lines(widths)
    if rows is not None:
        starts, widths = starts.index_select(0, rows), widths.index_select(0, rows)
    codes = packed.new_zeros(())
    for bits in _PLANES:
        present, below = (widths & bits) // bits, _bits_below(widths, bits)
        plane = nn.functional.embedding(_plane_lines(starts + below, bits) * present[:, None], lines).flatten(1)
        codes = codes | _unpack_plane(plane, bits) * present.bitwise_left_shift(below)[:, None]
    return codes[:, :columns]


def check(form: Grouped) -> None:
    """Raises unless the tensors describe one matrix."""
    codes, widths, scales, column_scales, positions, values = form
    if widths.dtype != torch.uint8 or widths.ndim != 1 or not torch.isin(widths, widths.new_tensor(BITS)).all():
        raise UserError(f"the core's widths are not one byte for each row, each of {', '.join(map(str, BITS))}")
    if column_scales.ndim != 1 or not column_scales.is_floating_point() or not column_scales.isfinite().all():
        raise UserError("the core's column scales are not one finite number for each column")
    rows, columns = form.shape
    length, groups = int(widths.sum()) * ((columns + 7) // 8), (columns + GROUP - 1) // GROUP
    if codes.dtype != torch.uint8 or codes.shape != (length,):
        raise UserError(f"the core's codes are not the {length} bytes that its widths call for")
    if scales.dtype != torch.uint8 or scales.shape != (rows, groups):
        raise UserError(f"the core's scales are not {groups} bytes for each of its {rows} rows")
    if positions.dtype != torch.int32 or positions.ndim != 1 or values.shape != positions.shape:
        raise UserError("the core's outliers do not have one 32-bit position for each value")
    if not values.is_floating_point() or not values.isfinite().all():
        raise UserError("the core's outlier values are not finite numbers")
    if len(positions) and (
        int(positions[0]) < 0 or int(positions[-1]) >= rows * columns or (positions[1:] <= positions[:-1]).any()
    ):
        raise UserError(f"the core's outlier positions do not rise strictly within its {rows} x {columns} weights")


def decode_grid(form: Grouped, rows: Tensor) -> Tensor:
    """These rows in float32, which is exact, before the outliers and the column scales."""
    columns = form.shape[1]
    centres = (2 ** form.widths.index_select(0, rows).long() - 1).float() / 2
    levels = unpack_codes(form.codes, form.widths, columns, rows) - centres[:, None]
    return levels * steps(form.scales.index_select(0, rows)).repeat_interleave(GROUP, 1)[:, :columns]


def decode_rows(form: Grouped, rows: Tensor | None = None) -> Tensor:
    """`W[rows]` as (len(rows), columns), in the dtype of the column scales. Rows may repeat; the default is all."""
    rows = torch.arange(form.shape[0], device=form.codes.device) if rows is None else rows.long()
    return complete_rows(form, rows, decode_grid(form, rows))


def complete_rows(form: Grouped, rows: Tensor, grid: Tensor) -> Tensor:
    """`W[rows]`, from what `decode_grid` gives for them."""
    count, columns = form.shape
    dtype = torch.promote_types(form.column_scales.dtype, torch.float32)
    # Each outlier goes to the first place of its row among the sorted rows, or to a spare row if it has none.
    ordered = nn.functional.pad(rows.sort().values, (0, 1), value=count)
    positions = form.outlier_positions.long()
    places = torch.searchsorted(ordered, positions // columns)
    places = torch.where(ordered[places] == positions // columns, places, rows.shape[0])
    outliers = form.outlier_values.new_zeros(ordered.shape[0] * columns)
    outliers = outliers.index_add(0, places * columns + positions % columns, form.outlier_values).view(-1, columns)
    weight = grid.to(dtype) + outliers.index_select(0, torch.searchsorted(ordered, rows))
    return (weight * form.column_scales).to(form.column_scales.dtype)


def decode_for_onnx(form: Grouped) -> Tensor:
    """W, by operators that ONNX has. Its runtimes compute that once, when they load the graph."""
    # The exporter shifts only signed integers rightly.
    signed = form._replace(codes=form.codes.int(), widths=form.widths.int(), scales=form.scales.int())
    grid = decode_grid(signed, torch.arange(form.shape[0], device=form.codes.device)).flatten()
    weight = grid.scatter_add(0, form.outlier_positions.long(), form.outlier_values.float()).view(form.shape)
    return (weight * form.column_scales).to(form.column_scales.dtype)


def _first_lines(widths: Tensor) -> Tensor:
    """Where each row begins, in lines of ceil(columns / 8) bytes: a row has one line for each bit of its width."""
    return widths.cumsum(0, dtype=torch.int64) - widths


def _bits_below(widths: Tensor, bits: int) -> Tensor:
    """How many bits of a code, and so how many lines of its row, come before the plane of `bits`."""
    return widths & (16 - 2 * bits)


def _plane_lines(first: Tensor, bits: int) -> Tensor:
    return first[:, None] + torch.arange(bits, device=first.device)


def _as_groups(rows: Tensor, size: int) -> list[Tensor]:
    """(rows, length) as (rows, groups, size) for the whole groups, and (rows, 1, less) for a short one."""
    whole, rest = divmod(rows.shape[1], size)
    parts = [rows[:, : whole * size].unflatten(1, (whole, size))] if whole else []
    return [*parts, rows[:, None, whole * size :]] if rest else parts


def _pack_plane(fields: Tensor, bits: int) -> Tensor:
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=fields.device)[:, None]
    parts = [part.unflatten(2, (8 // bits, -1)) << shifts for part in _as_groups(fields, GROUP)]
    return torch.cat([part.sum(2, dtype=torch.uint8).flatten(1) for part in parts], 1)


def _unpack_plane(plane: Tensor, bits: int) -> Tensor:
    shifts = torch.arange(0, 8, bits, dtype=plane.dtype, device=plane.device)[:, None]
    parts = [part[:, :, None].bitwise_right_shift(shifts).flatten(1) for part in _as_groups(plane, GROUP * bits // 8)]
    return torch.cat(parts, 1) & (2**bits - 1)
