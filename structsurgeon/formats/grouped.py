"""Grouped integers, the `low-bit` core: a bit width for each row, and a scale for each group of 64 columns.

    W[r, c] = column_scales[c] * (scale[r, c // 64] * (code[r, c] - (2**widths[r] - 1) / 2) + outlier[r, c])

A row's codes, padded with zeros to a multiple of 8 columns, lie in one or two planes, the one of the low bits first:
3 = 2 + 1, 5 = 4 + 1 and 6 = 4 + 2, and 2, 4 and 8 are one plane. A plane of p bits holds the groups in order. A group
of n columns (64, or fewer in the last) takes b = n p / 8 bytes, with column j in byte j % b, from bit p * (j // b).
So one load, one shift and one mask give a vector of consecutive columns, at any size of vector.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from ..errors import UserError
from ..kernels import cpu
from ..kernels.packing import BITS, GROUP, CoreForm, decode_scales
from ..kernels.reference import widened
from . import base
from .base import Format
from .grouped_quantizer import GroupedQuantizer

_PLANES = (8, 4, 2, 1)  # A bit width's planes are its binary digits.


@dataclasses.dataclass(frozen=True, eq=False)
class Grouped(Format):
    codes: Tensor  # uint8, flat: widths[r] * ceil(columns / 8) bytes for each row in turn
    widths: Tensor  # uint8 (rows,): the bit widths, each in BITS
    scales: Tensor  # uint8 (rows, ceil(columns / GROUP))
    column_scales: Tensor  # float (columns,)
    outlier_positions: Tensor  # int32 (n,): r * columns + c, strictly rising
    outlier_values: Tensor  # float (n,)

    kind, quantizer = "low-bit", GroupedQuantizer

    @property
    def shape(self) -> tuple[int, int]:
        return self.widths.shape[0], self.column_scales.shape[0]

    def settings(self) -> dict[str, Any]:
        return {"total_width": len(self.codes) // math.ceil(self.shape[1] / 8), "outliers": len(self.outlier_values)}

    @classmethod
    def empty(cls, rows: int, columns: int, total_width: int, outliers: int = 0) -> Self:
        """`total_width` is the sum of the rows' bit widths."""
        if total_width > BITS[-1] * rows or outliers > rows * columns:
            raise UserError(f"it declares more codes or outliers than a {rows} x {columns} core can have")
        shapes = (total_width * math.ceil(columns / 8),), (rows,), (rows, math.ceil(columns / GROUP))
        codes, bits, scales = (torch.zeros(shape, dtype=torch.uint8) for shape in shapes)
        return cls(codes, bits, scales, torch.ones(columns), torch.zeros(outliers).int(), torch.zeros(outliers))

    @classmethod
    def sized(cls, rows: int, columns: int, spare: int) -> Self:
        return cls.empty(rows, columns, min(BITS[0] * rows + spare // math.ceil(columns / 8), BITS[-1] * rows))

    @classmethod
    def pack(cls, codes: Tensor, bits: Tensor, stored: Sequence[Tensor]) -> Self:
        """codes: (rows, columns) uint8, each below `2**bits[row]`. `stored` are the fields after `widths`."""
        codes, starts = nn.functional.pad(codes, (0, -codes.shape[1] % 8)), _first_lines(bits)
        lines = codes.new_zeros(int(bits.sum()), codes.shape[1] // 8)
        for plane in _PLANES:
            rows = (bits & plane).nonzero()[:, 0]
            below = _bits_below(bits[rows], plane)
            packed = _pack_plane((codes[rows] >> below[:, None]) & (2**plane - 1), plane)
            lines[_plane_lines(starts[rows] + below, plane)] = packed.view(len(rows), plane, lines.shape[1])
        return cls(lines.flatten(), bits, *stored)

    def unpack(self, rows: Tensor) -> Tensor:
        """The (len(rows), columns) codes."""
        lines, codes = self.codes.view(-1, (self.shape[1] + 7) // 8), self.codes.new_zeros(())
        starts, bits = _first_lines(self.widths).index_select(0, rows), self.widths.index_select(0, rows)
        for plane in _PLANES:
            present, below = (bits & plane) // plane, _bits_below(bits, plane)
            packed = nn.functional.embedding(_plane_lines(starts + below, plane) * present[:, None], lines).flatten(1)
            codes = codes | _unpack_plane(packed, plane) * present.bitwise_left_shift(below)[:, None]
        return codes[:, : self.shape[1]]

    def check(self) -> None:
        codes, widths, scales, column_scales, positions, values = self.tensors().values()
        if widths.dtype != torch.uint8 or widths.ndim != 1 or not torch.isin(widths, widths.new_tensor(BITS)).all():
            raise UserError(f"the core's bit widths are not one byte for each row, each of {BITS}")
        if column_scales.ndim != 1 or not column_scales.is_floating_point() or not column_scales.isfinite().all():
            raise UserError("the core's column scales are not one finite number for each column")
        rows, columns = self.shape
        length, groups = int(widths.sum()) * ((columns + 7) // 8), (columns + GROUP - 1) // GROUP
        if codes.dtype != torch.uint8 or codes.shape != (length,):
            raise UserError(f"the core's codes are not the {length} bytes that its bit widths call for")
        if scales.dtype != torch.uint8 or scales.shape != (rows, groups):
            raise UserError(f"the core's scales are not {groups} bytes for each of its {rows} rows")
        if positions.dtype != torch.int32 or positions.ndim != 1 or values.shape != positions.shape:
            raise UserError("the core's outliers do not have one 32-bit position for each value")
        if not values.is_floating_point() or not values.isfinite().all():
            raise UserError("the core's outlier values are not finite numbers")
        if len(positions) and (
            int(positions[0]) < 0 or int(positions[-1]) >= rows * columns or (positions[1:] <= positions[:-1]).any()
        ):
            raise UserError(f"the core's outlier positions do not rise within its {rows} x {columns} weights")

    def kernel_form(self) -> CoreForm:
        return CoreForm("grouped", *self.shape, [*self.tensors().values()])

    def decode_codes(self, rows: Tensor) -> Tensor:
        """These rows in float32, which is exact, before the outliers and the column scales."""
        if cpu.supports(ones := self.codes.new_ones(self.shape[1], dtype=torch.float32)):
            bare = Grouped(self.codes, self.widths, self.scales, ones, self.outlier_positions[:0], ones[:0])
            return cpu.decode_rows(bare.kernel_form(), rows)
        centres = (2 ** self.widths.index_select(0, rows).long() - 1).float() / 2
        scales = decode_scales(self.scales.index_select(0, rows)).repeat_interleave(GROUP, 1)[:, : self.shape[1]]
        return (self.unpack(rows) - centres[:, None]) * scales

    def decode(self, rows: Tensor) -> Tensor:
        (count, columns), (outlier_rows, outlier_columns) = self.shape, self._outlier_places()
        # Each outlier goes to the first place of its row among the sorted rows, or to a spare row if it has none.
        ordered = nn.functional.pad(rows.sort().values, (0, 1), value=count)
        places = torch.searchsorted(ordered, outlier_rows)
        places = torch.where(ordered[places] == outlier_rows, places, rows.shape[0])
        outliers = self.outlier_values.new_zeros(ordered.shape[0] * columns)
        outliers = outliers.index_add(0, places * columns + outlier_columns, self.outlier_values).view(-1, columns)
        weight = self.decode_codes(rows) + outliers.index_select(0, torch.searchsorted(ordered, rows))
        return (weight * self.column_scales).to(self.column_scales.dtype)

    def decode_for_onnx(self) -> Tensor:
        # The exporter shifts only signed integers rightly.
        signed = dataclasses.replace(self, codes=self.codes.int(), widths=self.widths.int(), scales=self.scales.int())
        weight = signed.decode_codes(self.every_row()).flatten()
        weight = weight.scatter_add(0, self.outlier_positions.long(), self.outlier_values.float()).view(self.shape)
        return (weight * self.column_scales).to(self.column_scales.dtype)

    def matmul(self, x: Tensor) -> Tensor:
        scaled, (rows, columns) = widened(x.reshape(-1, x.shape[-1])) * self.column_scales, self._outlier_places()
        y = torch.cat([(scaled @ self.decode_codes(some).to(scaled).T).to(scaled) for _, some in self.panels()], 1)
        y = y.index_add(1, rows, scaled.index_select(1, columns) * self.outlier_values)
        return y.to(x.dtype).view(*x.shape[:-1], self.shape[0])

    def gradients(self, gradient: Tensor, x: Tensor) -> list[Tensor]:
        scaled, (rows, columns) = widened(x) * self.column_scales, self._outlier_places()
        at_scaled, at_values = torch.zeros_like(scaled), scaled.new_empty(len(rows))
        for panel, some in self.panels():
            at_scaled.addmm_(gradient[:, panel].to(scaled), self.decode_codes(some).to(scaled))
        for part in base.panels((len(rows), max(1, len(x))), base.PANEL // 4):
            at_outputs = gradient.index_select(1, rows[part]).to(scaled)
            at_scaled.index_add_(1, columns[part], at_outputs * self.outlier_values[part])
            at_values[part] = (at_outputs * scaled.index_select(1, columns[part])).sum(0)
        return [at_scaled * self.column_scales, (at_scaled * x).sum(0), at_values]

    def _outlier_places(self) -> tuple[Tensor, Tensor]:
        return self.outlier_positions.long() // self.shape[1], self.outlier_positions.long() % self.shape[1]


def _first_lines(bits: Tensor) -> Tensor:
    """Where each row begins, in lines of ceil(columns / 8) bytes: a row has one line for each bit of its codes."""
    return bits.cumsum(0, dtype=torch.int64) - bits


def _bits_below(bits: Tensor, plane: int) -> Tensor:
    """How many bits of a code, and so how many lines of its row, come before that plane."""
    return bits & (16 - 2 * plane)


def _plane_lines(first: Tensor, plane: int) -> Tensor:
    return first[:, None] + torch.arange(plane, device=first.device)


def _as_groups(rows: Tensor, size: int) -> list[Tensor]:
    """(rows, length) as (rows, groups, size) for the whole groups, and (rows, 1, less) for a short one."""
    whole, rest = divmod(int(rows.shape[1]), size)
    parts = [rows[:, : whole * size].unflatten(1, (whole, size))] if whole else []
    return [*parts, rows[:, None, whole * size :]] if rest else parts


def _pack_plane(fields: Tensor, plane: int) -> Tensor:
    shifts = torch.arange(0, 8, plane, dtype=torch.uint8, device=fields.device)[:, None]
    parts = [part.unflatten(2, (8 // plane, -1)) << shifts for part in _as_groups(fields, GROUP)]
    return torch.cat([part.sum(2, dtype=torch.uint8).flatten(1) for part in parts], 1)


def _unpack_plane(packed: Tensor, plane: int) -> Tensor:
    shifts = torch.arange(0, 8, plane, dtype=packed.dtype, device=packed.device)[:, None]
    parts = [part[:, :, None].bitwise_right_shift(shifts).flatten(1) for part in _as_groups(packed, GROUP * plane // 8)]
    return torch.cat(parts, 1) & (2**plane - 1)
