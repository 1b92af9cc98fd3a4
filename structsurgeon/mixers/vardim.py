"""The variation-diminishing mixer."""

from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, rms_norm, softplus

from ..errors import UserError
from ..kernels.packing import Form, pack_order
from ..kernels.reference import widened
from . import diagnostics, sweeps
from .base import Mixer, PathFactors, inverse_softplus, require_positive

_FLOOR = 1e-4
_STRONGEST = 0.99  # From 1 upwards a wide factor is singular in practice.


class VarDimFactors(PathFactors):
    """Factors `I + b * shift` with 0 <= b < 1: one coefficient each, and a signed order of its own.

    No factor adds a sign change in its own signed order.
    """

    kind = "vardim-factors"
    signs: Tensor

    def __init__(self, width: int, depth: int = 1) -> None:
        super().__init__(width, depth)
        self.strength = nn.Parameter(torch.zeros(depth, 1))
        self.register_buffer("signs", torch.ones(depth, width - 1, dtype=torch.int8))

    def kernel_form(self) -> Form:
        strength = torch.where(self.strength < 0, -self.strength, self.strength)  # Unlike abs, it has a slope at 0.
        return Form(self.order, strength.clamp_max(_STRONGEST) * self.signs)

    def check(self) -> None:
        super().check()
        if (self.signs.abs() != 1).any():
            raise UserError("a mixer's signs are not all 1 or -1")

    def diagnose(self) -> dict[str, float]:
        return _diagnose(self)

    @classmethod
    def peel(cls, columns: Tensor, small: Tensor) -> tuple[Self, Tensor]:
        order = sweeps.correlated_order(columns)
        ordered = columns[order]
        multipliers = sweeps.fit_multipliers(ordered, small[order], one_size=True).clamp(-_STRONGEST, _STRONGEST)
        factor = cls.holding(
            len(order),
            order=pack_order(order[None]),
            strength=multipliers[None, :1].abs(),
            signs=torch.where(multipliers[None] < 0, -1, 1).to(torch.int8),
        )
        return factor, sweeps.eliminate(ordered, multipliers)[order.argsort()]


class VarDim(Mixer):
    """z[i] = h[i-1] + a h[i], `depth` times over, each with its own a = softplus(theta) + 1e-4 that starts at 1.

    The output never has more sign changes along the channels than the input.

    Args:
        width: channels.
        depth: the number of factors.
        gains: follow each factor with a learned positive gain, which starts at 1/2 to keep the norm near 1.
        norm: end with an RMS norm with positive gains. A norm that subtracted the mean could add sign changes.
            The mixer is then not linear, and has no `to_dense`.
        constrained: False frees `a` in sign and learns every subdiagonal weight, as an ablation.
    """

    kind = "vardim"
    factors = VarDimFactors

    def __init__(
        self, width: int, depth: int = 4, *, gains: bool = False, norm: bool = False, constrained: bool = True
    ) -> None:
        super().__init__(width)
        require_positive(depth=depth)
        self.depth, self.constrained = depth, constrained
        ones = torch.ones(depth)
        self.theta = nn.Parameter(inverse_softplus(ones - _FLOOR) if constrained else ones)
        self.subdiagonal = None if constrained else nn.Parameter(torch.ones(depth, width - 1))
        self.log_gains = nn.Parameter((ones / 2).log()) if gains else None
        self.log_norm_gains = nn.Parameter(torch.zeros(width)) if norm else None

    def settings(self) -> dict[str, Any]:
        options = {"gains": self.log_gains is not None, "norm": self.log_norm_gains is not None}
        return {"width": self.width, "depth": self.depth, **options, "constrained": self.constrained}

    def mix(self, x: Tensor) -> Tensor:
        h, theta = widened(x), widened(self.theta)
        for k, a in enumerate(softplus(theta) + _FLOOR if self.constrained else theta):
            shifted = h[..., :-1] if self.subdiagonal is None else h[..., :-1] * self.subdiagonal[k]
            h = a * h + pad(shifted, (1, 0))
        if self.log_gains is not None:
            h = h * widened(self.log_gains).sum().exp()
        if self.log_norm_gains is not None:
            h = rms_norm(h, (self.width,), eps=1e-12) * widened(self.log_norm_gains).exp()
        return h.to(x.dtype)

    def to_dense(self) -> Tensor:
        if self.log_norm_gains is not None:
            raise UserError("With norm=True this mixer is not linear, so it has no matrix.")
        return super().to_dense()

    def diagnose(self) -> dict[str, float]:
        return _diagnose(self, linear=self.log_norm_gains is None)

    @classmethod
    def near_identity(cls, width: int, depth: int) -> VarDimFactors:
        """Factors with the gain 1/a folded in, which lets them reach the identity, all in the natural order."""
        return VarDimFactors(width, depth).transposed()


def _diagnose(mixer: Mixer, *, linear: bool = True) -> dict[str, float]:
    before, after = diagnostics.sign_variation(mixer)
    metrics = {"sign changes before": before, "sign changes after": after}
    return {**metrics, "spectral norm": diagnostics.spectral_norm(mixer)} if linear else metrics
