"""Drift is how far the converted model's activations have moved from the original's. A layer can take some back."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..kernels.linalg import add_gram, from_panels, panels_size
from .hessians import damped

# The ridge is this times a layer's inputs over its tokens. Much less fits like text better, and other text worse.
_RIDGE = 8.0


class Correction(NamedTuple):
    """What to add to a layer, and the moments of the inputs that it now gets."""

    weight: Tensor  # (out, in)
    bias: Tensor  # (out,)
    mean: Tensor  # (in,)
    inputs: Tensor  # (in, in), the covariance


class Drift:
    """The sums for a ridge regression of what a layer's outputs lack on its inputs."""

    def __init__(self, x: Tensor, lacking: Tensor) -> None:
        """From the first batch. x: (tokens, in), and lacking: (tokens, out)."""
        self.tokens, self.shift = 0, x.mean(0)  # A large mean would leave the covariance only rounding.
        self.panels, self.products = x.new_zeros(panels_size(x.shape[1])), x.new_zeros(lacking.shape[1], x.shape[1])
        self.inputs, self.lacking = x.new_zeros(x.shape[1]), x.new_zeros(lacking.shape[1])
        self.add(x, lacking)

    def add(self, x: Tensor, lacking: Tensor) -> None:
        x = x - self.shift
        add_gram(self.panels, x)
        self.products.addmm_(lacking.T, x)
        self.inputs += x.sum(0)
        self.lacking += lacking.sum(0)
        self.tokens += len(x)

    def correction(self, *, has_bias: bool) -> Correction:
        offset, lacking = self.inputs / self.tokens, self.lacking / self.tokens
        mean, width = self.shift + offset, len(offset)
        covariance = from_panels(self.panels, width).div_(self.tokens).addr_(offset, offset, alpha=-1)
        hessian, products = covariance, (self.products / self.tokens).addr_(lacking, offset, alpha=-1)
        if not has_bias:
            hessian, products = hessian.addr(mean, mean), products.addr_(lacking, mean)
        hessian = damped(hessian, max(1e-3, _RIDGE * width / self.tokens), width, hessian)
        weight = torch.cholesky_solve(products.T, torch.linalg.cholesky_ex(hessian).L).T
        return Correction(weight, lacking - weight @ mean, mean, covariance)
