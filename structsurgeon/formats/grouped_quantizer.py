"""Quantize to grouped integers, as GPTQ does (Frantar et al., 2022), with outliers kept apart as in SpQR (Dettmers
et al., 2023). A unit is a row, and its choices are each threshold for its outliers with each bit width."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..kernels.cpu.grouped import estimate_group, quantize_group
from ..kernels.packing import BITS, GROUP
from . import base
from .base import Quantizer, Tile, Traits, in_halves, panels, typical_sizes
from .ldl import LDL, dearest_groups_first

_SIZE_POWER, _PIVOT_POWER = 0.625, -0.125  # of a column's scale
_THRESHOLDS = (math.inf, 12.0, 7.0, 5.0)  # times a row's typical weight


class GroupedQuantizer(Quantizer):
    tile_height = 128

    def __init__(
        self,
        weight: Tensor,
        fisher: Tensor,
        hessian: Tensor,
        traits: Traits,
        itemsize: int,
        rates: Sequence[Any] | None,
    ) -> None:
        self.weight, self.allowed = weight, rates or BITS
        sample = weight[:: math.ceil(weight.numel() / base.PANEL)]
        sizes = typical_sizes((sample / typical_sizes(sample)[:, None]).T).clamp_min(1e-3)
        order, pivots, feedback = LDL.of(hessian, dearest_groups_first(hessian.diagonal() * sizes.square(), GROUP))
        logs = _SIZE_POWER * sizes.log() + _PIVOT_POWER * pivots.log()
        self.column_scales = scales = in_halves((logs - logs.median()).exp().clamp(2**-8, 2**8))
        assert feedback is not None
        self.columns = LDL(order, pivots * scales.square(), feedback.mul_(scales[order, None]).div_(scales[order]))
        self.tile_widths = [len([*members]) for _, members in itertools.groupby((order // GROUP).tolist())]

        parts = [_estimate(weight[panel] / scales, self.columns.pivots) for panel in panels(weight.shape, base.PANEL)]
        self.typical, outliers, errors = (torch.cat(part) for part in zip(*parts, strict=True))
        self.rows = LDL.dearest_first(fisher, self.typical)
        codes = outliers.new_tensor(self.allowed) * math.ceil(weight.shape[1] / 8)
        self.sizes = (codes + (4 + itemsize) * outliers[:, :, None]).flatten(1).cpu()
        self.fixed_bytes = len(weight) * (1 + len(self.tile_widths)) + itemsize * weight.shape[1]
        errors = errors[:, :, [BITS.index(each) for each in self.allowed]]
        self.errors = errors.flatten(1).cpu().double() * self.rows.pivots[:, None].cpu()

    def choose(self, choices: Tensor) -> None:
        self.bits = choices.new_tensor(self.allowed)[choices % len(self.allowed)].to(torch.uint8)
        self.limits = self.typical * self.weight.new_tensor(_THRESHOLDS)[choices // len(self.allowed)]
        self.codes, self.outliers = torch.empty_like(self.weight, dtype=torch.uint8), list[tuple[Tensor, Tensor]]()
        self.scales = self.codes.new_empty(len(self.codes), len(self.tile_widths))

    def targets(self, rows: Tensor) -> Tensor:
        scaled = self.weight[rows].div_(self.column_scales)
        places, columns = (scaled.abs() > self.limits[rows, None]).nonzero(as_tuple=True)
        scaled[places, columns] -= (values := in_halves(scaled[places, columns]))
        self.outliers.append(((rows[places] * scaled.shape[1] + columns).int(), values))
        return scaled

    def quantize_tile(self, tile: Tile) -> Tensor:
        codes, scales, errors = quantize_group(
            tile.targets, self.bits[tile.rows], tile.pivots, tile.column_feedback, tile.row_feedback
        )
        self.codes[tile.rows[:, None], tile.columns], self.scales[tile.rows, tile.columns[0] // GROUP] = codes, scales
        return errors

    def result(self) -> dict[str, Any]:
        positions, values = map(torch.cat, zip(*self.outliers, strict=True))
        stored = self.scales, self.column_scales, positions.sort().values, values[positions.argsort()]
        return {"codes": self.codes, "bits": self.bits, "stored": stored}


def _estimate(weight: Tensor, pivots: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For each row its typical weight, (thresholds,) counts of outliers, and (thresholds, bit widths) errors."""
    typical = typical_sizes(weight)
    limits = typical[:, None] * weight.new_tensor(_THRESHOLDS)
    counts = torch.zeros_like(limits, dtype=torch.int64)
    errors = weight.new_zeros(*limits.shape, len(BITS))
    for group, costs in zip(weight.split(GROUP, 1), pivots.split(GROUP), strict=True):
        group = group.contiguous()
        largest, found = group.abs().amax(1), estimate_group(group, costs)
        errors[:, 0] += found
        for level in range(1, len(_THRESHOLDS)):
            rows = (largest > limits[:, level]).nonzero()[:, 0]
            apart = group[rows].abs() > limits[rows, level, None]
            found[rows] = estimate_group(group[rows] - apart * in_halves(group[rows]), costs)
            counts[rows, level] += apart.sum(1)
            errors[:, level] += found
    return typical, counts, errors
