"""The damped Hessian (H) and Fisher factor (G) of one weight, from what calibration saw of it."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..formats.base import Traits
from .problem import Problem


class Damping(NamedTuple):
    """What is added to the diagonal of H or G, as shares of each channel's own entry and of the median one."""

    own: float
    typical: float


_INPUT_DAMPING, _GRADIENT_DAMPING = 0.01, 0.1
# Error feedback pushes the error into the directions that calibration found quiet, so it must trust them less.
_FEEDBACK_INPUTS, _FEEDBACK_GRADIENTS = Damping(0.1, 0.02), Damping(0.25, 0.05)
_FEEDBACK_HEAD = Damping(0.0, 0.15)  # A head's input can have a huge mean, which is no less certain for its size.
# Few tokens make directions seem quiet. These shares are added for each channel that a token must stand for.
_SCARCE_INPUTS, _SCARCE_GRADIENTS, _SCARCE_HEAD = Damping(0.5, 0.7), Damping(1.5, 1.5), Damping(0.0, 0.7)
# The first position is the attention sink: unlike any other, read by all, and too rare to count otherwise.
_FIRST_SHARE = 0.25
# A convolution's gradient is alike at nearby places, so errors on an image's mean patch add up: in ResNet-50, 7 times.
_MEAN_PATCH_SHARE = 7.0
_HEAD_FLOOR, _LOOKUP_FLOOR = 0.3, 0.5  # the share of an embedding's importance that all its rows have equally


class EmbeddingMoments(NamedTuple):
    """Of an embedding. Its heads' inputs are a layer's inputs."""

    head_energies: Tensor  # (rows,), the sum of squared gradients at each output of the heads: of p (1 - p) for logits
    lookup_energies: Tensor  # (rows,), and at each looked-up row
    lookups: Tensor | None  # (width, width), the sum of the outer products of the latter
    looked_up: int = 0  # how many of those there were


