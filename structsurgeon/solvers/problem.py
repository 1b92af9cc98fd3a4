"""What every layer is fitted to."""

from typing import NamedTuple

from torch import Tensor

from ..formats.base import Traits
from ..kernels.linalg import matmul


class Problem(NamedTuple):
    """Find the M that minimises `|| G^½ (weight - M) H^½ ||²`. G and H are positive definite.

    G ⊗ H is the Kronecker-factored curvature of K-FAC (Martens and Grosse, 2015).
    """

    weight: Tensor  # (out, in)
    fisher: Tensor  # G: (out, out), or its (out,) diagonal, for an embedding and a quantized layer of a wide MLP
    hessian: Tensor  # H: (in, in)
    traits: Traits = Traits()

    def energy(self, matrix: Tensor) -> Tensor:
        if self.fisher.ndim == 2:
            return (matmul(self.fisher, matrix) * matmul(matrix, self.hessian)).sum()
        return matmul(matrix, self.hessian).mul_(matrix).sum(1) @ self.fisher

    def error(self, matrix: Tensor) -> float:
        return float(self.energy(self.weight - matrix))

    def scales(self) -> tuple[Tensor, Tensor]:
        """The factors on rows and on columns that give G and H a unit diagonal."""
        return self.fisher.diagonal().sqrt(), self.hessian.diagonal().sqrt()
