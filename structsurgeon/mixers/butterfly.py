"""The butterfly mixer, which the trellis core has built in."""

import functools

import torch
from torch import Tensor

from ..kernels.butterfly import butterfly
from . import diagnostics
from .base import Mixer


class Butterfly(Mixer):
    """An orthogonal product of bidiagonal factors that spreads each channel over all the others. It has no parameters.

    Each of its ceil(log2 width) stages flips fixed signs, and maps channels i and i + width // 2 to their sum and
    difference over √2. Along a signed order that is a lower and an upper bidiagonal factor around a diagonal, since
    `[[1, 1], [1, -1]] = [[1, 0], [1, 1]] diag(1, -2) [[1, 1], [0, 1]]`.

    Args:
        width: channels, of any number.
    """

    kind = "butterfly"

    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.depth = (width - 1).bit_length()

    def mix(self, x: Tensor) -> Tensor:
        return butterfly(x)

    def after(self, matrix: Tensor) -> Tensor:
        return butterfly(matrix, transposed=True)

    def to_dense(self) -> Tensor:
        return self.after(torch.eye(self.width))

    def diagnose(self) -> dict[str, float]:
        return {**_diagnosis(self.width)}


@functools.cache
def _diagnosis(width: int) -> dict[str, float]:
    """A model has hundreds of butterflies, but only a few widths."""
    matrix = Butterfly(width).to_dense()
    spectrum = diagnostics.singular_values(matrix)
    return {
        "largest singular value": float(spectrum[0]),
        "smallest singular value": float(spectrum[-1]),
        "largest entry": float(matrix.abs().max()),
    }
