"""The totally positive bidiagonal mixer."""

import math
from fractions import Fraction
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, softplus

from ..errors import require_choice
from ..kernels.packing import Form, pack_order, unpack_order
from ..kernels.reference import widened
from . import diagnostics, sweeps
from .barycentric import barycentric_matrix, neville_table
from .base import Mixer, PathFactors, inverse_softplus, require_positive

_LOG_SCALE_LIMIT = 3.0
_LARGEST_BLOCK = 8  # The pivots of a larger barycentric block span more than the limit on `s` allows.
_LARGEST_MULTIPLIER = 20.0  # A smaller pivot than this allows is taken for zero.
_NEAR_ZERO = 0.01  # Close to the identity, yet where softplus still passes a gradient.


class BidiagFactors(PathFactors):
    """F_K ... F_1, each factor unit bidiagonal in an order of its own.

    The signs along a path fold into one sign per channel, so whatever its coefficients become, each factor is
    totally non-negative in its own signed order. The product is not, since the orders differ.
    """

    kind = "bidiag-factors"

    def __init__(self, width: int, depth: int = 1) -> None:
        super().__init__(width, depth)
        self.coefficients = nn.Parameter(torch.zeros(depth, width - 1))

    def kernel_form(self) -> Form:
        return Form(self.order, self.coefficients)

    def diagnose(self) -> dict[str, float]:
        """The minors are those of the worst factor, each taken in its own signed order."""
        minors = []
        for packed, coefficients in zip(self.order, self.coefficients, strict=True):
            factor = self.holding(self.width, order=packed[None], coefficients=coefficients[None])
            order, signs = unpack_order(packed), pad(torch.where(coefficients < 0, -1, 1).cumprod(0), (1, 0), value=1)
            minors.append(_negative_minors(factor.to_dense()[order][:, order] * signs * signs[:, None], samples=200))
        return {**{name: max(each[name] for each in minors) for name in minors[0]}, **_expressiveness(self)}

    @classmethod
    def peel(cls, columns: Tensor, small: Tensor) -> tuple[Self, Tensor]:
        order = sweeps.correlated_order(columns)
        ordered = columns[order]
        multipliers = sweeps.fit_multipliers(ordered, small[order])
        factor = cls.holding(len(order), order=pack_order(order[None]), coefficients=multipliers[None])
        return factor, sweeps.eliminate(ordered, multipliers)[order.argsort()]


class Bidiag(Mixer):
    """scale * U_1 ... U_K L_K ... L_1 diag(exp s), with unit bidiagonal factors L (lower) and U (upper).

    The coefficients pass through softplus and `s` is clamped to [-3, 3], so no minor of the matrix is negative.

    Args:
        width: channels.
        depth: K, the number of factors of each kind.
        init: "identity" starts near the identity. "barycentric" starts from normalised barycentric blocks of
            at most min(8, depth + 1) channels.
        constrained: False leaves the coefficients free in sign, as an ablation.
        scale: a constant factor on the output, for use in a residual branch.
    """

    kind = "bidiag"
    factors = BidiagFactors
    gain: Tensor | None

    def __init__(
        self, width: int, depth: int = 8, *, init: str = "identity", constrained: bool = True, scale: float = 1.0
    ) -> None:
        super().__init__(width)
        require_positive(depth=depth)
        require_choice("init", init, ("identity", "barycentric"))
        self.depth, self.init, self.constrained, self.scale = depth, init, constrained, scale
        self.lower = nn.Parameter(torch.empty(depth, width - 1))
        self.upper = nn.Parameter(torch.empty(depth, width - 1))
        self.log_scale = nn.Parameter(torch.empty(width))
        self.register_buffer("gain", None)
        if init == "barycentric":
            lower, upper, pivots, self.gain = _barycentric_blocks(width, depth)
            self._hold(lower, upper, pivots / self.gain)
        else:
            near_zero = torch.full_like(self.lower, _NEAR_ZERO)
            self._hold(near_zero, near_zero, torch.ones(width))

    def mix(self, x: Tensor) -> Tensor:
        lower, upper = widened(self.lower), widened(self.upper)
        if self.constrained:
            lower, upper = softplus(lower), softplus(upper)
        diagonal = self.scale * widened(self.log_scale).clamp(-_LOG_SCALE_LIMIT, _LOG_SCALE_LIMIT).exp()
        y = x * (diagonal if self.gain is None else diagonal * self.gain)
        for a in lower:
            y = y + pad(y[..., :-1] * a, (1, 0))
        for b in upper.flip(0):
            y = y + pad(y[..., 1:] * b, (0, 1))
        return y.to(x.dtype)

    def diagnose(self) -> dict[str, float]:
        return {**_negative_minors(self.to_dense(), samples=2000), **_expressiveness(self)}

    @classmethod
    def near_identity(cls, width: int, depth: int) -> Self:
        return cls(width, depth)

    @classmethod
    def from_matrix(cls, matrix: Tensor, depth: int) -> Self:
        """Neville elimination of the matrix's non-negative band, with every factor in the natural order.

        It is exact for a product of this form. For any other matrix, a negative multiplier becomes zero.
        """
        rows = matrix.detach().double().cpu().clamp_min(0).tril(depth).triu(-depth)
        upper = _clear_above(rows, depth)
        rows = rows.tril().flip(0, 1)
        lower = _clear_above(rows, depth).flip(0, 1)
        mixer = cls(len(matrix), depth)
        limit = math.exp(_LOG_SCALE_LIMIT)
        mixer._hold(lower, upper, rows.diagonal().flip(0).clamp(1 / limit, limit))
        return mixer

    @torch.no_grad()
    def _hold(self, lower: Tensor, upper: Tensor, diagonal: Tensor) -> None:
        self.lower.copy_(inverse_softplus(lower) if self.constrained else lower)
        self.upper.copy_(inverse_softplus(upper) if self.constrained else upper)
        self.log_scale.copy_(diagonal.log())


