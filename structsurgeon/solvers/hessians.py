"""What calibration saw of one weight, and the damped problem that follows from it."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..nn.cores.base import Problem


class Damping(NamedTuple):
    """What is added to a metric's diagonal, as shares of each channel's own entry and of the median one."""

    own: float
    typical: float


_INPUT_DAMPING, _GRADIENT_DAMPING = 0.01, 0.1
# Error feedback pushes the error into the directions that calibration found quiet, so it must trust them less.
_ROUNDING_INPUTS, _ROUNDING_GRADIENTS = Damping(0.1, 0.02), Damping(0.25, 0.05)
_ROUNDING_HEAD = Damping(0.0, 0.15)  # A head's input can have a huge mean, which is no less certain for its size.
# The first position is the attention sink: unlike any other, read by all, and too rare to count otherwise.
_FIRST_SHARE = 0.25
# A convolution's gradient is alike at nearby places, so errors on an image's mean patch add up: in ResNet-50, 7 times.
_MEAN_PATCH_SHARE = 7.0
_HEAD_FLOOR, _LOOKUP_FLOOR = 0.3, 0.5  # the share of a table's weight that all its rows have equally


class EmbeddingMoments(NamedTuple):
    """Of a table. Its heads' inputs are a layer's inputs."""

    head_energies: Tensor  # (rows,), the sum of squared gradients at each output of the heads: of p (1 - p) for logits
    lookup_energies: Tensor  # (rows,), and at each looked-up row
    lookups: Tensor | None  # (width, width), the sum of the outer products of the latter


class Moments(NamedTuple):
    """Of one layer. A metric that was not observed is None."""

    mean: Tensor | None = None  # (in,)
    inputs: Tensor | None = None  # (in, in), the covariance
    gradients: Tensor | None = None  # (out, out)
    firsts: Tensor | None = None  # (sequences, in), some sequences' first inputs, or some images' mean patches
    tokens: int = 1  # that had gradients
    table: EmbeddingMoments | None = None

    def problem(
        self, weight: Tensor, *, has_bias: bool, low_bit: bool = False, table: bool = False, slides: bool = False
    ) -> Problem:
        """The damped fitting problem. A bias takes up the error on the mean input; without one the weight must.

        With `low_bit` or `table`, an error is twice the divergence that it adds over all the calibration data, so
        errors compare between any weights that had gradients. A table's output metric is its (rows,) diagonal.
        """
        inputs = None if self.inputs is None else self.inputs.to(weight)
        if inputs is not None and self.mean is not None and (table or not has_bias):
            inputs = inputs.addr(self.mean.to(weight), self.mean.to(weight))
        if table:
            return self._table_problem(weight, inputs)
        if low_bit:
            return self._rounding_problem(weight, inputs, has_bias, _MEAN_PATCH_SHARE if slides else _FIRST_SHARE)
        return Problem(weight, self.fisher(weight.T), damped(inputs, _INPUT_DAMPING, weight.shape[1], weight))

    def fisher(self, outputs: Tensor) -> Tensor:
        """The damped G, for tensors like `outputs`: (..., out)."""
        return damped(self.gradients, _GRADIENT_DAMPING, outputs.shape[-1], outputs)

    def _rounding_problem(self, weight: Tensor, inputs: Tensor | None, has_bias: bool, first_share: float) -> Problem:
        inputs = damped(inputs, _ROUNDING_INPUTS, weight.shape[1], weight)
        if self.firsts is not None and self.mean is not None:
            firsts = (self.firsts - self.mean * has_bias).to(weight)
            inputs.addmm_(firsts.T, firsts, alpha=first_share / len(firsts))
        outputs = damped(self.gradients, _ROUNDING_GRADIENTS, weight.shape[0], weight)
        return Problem(weight, outputs.mul_(self.tokens if _is_live(self.gradients) else _unit(weight, inputs)), inputs)

    def _table_problem(self, weight: Tensor, inputs: Tensor | None) -> Problem:
        """A token is looked up about as often as it is predicted, so one weight for each row serves both uses."""
        rows, width = weight.shape
        energies, floor, damping = weight.new_ones(rows), 1.0, _ROUNDING_GRADIENTS
        metric = weight.new_zeros(width, width)
        if self.table and self.table.lookups is not None and self.table.lookup_energies.any():
            energies, floor = self.table.lookup_energies.to(weight), _LOOKUP_FLOOR
            metric += self.table.lookups.to(weight)
        if self.table and inputs is not None and self.table.head_energies.any():
            energies, floor, damping = self.table.head_energies.to(weight), _HEAD_FLOOR, _ROUNDING_HEAD
            metric += energies.sum() * inputs
        shares = (1 - floor) * energies / energies.sum() + floor / rows
        if _is_live(metric):
            return Problem(weight, shares, damped(metric, damping, width, weight))
        metric = damped(inputs, _ROUNDING_HEAD, width, weight)
        return Problem(weight, weight.new_full((rows,), _unit(weight, metric)), metric)


def _is_live(metric: Tensor | None) -> bool:
    """A model that is certain of every prediction leaves gradients too small for float32 to work with."""
    return metric is not None and bool(metric.diagonal().max() > 1e-24)


def _unit(weight: Tensor, inputs: Tensor) -> float:
    """With no gradients, errors count against the weight's own size, so that all weights get about the same bits."""
    return 1 / (float(weight.var(correction=0) * inputs.diagonal().mean()) or 1.0)


def damped(metric: Tensor | None, damping: float | Damping, size: int, like: Tensor) -> Tensor:
    """A single number is split evenly between the two kinds of damping."""
    if metric is None or not _is_live(metric):
        return torch.eye(size, dtype=like.dtype, device=like.device)
    metric = metric.to(like, copy=True)
    diagonal = metric.diagonal()
    typical = diagonal[diagonal > 1e-12 * diagonal.max()].median()  # Over live channels: most may be dead.
    if isinstance(damping, Damping):
        diagonal += damping.own * diagonal + damping.typical * typical
    else:
        diagonal += damping * (diagonal + typical) / 2
    return metric