class Moments(NamedTuple):
    """Of one layer. What was not observed is None."""

    mean: Tensor | None = None  # (in,)
    inputs: Tensor | None = None  # (in, in), the covariance
    gradients: Tensor | None = None  # (out, out), or the (out,) diagonal
    firsts: Tensor | None = None  # (sequences, in), some sequences' first inputs, or some images' mean patches
    tokens: int = 1  # that had gradients
    embedding: EmbeddingMoments | None = None
    input_tokens: int = 0

    def problem(self, weight: Tensor, *, has_bias: bool) -> Problem:
        """The damped problem of a core that keeps its weights in float."""
        hessian = damped(self._hessian(weight, has_bias), _INPUT_DAMPING, weight.shape[1], weight)
        return Problem(weight, self.fisher(weight.T), hessian)

    def fisher(self, outputs: Tensor) -> Tensor:
        """The damped G, for tensors like `outputs`: (..., out)."""
        fisher = damped(self.gradients, _GRADIENT_DAMPING, outputs.shape[-1], outputs)
        return fisher if fisher.ndim == 2 else fisher.diag()

    def quantization_problem(self, weight: Tensor, *, has_bias: bool, slides: bool = False) -> Problem:
        """Here and in `embedding_problem`, an error is twice the KL divergence that it adds over all the calibration
        data. So errors compare between any weights that had gradients."""
        (rows, width), inputs = weight.shape, self._hessian(weight, has_bias)
        hessian = shrunk(inputs, _FEEDBACK_INPUTS, _SCARCE_INPUTS, self.input_tokens, width, weight)
        if self.firsts is not None and self.mean is not None:
            firsts = (self.firsts - self.mean * has_bias).to(weight)
            hessian.addmm_(firsts.T, firsts, alpha=(_MEAN_PATCH_SHARE if slides else _FIRST_SHARE) / len(firsts))
        tokens = self.tokens * (self.gradients is not None and self.gradients.ndim == 2)  # A diagonal needs few.
        fisher = shrunk(self.gradients, _FEEDBACK_GRADIENTS, _SCARCE_GRADIENTS, tokens, rows, weight)
        return Problem(
            weight, fisher.mul_(self.tokens if _is_live(self.gradients) else _unit(weight, hessian)), hessian
        )

    def _hessian(self, weight: Tensor, has_bias: bool) -> Tensor | None:
        """A bias takes up the error on the mean input. Without one, the weight must."""
        if self.inputs is None or self.mean is None or has_bias:
            return self.inputs
        return self.inputs.to(weight).addr(self.mean.to(weight), self.mean.to(weight))

    def embedding_problem(self, weight: Tensor) -> Problem:
        """A token is looked up about as often as it is predicted, so one weight for each row serves both uses."""
        (rows, width), inputs = weight.shape, self._hessian(weight, has_bias=False)
        energies, floor, traits = weight.new_ones(rows), 1.0, Traits(is_embedding=True)
        trust = _FEEDBACK_GRADIENTS, _SCARCE_GRADIENTS, self.embedding.looked_up if self.embedding else 0
        hessian = weight.new_zeros(width, width)
        if self.embedding and self.embedding.lookups is not None and self.embedding.lookup_energies.any():
            energies, floor = self.embedding.lookup_energies.to(weight), _LOOKUP_FLOOR
            hessian += self.embedding.lookups.to(weight)
        if self.embedding and inputs is not None and self.embedding.head_energies.any():
            energies, floor = self.embedding.head_energies.to(weight), _HEAD_FLOOR
            trust = _FEEDBACK_HEAD, _SCARCE_HEAD, self.input_tokens
            hessian += energies.sum() * inputs.to(weight)
        shares = (1 - floor) * energies / energies.sum() + floor / rows
        if _is_live(hessian):
            return Problem(weight, shares, shrunk(hessian, *trust, width, weight), traits)
        hessian = damped(inputs, _FEEDBACK_HEAD, width, weight)
        return Problem(weight, weight.new_full((rows,), _unit(weight, hessian)), hessian, traits)


def _is_live(curvature: Tensor | None) -> bool:
    """A model that is certain of every prediction leaves gradients too small for float32 to work with."""
    return curvature is not None and bool(_diagonal(curvature).max() > 1e-24)


def _diagonal(curvature: Tensor) -> Tensor:
    return curvature if curvature.ndim == 1 else curvature.diagonal()


def _unit(weight: Tensor, inputs: Tensor) -> float:
    """With no gradients, errors count against the weight's own size, so that all weights get about the same bits."""
    return 1 / (float(weight.var(correction=0) * inputs.diagonal().mean()) or 1.0)


def shrunk(curvature: Tensor | None, damping: Damping, scarce: Damping, tokens: int, size: int, like: Tensor) -> Tensor:
    """Damped, and shrunk towards its diagonal by how few the tokens were for its size. With 0 tokens, only damped.

    A typical channel keeps its size, so the error that is estimated from the result holds on unseen tokens.
    """
    own, typical = (share * size / tokens if tokens and _is_live(curvature) else 0.0 for share in scarce)
    return damped(curvature, Damping(damping.own + own, damping.typical + typical), size, like).div_(1 + own + typical)


def damped(curvature: Tensor | None, damping: float | Damping, size: int, like: Tensor) -> Tensor:
    """A single number is split evenly between the two kinds of damping."""
    if curvature is None or not _is_live(curvature):
        return torch.eye(size, dtype=like.dtype, device=like.device)
    curvature = curvature.to(like, copy=True)
    diagonal = _diagonal(curvature)
    typical = diagonal[diagonal > 1e-12 * diagonal.max()].median()  # Over live channels: most may be dead.
    if isinstance(damping, Damping):
        diagonal += damping.own * diagonal + damping.typical * typical
    else:
        diagonal += damping * (diagonal + typical) / 2
    return curvature