def _negative_minors(matrix: Tensor, samples: int) -> dict[str, float]:
    orders = range(2, min(4, len(matrix)) + 1)
    return {f"negative minors of order {k}": diagnostics.minor_signs(matrix, k, samples)["negative"] for k in orders}


def _expressiveness(mixer: Mixer) -> dict[str, float]:
    spectrum = diagnostics.singular_values(mixer)
    return {
        "largest singular value": float(spectrum[0]),
        "smallest singular value": float(spectrum[-1]),
        "error on a random target": diagnostics.random_target_error(mixer),
    }


def _clear_above(rows: Tensor, depth: int) -> Tensor:
    """Zero the superdiagonals of `rows` in place, outermost first, each row by the one below it.

    Returns the (depth, width - 1) multipliers, the leftmost factor's first.
    """
    entries, width = rows.numpy(), len(rows)
    multipliers = rows.new_zeros(depth, width - 1)
    for k, offset in enumerate(range(depth, 0, -1)):
        for i in reversed(range(width - offset)):
            entry, pivot = entries[i, i + offset], entries[i + 1, i + offset]
            if entry > 0 and pivot > entry / _LARGEST_MULTIPLIER:
                multipliers[k, i] = entry / pivot
                entries[i] -= entry / pivot * entries[i + 1]
    return multipliers


def _barycentric_blocks(width: int, depth: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The (lower, upper, diagonal) coefficients of a block-diagonal matrix of normalised barycentric blocks.

    Last comes a constant gain for each block, which centres its pivots within the limit on `s`.
    """
    gain = torch.ones(width)
    lower, upper, diagonal = torch.zeros(depth, width - 1), torch.zeros(depth, width - 1), torch.ones(width)
    block = min(_LARGEST_BLOCK, depth + 1)
    for start in range(0, width, block):
        size = min(block, width - start)
        last, total = size - 1, math.factorial(size - 1)
        table = neville_table([[Fraction(entry, total) for entry in row] for row in barycentric_matrix(last)])
        # Elimination gives H = L D U. H is unchanged when both axes are reversed, which turns that into U' D' L',
        # and moving D' through L' to the right gives the mixer's own form.
        pivots = [table[last - i][last - i] for i in range(size)]
        diagonal[start : start + size] = torch.tensor([float(pivot) for pivot in pivots])
        gain[start : start + size] = float(min(pivots) * max(pivots)) ** 0.5
        for k in range(last):
            for row in range(k + 1, size):
                at = last - row
                upper[last - 1 - k, start + at] = float(table[row][row - k - 1])
                lower[last - 1 - k, start + at] = float(table[row - k - 1][row] * pivots[at + 1] / pivots[at])
    return lower, upper, diagonal, gain
