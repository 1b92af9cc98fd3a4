"""The eigenbasis of H or G, whole or cut short."""

from typing import NamedTuple, Self

import torch
from torch import Tensor


class Spectrum(NamedTuple):
    """A function f of the matrix acts along an axis of x as `synthesise(gains(f(values)) * analyse(x))`.

    A basis that is cut short takes every other direction to have one eigenvalue, their mean. The coordinates are then
    those in the basis followed by the channels themselves, which stand for that eigenvalue.
    """

    values: Tensor  # one for each coordinate, over the geometric mean of the eigenvalues
    basis: Tensor  # (width, rank)

    @classmethod
    def of(cls, matrix: Tensor, rank: int | None) -> Self:
        """With only about the `rank` largest eigenvalues, where that saves much."""
        width = len(matrix)
        if rank is None or width < 2 * rank:
            values, basis = torch.linalg.eigh(matrix)
        else:  # A randomised range finder (Halko et al., 2011), with one power iteration.
            span = torch.linalg.qr(matrix @ (matrix @ matrix.new_empty(width, rank).normal_())).Q
            values, rotation = torch.linalg.eigh(span.T @ matrix @ span)
            rest = (matrix.trace() - values.sum()) / (width - rank)
            values, basis = torch.cat([values, rest.expand(width)]), span @ rotation
        values = values.clamp_min(1e-6)
        return cls(values / values[:width].log().mean().exp(), basis)

    @property
    def is_whole(self) -> bool:
        return len(self.values) == len(self.basis)

    def analyse(self, x: Tensor, axis: int) -> Tensor:
        own = x @ self.basis if axis else self.basis.T @ x
        return own if self.is_whole else torch.cat([own, x], axis)

    def gains(self, function: Tensor, axis: int) -> Tensor:
        """In place. The channels already carry the basis's directions, which need only the difference."""
        if not self.is_whole:
            function.narrow(axis, 0, self.basis.shape[1]).sub_(function.narrow(axis, -1, 1).clone())
        return function

    def synthesise(self, coordinates: Tensor, axis: int) -> Tensor:
        own, rest = coordinates.tensor_split([self.basis.shape[1]], axis)
        x = own @ self.basis.T if axis else self.basis @ own
        return x if self.is_whole else x.add_(rest)
