"""The Sprugnoli mixer: a lower triangular matrix that is its own inverse."""

from typing import Self

import torch
from torch import Tensor, nn

from ..errors import UserError, require_choice
from ..kernels.packing import Form, Kind
from ..kernels.reference import widened
from . import diagnostics, sweeps
from .base import Factors, Mixer, SequenceMixer, require_positive
from .convolution import causal_convolution
from .series import literal_series, stable_series

_TERMS = 2
_LONGEST_LITERAL = 32  # The literal form's condition number is about 1e11 here.


class SprugnoliFactors(Factors):
    """Factors T J with J = diag((-1)^k), or their transposes. T alone is never the identity, but T J can be."""

    kind = "sprugnoli-factors"

    def __init__(self, width: int, depth: int = 1, upper: bool = False) -> None:
        super().__init__(width, depth)
        self.upper = upper
        self.theta = nn.Parameter(torch.zeros(depth, _TERMS))
        self.h = nn.Parameter(torch.zeros(depth, _TERMS))

    def mix(self, x: Tensor) -> Tensor:
        y = widened(x)
        for a, b in zip(*stable_series(widened(self.theta), widened(self.h)), strict=True):
            y = _alternate(_transposed_involution(a, b, y)) if self.upper else _involution(a, b, _alternate(y))
        return y.to(x.dtype).contiguous()

    def kernel_form(self) -> Form:
        return Form(None, torch.cat([self.theta, self.h], 1), Kind.UPPER_SERIES if self.upper else Kind.LOWER_SERIES)

    def transposed(self) -> Self:
        mixer = self.holding(self.width, theta=self.theta.flip(0), h=self.h.flip(0))
        mixer.upper = not self.upper
        return mixer

    def diagnose(self) -> dict[str, float]:
        return _diagnose_worst(self.theta, self.h, self.width)

    @classmethod
    def peel(cls, columns: Tensor, small: Tensor) -> tuple[Self, Tensor]:
        """Near the identity, subdiagonal m of T J holds `h_m + theta_m` in even columns and `h_m - theta_m` in odd.

        Each round regresses the remainder's columns on those m further on, and moves the coefficients by that.
        """
        theta, h, reduced = columns.new_zeros(_TERMS), columns.new_zeros(_TERMS), columns
        for _ in range(2):
            weights = torch.addcmul(sweeps.SOFTNESS * small.square(), reduced, reduced).reciprocal_()
            for term, lag in enumerate(range(1, min(2 * _TERMS, len(columns)), 2)):
                weighted = weights[:-lag] * reduced[lag:]
                along, curvature = (torch.linalg.vecdot(weighted, other) for other in (reduced[:-lag], reduced[lag:]))
                even, odd = (along[at::2].sum() / curvature[at::2].sum().clamp_min(1e-12) for at in (0, 1))
                h[term] += (even + odd) / 2
                theta[term] += (even - odd) / 2
            reduced = _transposed_involution(*stable_series(theta, h), _alternate(columns.T)).T.contiguous()
        return cls.holding(len(columns), theta=theta[None], h=h[None]), reduced


class SprugnoliSequence(SequenceMixer):
    """The stable form of `Sprugnoli` along the sequence: (..., length, width) -> (..., length, width), any length.

    Args:
        width: channels.
        groups: the channels fall into this many equal runs, each with a T of its own.
        terms: the coefficients of each of theta and h.
        from_identity: apply T J, which starts as the identity but is not its own inverse, in place of T.
    """

    kind = "sprugnoli-sequence"

    def __init__(self, width: int, *, groups: int = 1, terms: int = _TERMS, from_identity: bool = False) -> None:
        super().__init__(width)
        _require_groups(width, groups, terms)
        self.groups, self.terms, self.from_identity = groups, terms, from_identity
        self.theta = nn.Parameter(torch.zeros(groups, terms))
        self.h = nn.Parameter(torch.zeros(groups, terms))
        self.is_involution = not from_identity

    def remember(self, x: Tensor, positions: Tensor) -> Tensor:
        """Each token, and as one more feature the sign that J gives its position."""
        signs = (1 - 2 * (positions % 2)).to(x.dtype)
        return torch.cat([x, signs[..., None].expand(*x.shape[:-1], 1)], -1)

    def respond(self, history: Tensor, last: int) -> Tensor:
        a, b = (taps[:, None] for taps in stable_series(widened(self.theta), widened(self.h)))
        if self.from_identity:
            a, b = b, a
        recent = widened(history[..., -(last + a.shape[-1]) :, :]).mT
        z = recent[..., :-1, :].unflatten(-2, (self.groups, -1))
        y = causal_convolution(a, z, last) + causal_convolution(b, z * recent[..., None, -1:, :], last)
        return y.flatten(-3, -2).mT.to(history.dtype).contiguous()

    def diagnose(self) -> dict[str, float]:
        return _diagnose_worst(self.theta, self.h, length=256)

    @classmethod
    def for_insertion(cls, width: int) -> Self:
        return cls(width, from_identity=True)


