"""The power series A and B of a Sprugnoli involution, `(Tz)(x) = A(x) z(x) + B(x) z(-x)`.

T is its own inverse exactly when A is odd and `A(x)^2 + B(x) B(-x) = 1`.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

Series = list[Any]
"""Coefficients from degree 0 upwards: exact fractions, or tensors."""


def stable_series(theta: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:
    """A = sin(theta) and B = cos(theta) exp(h), from the (..., terms) coefficients of x, x^3, ... of each.

    Both polynomials are scaled down to an absolute sum of at most 1, which bounds T's condition number by e^4 at
    any length. The series then fall off faster than 2^k / k!, so their values on the unit circle give them exactly.
    """
    taps = 64 * theta.shape[-1]

    def on_circle(odd: Tensor) -> Tensor:
        odd = odd / odd.abs().sum(-1, keepdim=True).clamp_min(1)
        return torch.fft.rfft(torch.stack([torch.zeros_like(odd), odd], -1).flatten(-2), taps)

    sine, cosine, growth = _sin_cos_exp(on_circle(theta), on_circle(h))
    return torch.fft.irfft(sine, taps), torch.fft.irfft(cosine * growth, taps)


def _sin_cos_exp(angle: Tensor, exponent: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    if not torch.compiler.is_exporting():
        return angle.sin(), angle.cos(), exponent.exp()
    (x, y), (size, turn) = (torch.view_as_real(z).unbind(-1) for z in (angle, exponent))  # ONNX has only the real ones.
    sine, cosine = (
        torch.complex(x.sin() * y.cosh(), x.cos() * y.sinh()),
        torch.complex(x.cos() * y.cosh(), -x.sin() * y.sinh()),
    )
    return sine, cosine, torch.polar(size.exp(), turn)


def literal_series(f: Sequence[Any], h: Sequence[Any], length: int) -> tuple[Series, Series]:
    """The spec's A = x f / (1 - x^2) and B = s exp(h) / (1 - x), to `length` terms.

    f: the coefficients of x^2, x^4, ... after a leading 1. h: those of x, x^3, ... The series converge only within
    a radius of about 0.6, so T's condition number grows exponentially with the length.
    """
    zero = 0 * f[0]
    a = _over_one_minus(_spread([zero + 1, *f], 1, length), power=2)
    exponent = _spread(h, 1, length)
    growth = [zero + 1]
    for n in range(1, length):
        growth.append(sum(k * exponent[k] * growth[n - k] for k in range(1, n + 1)) / n)
    return a, _over_one_minus(_product(square_root(literal_q(f, length)), growth), power=1)


def literal_q(f: Sequence[Any], length: int) -> Series:
    """q = (1 - x^2) - x^2 f^2 / (1 - x^2)."""
    one = 0 * f[0] + 1
    shifted = _spread([one, *f], 1, length)
    quotient = _over_one_minus(_product(shifted, shifted), power=2)
    return [left - right for left, right in zip(_spread([one, -one], 0, length), quotient, strict=True)]


def square_root(q: Series) -> Series:
    """Of a series that starts with 1."""
    s = q[:1]
    for n in range(1, len(q)):
        s.append((q[n] - sum(s[i] * s[n - i] for i in range(1, n))) / 2)
    return s


def _spread(coefficients: Sequence[Any], first: int, length: int) -> Series:
    """`coefficients` at the degrees first, first + 2, ..."""
    placed = {first + 2 * at: coefficient for at, coefficient in enumerate(coefficients)}
    return [placed.get(degree, 0 * coefficients[0]) for degree in range(length)]


def _product(left: Series, right: Series) -> Series:
    return [sum(left[k] * right[n - k] for k in range(n + 1)) for n in range(len(left))]


def _over_one_minus(series: Series, power: int) -> Series:
    quotient = series[:power]
    for coefficient in series[power:]:
        quotient.append(coefficient + quotient[-power])
    return quotient
