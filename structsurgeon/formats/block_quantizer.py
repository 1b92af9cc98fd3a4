"""Quantize to one block type. The unit is the whole matrix, and its choices are the types that its rows allow.

A block's units are set by its weights. A group's scale is chosen once all earlier errors have been fed to it.
"""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from ..kernels.cpu.blocks import quantize_group
from . import base
from .base import Quantizer, Tile, Traits, panels, typical_sizes
from .block_types import BlockType, Fields
from .ldl import LDL, dearest_groups_first

_SAMPLED_ROWS = 96
_HEADROOM = 1.05  # of the largest scale, for the errors that are fed to its group


class BlockQuantizer(Quantizer):
    every_type: ClassVar[Sequence[BlockType]]  # from the smallest
    tile_height, fixed_bytes = 128, 0

    def __init__(
        self,
        weight: Tensor,
        fisher: Tensor,
        hessian: Tensor,
        traits: Traits,
        itemsize: int,
        rates: Sequence[Any] | None,
    ) -> None:
        self.weight, self.hessian, self.traits = weight, hessian, traits
        self.types = self.types_for(weight.shape[1], rates)
        parts = [weight[panel] for panel in panels(weight.shape, base.PANEL)]
        self.rows = LDL.dearest_first(fisher, torch.cat([typical_sizes(part) for part in parts]))
        self._order_columns(self.types[len(self.types) // 2].group)
        self.sizes = torch.tensor([[len(weight) * each.row_bytes(weight.shape[1]) for each in self.types]])

        # A row's error is a share of its energy, so rows are sampled by what their energy costs.
        energies = torch.cat([part.square() @ self.columns.pivots for part in parts]).cpu().double()
        costs = (energies * self.rows.pivots.cpu()).cumsum(0)
        rows = torch.searchsorted(costs, (torch.arange(_SAMPLED_ROWS) + 0.5) * costs[-1] / _SAMPLED_ROWS)
        errors = torch.stack([_errors(each, weight[rows], self.columns.pivots).cpu() for each in self.types])
        self.errors = (errors / energies[rows].clamp_min(1e-300)).mean(1)[None] * costs[-1]

    @classmethod
    def types_for(cls, columns: int, names: Sequence[Any] | None = None) -> list[BlockType]:
        return [each for each in cls.every_type if columns % each.block == 0 and (names is None or each.name in names)]

    def _order_columns(self, group: int) -> None:
        order = dearest_groups_first(self.hessian.diagonal(), group)
        self.columns = self.traits.shared(group, lambda: LDL.of(self.hessian, order))
        self.tile_widths = [group] * (len(self.hessian) // group)

    def choose(self, choices: Tensor) -> None:
        self.type, (rows, columns) = self.types[int(choices)], self.weight.shape
        if self.type.group != self.tile_widths[0]:
            self._order_columns(self.type.group)
        self.codes = torch.empty_like(self.weight, dtype=torch.uint8)
        self.scales = self.weight.new_empty(rows, columns // self.type.group, 2)
        self.units = _units(self.type, self.weight)

    def targets(self, rows: Tensor) -> Tensor:
        return self.weight[rows]

    def quantize_tile(self, tile: Tile) -> Tensor:
        column = int(tile.columns[0])
        units = None if self.units is None else self.units[tile.rows, column // self.type.block]
        codes, scales, errors = quantize_group(
            self.type.grid, tile.targets, tile.pivots, units, tile.column_feedback, tile.row_feedback
        )
        self.codes[tile.rows[:, None], tile.columns], self.scales[tile.rows, column // self.type.group] = codes, scales
        return errors

    def result(self) -> dict[str, Any]:
        (rows, columns), kind = self.weight.shape, self.type
        scales, mins = self.scales.view(-1, kind.block // kind.group, 2).unbind(2)
        units = (self.scales if self.units is None else self.units).view(-1, 2).half().view(torch.uint8).chunk(2, 1)
        fields = Fields(self.codes.view(-1, kind.block), (scales - kind.grid.least_scale).byte(), mins.byte(), *units)
        return {"data": torch.cat(kind.layout(fields), 1).view(rows, -1), "columns": columns, "type_name": kind.name}


def _units(kind: BlockType, weight: Tensor) -> Tensor | None:
    """(rows, blocks, 2), as float16 holds them: with which a block's widest group takes the largest scale and min."""
    levels, _, most_scale, most_min = kind.grid
    if not most_scale:
        return None
    low, high = weight.unflatten(1, (-1, kind.block // kind.group, kind.group)).aminmax(dim=3)
    below = low.neg_().clamp_min_(0)
    steps = (high.clamp_min_(0) + below) / levels[-1] if most_min else high.maximum(below) / -levels[0]
    units = torch.stack([_HEADROOM * steps.amax(2) / most_scale, below.amax(2) / (most_min or 1)], 2)
    return (units * 2**24).ceil_().clamp_(1, 2**39).div_(2**24).half().to(weight)  # Up, where float16 is coarse.


def _errors(kind: BlockType, weight: Tensor, pivots: Tensor) -> Tensor:
    """Each row's least `sum(pivots * error²)`, when no error is fed on."""
    if (units := _units(kind, weight)) is not None:
        units = units.repeat_interleave(kind.block // kind.group, 1).view(-1, 2)
    groups, costs = (each.reshape(-1, kind.group) for each in (weight, pivots.expand_as(weight)))
    return quantize_group(kind.grid, groups, costs, units)[2].view_as(weight).square_() @ pivots