class Sprugnoli(Mixer):
    """T[n, k] = A[n - k] + (-1)^k B[n - k], for series A and B that make T T = I whatever the parameters are.

    Args:
        width: channels.
        groups: the channels fall into this many equal runs, each mixed by a T of its own.
        terms: the coefficients of each of the two polynomials.
        form: "stable" has A = sin(theta) and B = cos(theta) exp(h), and starts as diag((-1)^k). "literal" is the
            spec's series, with `theta` in the place of f. It blows up with the length, so it takes at most 32
            channels to a group.
    """

    kind = "sprugnoli"
    factors = SprugnoliFactors
    along_sequence = SprugnoliSequence
    is_involution = True

    def __init__(self, width: int, *, groups: int = 1, terms: int = _TERMS, form: str = "stable") -> None:
        super().__init__(width)
        _require_groups(width, groups, terms)
        require_choice("form", form, ("stable", "literal"))
        if form == "literal" and width // groups > _LONGEST_LITERAL:
            raise UserError(f"The literal series blow up past {_LONGEST_LITERAL} channels to a group. Use more groups.")
        self.groups, self.terms, self.form = groups, terms, form
        self.theta = nn.Parameter(torch.zeros(groups, terms))
        self.h = nn.Parameter(torch.zeros(groups, terms))

    def mix(self, x: Tensor) -> Tensor:
        z = widened(x).unflatten(-1, (self.groups, -1))
        if self.form == "stable":
            a, b = stable_series(widened(self.theta), widened(self.h))
        else:
            series = literal_series(self.theta.double().unbind(1), self.h.double().unbind(1), z.shape[-1])
            a, b, z = *(torch.stack(coefficients, 1) for coefficients in series), z.double()
        return _involution(a, b, z).flatten(-2).to(x.dtype)

    def diagnose(self) -> dict[str, float]:
        return {
            "involution error": diagnostics.involution_error(self),
            "reconstruction error": diagnostics.reconstruction_error(self),
        }


def _alternate(z: Tensor) -> Tensor:
    """J z."""
    return z * (1 - 2 * (torch.arange(z.shape[-1], device=z.device) % 2))


def _involution(a: Tensor, b: Tensor, z: Tensor) -> Tensor:
    return causal_convolution(a, z) + causal_convolution(b, _alternate(z))


def _transposed_involution(a: Tensor, b: Tensor, z: Tensor) -> Tensor:
    backwards = z.flip(-1)
    return causal_convolution(a, backwards).flip(-1) + _alternate(causal_convolution(b, backwards).flip(-1))


def _diagnose_worst(theta: Tensor, h: Tensor, length: int) -> dict[str, float]:
    """The largest errors among the involutions of this length that the rows of `theta` and `h` define."""
    metrics = []
    for row in zip(theta, h, strict=True):
        mixer = Sprugnoli(length, terms=theta.shape[1]).to(theta)
        mixer.load_state_dict({"theta": row[0][None], "h": row[1][None]})
        metrics.append(mixer.diagnose())
    return {name: max(each[name] for each in metrics) for name in metrics[0]}


def _require_groups(width: int, groups: int, terms: int) -> None:
    require_positive(groups=groups, terms=terms)
    if width % groups:
        raise UserError(f"{width} channels do not fall into {groups} equal groups.")
