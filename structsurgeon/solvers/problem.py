"""What every layer is fitted to."""

from typing import NamedTuple

from torch import Tensor


class Problem(NamedTuple):
    """Find the M that minimises `|| G^½ (weight - M) H^½ ||²`. G and H are positive definite.

    G ⊗ H is the Kronecker-factored curvature of K-FAC (Martens and Grosse, 2015).
    """

    weight: Tensor  # (out, in)
    fisher: Tensor  # G: (out, out), or for an embedding its (out,) diagonal
    hessian: Tensor  # H: (in, in)

    def energy(self, matrix: Tensor) -> Tensor:
        if self.fisher.ndim == 2:
            return ((self.fisher @ matrix) * (matrix @ self.hessian)).sum()
        return (matrix @ self.hessian).mul_(matrix).sum(1) @ self.fisher

    def error(self, matrix: Tensor) -> float:
        return float(self.energy(self.weight - matrix))

    def scales(self) -> tuple[Tensor, Tensor]:
        """The factors on rows and on columns that give G and H a unit diagonal."""
        return self.fisher.diagonal().sqrt(), self.hessian.diagonal().sqrt()
