"""Quantize to trellis codes. A unit is a tile of 16 rows, and its choices are the rates."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..kernels.butterfly import butterfly
from ..kernels.linalg import fast_matmul
from ..kernels.packing import decode_scales
from ..kernels.trellis_code import LEVELS, LONGEST_TAIL, RATES, TILE
from ..kernels.trellis_tables import CODES
from ..kernels.viterbi import encoder_for
from .base import Quantizer, Tile, Traits, in_halves
from .ldl import LDL

_SIZE_POWER, _HESSIAN_POWER = 0.875, -0.0625  # of a column's scale
_TAIL_COST = 16.0  # The bits of an uncoded column are worth the error of so many usual ones.
_ROWS_FOR_A_THREAD = 384  # Tiles that are encoded side by side pass no error on, which costs with their share of rows.
_INT8_NOISE = (3.3 / 127) ** 2 / 12  # of normal activations, whose largest is about 3.3 deviations
# Of the weights' error. Rows with more take refined activations, which doubles their time in a prefill.
_MOST_INT8_NOISE, _IF_ONLY_PREFILLS = 0.06, 0.25
_DOMINANT = 1024.0  # H's mean diagonal over its least pivot, from which it needs float64
_PROBES, _GOLDEN = 32, (5**0.5 - 1) / 2


def longest_tail(columns: int) -> int:
    return min(LONGEST_TAIL, columns // 64)


class TrellisQuantizer(Quantizer):
    unit_height = TILE

    def __init__(
        self,
        weight: Tensor,
        fisher: Tensor,
        hessian: Tensor,
        traits: Traits,
        itemsize: int,
        rates: Sequence[Any] | None,
    ) -> None:
        rows, columns = weight.shape
        weights = [weight] if traits.siblings is None else traits.siblings.weights
        self.column_scales, self.columns, self.mean_energy = traits.shared("mixed", lambda: _mixed(weights, hessian))
        self.weight, self.fisher, self.is_embedding = (
            butterfly(weight / self.column_scales),
            fisher,
            traits.is_embedding,
        )
        self.most_noise = _IF_ONLY_PREFILLS if traits.only_prefills else _MOST_INT8_NOISE
        _, pivots, feedback = self.columns
        assert feedback is not None
        pivots = pivots.double()

        # The last columns take up all the error along a dominant direction. They are the tail, and are not coded.
        savings = (pivots.flip(0)[: longest_tail(columns)] / pivots.median() - _TAIL_COST).cumsum(0)
        self.coded = coded = columns - int(nn.functional.pad(savings, (1, 0)).argmax())
        self.tile_widths = [coded, columns - coded][: 1 + (coded < columns)]
        self.tile_height = TILE * min(max(1, rows // _ROWS_FOR_A_THREAD), 16)
        self.fixed_bytes = rows * (2 + 2 * (columns - coded)) + itemsize * columns

        # By rate: the code's error on unit normal values, and their variance once feedback has added its noise.
        self.distortions = weight.new_tensor([CODES[rate].error / 2**rate for rate in RATES])
        self.variances = 1 + (self.distortions * (_rms(feedback[:coded, :coded]).square().sum() - 1)).clamp_max(1)
        row_sizes = _rms(self.weight[:, :coded])
        costs = LDL.dearest_first(fisher, row_sizes).pivots * row_sizes.square()
        costs = LDL.of(fisher, costs.argsort(descending=True, stable=True)).pivots * row_sizes.square()
        costs, self.by_cost = costs.sort(descending=True, stable=True)
        errors = _in_tiles(costs.double()).sum(1, keepdim=True) * pivots[:coded].sum()
        self.errors = (errors * self.distortions * self.variances).cpu()
        self.sizes = (coded * torch.tensor(RATES)).expand_as(self.errors)

    def choose(self, choices: Tensor) -> None:
        """The format stores no order, so the rows of one rate form their tiles in the matrix's own order."""
        (rows, columns), choices = self.weight.shape, choices.sort(descending=True).values
        self.choices = choices.repeat_interleave(TILE)[:rows][self.by_cost.argsort()]
        # Neighbours, such as the rows of one head, have much error to pass on. So they are not encoded side by side.
        tiles = torch.arange(len(choices), device=choices.device)
        turns = (tiles * _GOLDEN % 1).masked_fill(tiles == rows // TILE, 1)  # A short tile stays last.
        self.tile_order = (turns - 2 * choices).argsort(stable=True)
        order = _in_tiles(self.choices.argsort(descending=True, stable=True))[self.tile_order].flatten()[:rows]
        self.rows = LDL.of(self.fisher, order)
        assert self.columns.feedback is not None
        self.shares = self.columns.feedback[: self.coded, : self.coded].T.contiguous()
        self.encode, device = encoder_for(self.weight.device)
        self.shares = self.shares.to(device)
        self.windows, self.scales = list[Tensor](), torch.empty_like(self.choices, dtype=torch.uint8)
        self.tail = self.weight.new_empty(rows, columns - self.coded)
        self.refined = self._least_refined(float(self.errors.gather(1, choices.cpu()[:, None]).sum()))

    def _least_refined(self, error: float) -> int:
        """The activations' noise is alike in all the mixed channels, and costs most in the rows with most bits."""
        some = self.weight[:, : self.coded : math.ceil(self.coded / _PROBES)]
        energies = (some * (self.fisher @ some if self.fisher.ndim == 2 else self.fisher[:, None] * some)).mean(1)
        gains = _INT8_NOISE * self.mean_energy * self.coded * energies - self.most_noise * error / len(energies)
        totals = {RATES[at]: float(gains[self.choices >= at].sum()) for at in self.choices.unique().tolist()}
        return max((totals := {0: 0.0} | totals), key=totals.__getitem__)

    def targets(self, rows: Tensor) -> Tensor:
        return self.weight[rows]

    def quantize_tile(self, tile: Tile) -> Tensor:
        if tile.columns[0] == self.coded:
            scales = decode_scales(self.scales[tile.rows])[:, None]
            self.tail[tile.rows] = (tile.targets / scales).clamp(-65504, 65504).half().float()
            return tile.targets - scales * self.tail[tile.rows]
        choices = self.choices[tile.rows]
        # Levels are smaller than their targets by 1 - D. In an embedding that would flatten the logits of rare tokens.
        gains = 1 / (1 - self.distortions[choices] * self.is_embedding)
        units = tile.targets.new_tensor([CODES[rate].unit for rate in RATES]) * self.variances.sqrt()
        self.scales[tile.rows] = _nearest_scales(_rms(tile.targets) * units[choices] * gains)
        scales = decode_scales(self.scales[tile.rows])
        costs = _in_tiles(self.rows.pivots[tile.rows].double() * scales.square())
        windows, errors = self.encode(
            _in_tiles(tile.targets / scales[:, None]).mT,
            choices.new_tensor(RATES)[choices[::TILE]],
            LEVELS,
            (costs / costs.amax(1, keepdim=True).clamp_min(1e-300)).clamp_min(1 / 16),
            (tile.pivots / tile.pivots.mean()).clamp_min(1e-4),
            self.shares,
            gains[::TILE],
        )
        self.windows.append(windows.cpu())
        return errors.mT.flatten(0, 1)[: len(scales)].to(scales) * scales[:, None]

    def result(self) -> dict[str, Any]:
        fields = {name: getattr(self, name) for name in ("scales", "tail", "column_scales", "refined")}
        windows = torch.cat(self.windows)[self.tile_order.argsort().cpu()]
        return {"windows": windows, "rates": self.scales.new_tensor(RATES)[self.choices], **fields}


def _mixed(weights: Sequence[Tensor], hessian: Tensor) -> tuple[Tensor, LDL, float]:
    """Column scales that suit all the weights, then the factors and the mean diagonal of H behind the butterfly."""
    squares = torch.zeros_like(hessian[0])
    for weight in (each.to(hessian) for each in weights):
        squares += (weight / _rms(weight)[:, None]).square_().sum(0)
    sizes = (squares / sum(map(len, weights))).sqrt().clamp_min(1e-3)
    logs = _SIZE_POWER * sizes.log() + _HESSIAN_POWER * hessian.diagonal().clamp_min(1e-30).log()
    scales = in_halves((logs - logs.median()).exp().clamp(2**-8, 2**8))
    energies = hessian.diagonal() * scales.square()
    # A massive activation, spread over all channels, leaves nothing of the others in float32.
    for dtype in (torch.float32, torch.float64)[bool(energies.mean() > _DOMINANT / 4 * energies.median()) :]:
        mixed = butterfly(butterfly(hessian.to(dtype, copy=True).mul_(scales).mul_(scales[:, None])).T)
        with fast_matmul(exact=True):
            order, pivots, feedback = LDL.of(mixed, torch.arange(len(mixed), device=mixed.device))
        # A typical pivot far above a typical channel's energy shows that rounding called for damping.
        if pivots.min() * _DOMINANT > energies.mean() and pivots.median() < 2 * energies.median():
            break
    assert feedback is not None
    return scales, LDL(order, pivots.float(), feedback.float()), float(energies.mean())


def _rms(matrix: Tensor) -> Tensor:
    return (torch.linalg.vector_norm(matrix, dim=1) / math.sqrt(matrix.shape[1])).clamp_min(1e-12)


def _in_tiles(rows: Tensor) -> Tensor:
    """(rows, ...) as (tiles, TILE, ...), filled up with zeros."""
    return nn.functional.pad(rows, (0, 0) * (rows.ndim - 1) + (0, -len(rows) % TILE)).unflatten(0, (-1, TILE))


def _nearest_scales(sizes: Tensor) -> Tensor:
    every = decode_scales(torch.arange(256, device=sizes.device))
    return torch.searchsorted((every[:-1] * every[1:]).sqrt(), sizes).to(torch.uint8)
