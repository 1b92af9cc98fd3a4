"""The low-bit core: every weight as a code of 2 to 8 bits, on a grid that rows and columns scale."""

import math
import zlib
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from ...errors import UserError
from ...formats import grouped as low_bit
from ...formats.grouped import BITS, GROUP, Grouped
from ...kernels import gpu, low_bit_ops
from ...mixers.base import Mixer
from ...recipes.effort import Effort
from ...solvers.budget import Budget
from ...solvers.decorrelation import peel_mixers
from ...solvers.feedback import error_curve, least_bytes, round_matrix
from .base import WHOLE_MODEL, Core, Factorization, Problem


class Quantized(Core):
    """The tensors of a `Grouped`. `total_width` is the sum of the rows' widths.

    Only the column scales and the outliers' values are floats, so neither training nor a cast can touch the codes.
    """

    kind = "low-bit"
    unit = "bytes"
    codes: Tensor
    widths: Tensor
    scales: Tensor
    outlier_positions: Tensor

    def __init__(
        self, in_features: int, out_features: int, total_width: int, outliers: int = 0, checksum: str | None = None
    ) -> None:
        super().__init__(in_features, out_features)
        if total_width > BITS[-1] * out_features or outliers > in_features * out_features:
            raise UserError(f"it declares more codes or outliers than a {out_features} x {in_features} core can have")
        self.total_width, self.coded_parameters = total_width, in_features * out_features
        self._saved_checksum = checksum
        self.register_buffer("codes", torch.zeros(total_width * math.ceil(in_features / 8), dtype=torch.uint8))
        self.register_buffer("widths", torch.zeros(out_features, dtype=torch.uint8))
        self.register_buffer("scales", torch.zeros(out_features, math.ceil(in_features / GROUP), dtype=torch.uint8))
        self.column_scales = nn.Parameter(torch.ones(in_features))
        self.register_buffer("outlier_positions", torch.zeros(outliers, dtype=torch.int32))
        self.outlier_values = nn.Parameter(torch.zeros(outliers))

    def settings(self) -> dict[str, Any]:
        return {**super().settings(), "total_width": self.total_width, "outliers": len(self.outlier_values)}

    def kernel_form(self) -> Grouped:
        return Grouped(
            self.codes, self.widths, self.scales, self.column_scales, self.outlier_positions, self.outlier_values
        )

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[-1] == self.in_features and gpu.supports(x, self.column_scales, self.outlier_values):
            return gpu.low_bit_product(x, self.kernel_form())
        return low_bit_ops.product(x, self.kernel_form())

    def rows(self, indices: Tensor) -> Tensor:
        if gpu.supports(indices, self.column_scales, self.outlier_values):
            return gpu.low_bit_rows(self.kernel_form(), indices)
        return low_bit_ops.decode_rows(self.kernel_form(), indices)

    def to_dense(self) -> Tensor:
        return low_bit_ops.decode_rows(self.kernel_form())

    def check(self) -> None:
        low_bit.check(self.kernel_form())
        if self._saved_checksum not in (None, self._checksum()):
            raise UserError("the core's codes, widths, scales and outlier positions do not have their checksum")

    def describe(self) -> dict[str, Any]:
        return {**super().describe(), "checksum": self._saved_checksum if self.codes.is_meta else self._checksum()}

    def _checksum(self) -> str:
        """Every byte is a valid code or scale, so nothing else can tell that one is damaged."""
        crc = 0
        for tensor in (self.codes, self.widths, self.scales, self.outlier_positions):
            crc = zlib.crc32(tensor.cpu().contiguous().numpy().data, crc)
        return f"{crc:08x}"

    @classmethod
    def sized(cls, in_features: int, out_features: int, budget: Budget) -> Self:
        spare = max(0, budget.amount - least_bytes(out_features, in_features, budget.dtype.itemsize))
        total_width = BITS[0] * out_features + spare // math.ceil(in_features / 8)
        return cls(in_features, out_features, min(total_width, BITS[-1] * out_features))

    @classmethod
    def least_mixers(cls, shape: Sequence[int], mixer: type[Mixer], budget: Budget, effort: Effort) -> list[Mixer]:
        return []

    @classmethod
    def fit(cls, problem: Problem, budget: Budget, effort: Effort) -> Self:
        form = round_matrix(problem, budget.amount, budget.dtype.itemsize, budget.widths or BITS)
        core = cls(form.shape[1], form.shape[0], int(form.widths.sum()), len(form.outlier_values))
        core.load_state_dict(form._asdict(), assign=True)
        return core

    @classmethod
    def factorize(cls, problem: Problem, mixer: type[Mixer], budget: Budget, effort: Effort) -> Factorization:
        """A side has a mixer only where that gains more than its bytes would as codes."""
        itemsize = budget.dtype.itemsize
        in_mixer, out_mixer, inner = peel_mixers(
            problem, mixer.factors, budget.amount, effort.depth, itemsize, budget.widths or BITS
        )
        mixers = [each for each in (in_mixer, out_mixer) if each is not None]
        left = budget.less(*mixers).amount - budget.header * sum(len(each.state_dict()) for each in mixers)
        if left < least_bytes(len(inner.weight), len(inner.hessian), itemsize):
            return Factorization(cls.fit(problem, budget, effort))
        return Factorization(cls.fit(inner, budget._replace(amount=left), effort), in_mixer, out_mixer)

    @classmethod
    def trading_group(cls, block: str, measured: bool) -> str | None:
        return WHOLE_MODEL

    @classmethod
    def error_curve(cls, problem: Problem, budget: Budget) -> tuple[Tensor, Tensor]:
        return error_curve(problem, budget.dtype.itemsize, budget.widths or BITS)
