"""Trellis codes behind a butterfly, the `trellis` core. The idea is QTIP's (Tseng et al., 2024), the code is ours.

    W[r] = column_scales * (scale[r] * [level[r, :], tail[r, :]] @ B)

B is the butterfly. The rows, stably sorted by falling rate, are cut into tiles of 16, each of one rate q in half bits.
A tile is one bit stream that runs down each column in turn, most significant bit first, so a column takes q bytes and
its row i ends at bit (i + 1) q // 2. A weight's level follows from the 12 bits that end there, with zeros before the
stream. A tile is stored as q planes, of which plane b holds byte b of every column: one load gives a byte of many.
"""

import dataclasses
import math
from typing import Any, Self

import torch
from torch import Tensor, nn

from ..errors import UserError
from ..kernels import cpu
from ..kernels.butterfly import butterfly
from ..kernels.packing import CoreForm, decode_scales
from ..kernels.reference import widened
from ..kernels.trellis_code import LEVELS, LONGEST_TAIL, RATES, TILE, WINDOWS
from .base import Format
from .trellis_quantizer import TrellisQuantizer, longest_tail

_NARROWEST, _WIDEST = 32, 2**16  # Fewer channels do not mix to normal weights, and more overflow a 32-bit sum.


@dataclasses.dataclass(frozen=True, eq=False)
class Trellis(Format):
    codes: Tensor  # uint8, flat: for each tile in turn, q planes of one byte for each coded column
    rates: Tensor  # uint8 (rows,), each in RATES
    scales: Tensor  # uint8 (rows,)
    tail: Tensor  # uint8 (rows, uncoded columns, 2): little-endian float16, which no cast of the model must change
    column_scales: Tensor  # float (columns,)
    refined: int = 0  # For tiles from this rate up, the kernels quantize the activations to 16 bits. With 0, for none.

    kind, quantizer = "trellis", TrellisQuantizer
    has_own_mixer = True

    @property
    def shape(self) -> tuple[int, int]:
        return self.rates.shape[0], self.column_scales.shape[0]

    @property
    def coded_columns(self) -> int:
        return self.shape[1] - self.tail.shape[1]

    def settings(self) -> dict[str, Any]:
        return {"planes": len(self.codes) // self.coded_columns, "tail": self.tail.shape[1], "refined": self.refined}

    @classmethod
    def suits(cls, rows: int, columns: int) -> bool:
        """The rows that fill up the last tile take bytes too. Above a quarter more, that loses what the code gains."""
        return rows >= max(TILE, 4 * (-rows % TILE)) and _NARROWEST <= columns <= _WIDEST

    @classmethod
    def empty(cls, rows: int, columns: int, planes: int, tail: int, refined: int = 0) -> Self:
        """`planes` is the sum of the tiles' rates."""
        if planes > RATES[-1] * math.ceil(rows / TILE) or tail > min(LONGEST_TAIL, columns - 1) or columns > _WIDEST:
            raise UserError(f"it declares more codes or columns than a {rows} x {columns} trellis core can have")
        if refined not in range(RATES[-1] + 1):
            raise UserError(f"it declares {refined!r} as the least rate that is refined")
        shapes = (planes * (columns - tail),), (rows,), (rows,), (rows, tail, 2)
        codes, rates, scales, tails = (torch.zeros(shape, dtype=torch.uint8) for shape in shapes)
        return cls(codes, rates, scales, tails, torch.ones(columns), int(refined))

    @classmethod
    def sized(cls, rows: int, columns: int, spare: int) -> Self:
        """The tail is known only from the Hessian, so the smallest has room for the longest."""
        tiles, tail = math.ceil(rows / TILE), longest_tail(columns)
        return cls.empty(rows, columns, min(RATES[0] * tiles + spare // (columns - tail), RATES[-1] * tiles), tail)

    @classmethod
    def pack(cls, windows: Tensor, rates: Tensor, scales: Tensor, tail: Tensor, **others: Any) -> Self:
        """windows: (tiles, coded columns, TILE), of which only each weight's own bits are read. tail: in float16."""
        tile_rates, planes = rates.sort(descending=True).values[::TILE], []
        for rate in tile_rates.unique().flip(0).tolist():
            ends = torch.arange(1, TILE + 1) * rate // 2
            own = windows[tile_rates.cpu() == rate]
            packed = own.new_zeros(len(own), rate, own.shape[1], dtype=torch.uint8)
            for bit in range(8 * rate):
                row = int((ends <= bit).sum())
                packed[:, bit // 8] |= (own[..., row] >> int(ends[row]) - 1 - bit & 1).byte() << 7 - bit % 8
            planes.append(packed.flatten())
        halves = tail.half().flatten().view(torch.uint8).view(*tail.shape, 2)
        return cls(torch.cat(planes).to(rates.device), rates, scales, halves, **others)

    def check(self) -> None:
        (codes, rates, scales, tail, column_scales), rows = self.tensors().values(), self.shape[0]
        if {codes.dtype, rates.dtype, scales.dtype, tail.dtype} != {torch.uint8} or scales.shape != rates.shape:
            raise UserError("the core's codes, rates, scales and tail are not bytes, with a scale for each rate")
        if rates.ndim != 1 or not torch.isin(rates, rates.new_tensor(RATES)).all():
            raise UserError(f"the core's rates are not one byte for each row, each of {RATES}")
        if column_scales.ndim != 1 or not column_scales.is_floating_point() or not column_scales.isfinite().all():
            raise UserError("the core's column scales are not one finite number for each column")
        if tail.shape[::2] != (rows, 2) or tail.shape[1] > LONGEST_TAIL or (tail[..., 1] & 124 == 124).any():
            raise UserError(f"the core's tail is not a few finite float16 numbers for each of its {rows} rows")
        ordered = rates.sort(descending=True).values
        if not torch.equal(ordered[::TILE].repeat_interleave(TILE)[:rows], ordered):
            raise UserError(f"the core's rates do not form tiles of {TILE} rows")
        if codes.shape != (length := int(ordered[::TILE].sum()) * self.coded_columns,):
            raise UserError(f"the core's codes are not the {length} bytes that its rates call for")

    def unpack(self, rows: Tensor) -> Tensor:
        """The (len(rows), coded columns) levels."""
        every, rates = self.every_row(), self.rates.long()
        order = (every - rates * self.shape[0]).argsort()
        places, tile_rates = order.argsort().index_select(0, rows), rates[order[::TILE]]
        starts, rates = (tile_rates.cumsum(0) - tile_rates)[places // TILE], rates.index_select(0, rows)
        ends, planes = (places % TILE + 1) * rates // 2, self.codes.view(-1, self.coded_columns)
        last, words = (ends - 1) // 8, planes.new_zeros((), dtype=torch.int32)
        for byte in (last - 2, last - 1, last):
            plane = nn.functional.embedding(starts + (byte + rates) % rates, planes).int()
            words = 256 * words + torch.where(byte[:, None] < 0, nn.functional.pad(plane[:, :-1], (1, 0)), plane)
        windows = words // (2 ** (8 * last + 8 - ends)).int()[:, None] % WINDOWS
        return LEVELS.to(planes.device).flatten()[windows + WINDOWS * rates[:, None]]

    def decode_tail(self, rows: Tensor) -> Tensor:
        """(len(rows), uncoded columns), in levels. By arithmetic, since not every tracer reinterprets bytes."""
        low, high = self.tail.index_select(0, rows).long().unbind(-1)
        exponents, digits = high // 4 % 32, high % 4 * 256 + low
        sizes = torch.where(exponents == 0, digits, digits + 1024) * 2 ** exponents.clamp_min(1)
        return (sizes * (1 - high // 128 * 2)).float() * 2.0**-25

    def kernel_form(self) -> CoreForm:
        return CoreForm("trellis", *self.shape, [*self.tensors().values()], self.refined)

    def decode_codes(self, rows: Tensor) -> Tensor:
        """These rows in float32, before the butterfly and the column scales."""
        if cpu.supports(self.column_scales.detach()) and not torch.compiler.is_compiling():
            return cpu.decode_codes(self.kernel_form(), rows)
        levels = torch.cat([self.unpack(rows), self.decode_tail(rows)], 1)
        return levels * decode_scales(self.scales.index_select(0, rows).int())[:, None]

    def decode(self, rows: Tensor) -> Tensor:
        mixed = self.decode_codes(rows).to(torch.promote_types(self.column_scales.dtype, torch.float32))
        return (butterfly(mixed, transposed=True) * self.column_scales).to(self.column_scales.dtype)

    def matmul(self, x: Tensor) -> Tensor:
        mixed = butterfly(widened(x) * self.column_scales)
        return torch.cat([mixed @ self.decode_codes(rows).to(mixed).T for _, rows in self.panels()], -1).to(x.dtype)

    def gradients(self, gradient: Tensor, x: Tensor) -> list[Tensor]:
        at_mixed = torch.zeros_like(widened(x))
        for panel, rows in self.panels():
            at_mixed.addmm_(gradient[:, panel].to(at_mixed), self.decode_codes(rows).to(at_mixed))
        at_scaled = butterfly(at_mixed, transposed=True)
        return [at_scaled * self.column_scales, (at_scaled * x).sum(0)]
