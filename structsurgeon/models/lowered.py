"""Convolutions and fused experts are lowered to matmuls, each a child that a structured layer can replace."""

from abc import ABC, abstractmethod

from torch import Tensor, nn


class Lowered(nn.Module, ABC):
    """Computes what the module in whose place it stands computed."""

    @abstractmethod
    def guards(self) -> dict[str, tuple[int, ...]]:
        """For each weight of that module, an empty shape that cannot be loaded as that weight."""

    @abstractmethod
    def dense(self) -> nn.Module:
        """A module of that class, from the `weight` and `bias` of the children."""


class DenseMatmul(nn.Module):
    """A matmul that is not replaced. It shares the original's memory, and so keeps a `transposed` matrix as it is."""

    def __init__(self, matrix: Tensor, bias: Tensor | None, *, transposed: bool = False) -> None:
        super().__init__()
        self.matrix, self.transposed = nn.Parameter(matrix.detach(), matrix.requires_grad), transposed
        self.bias = None if bias is None else nn.Parameter(bias.detach(), bias.requires_grad)

    @property
    def weight(self) -> Tensor:
        """(out, in)"""
        return self.matrix.T if self.transposed else self.matrix

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.linear(x, self.weight, self.bias)
