"""Train the floats of a block, or of some norms, against the original's outputs."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from ..mixers.base import AnyMixer

_RATE, _WARM_UP = 1.5e-3, 3
_TRAINED_ON, _JUDGED_ON = 3, 24  # one batch in so many


def block_loss(outputs: Tensor, wanted: Tensor, fisher: Tensor) -> Tensor:
    """The mean squared error under the Fisher factor of the block's outputs.

    Whatever reads a token normalises it first, so the error of an unusually large one, such as a sink, counts less.
    """
    errors, sizes = (outputs - wanted).flatten(0, -2), wanted.flatten(0, -2).square().mean(1).clamp_min(1e-30)
    return (torch.linalg.vecdot(errors @ fisher, errors) * (sizes.median() / sizes).clamp_max(1)).mean()


@torch.no_grad()
def descend(
    parts: Mapping[nn.Module, torch.dtype], loss: Callable[[int], Tensor], batches: int, rate: float = _RATE
) -> bool:
    """Adam on some batches. The result stays if it does better on others, once each part is rounded to its dtype."""
    steps, judged = batches // _TRAINED_ON, range(batches - 1, batches // _TRAINED_ON - 1, -_JUDGED_ON)
    dtypes = {value: dtype for part, dtype in parts.items() for value in part.parameters() if value.numel()}
    if not steps or not dtypes:
        return False
    mixers = [each for part in parts for each in part.modules() if isinstance(each, AnyMixer)]
    coefficients = {value for mixer in mixers for value in mixer.parameters()}
    units = {value: 1.0 if value in coefficients else _unit(value.float()) for value in dtypes}
    start, before = {value: value.clone() for value in dtypes}, sum(map(loss, judged))
    moves = {value: torch.zeros_like(value, dtype=torch.float32) for value in dtypes}
    optimizer = torch.optim.Adam(moves.values(), betas=(0.8, 0.95), eps=1e-20)
    for step in range(steps):
        trained = [value.requires_grad_() for value in dtypes]
        with torch.enable_grad():
            found = loss(step)
        gradients = torch.autograd.grad(found, trained, materialize_grads=True) if found.requires_grad else ()
        for move, gradient in zip(moves.values(), gradients, strict=False):
            move.grad = gradient.float() / before.clamp_min(1e-30)  # type: ignore[union-attr]
        optimizer.param_groups[0]["lr"] = rate * min((step + 1) / _WARM_UP, 1 - step / steps)
        optimizer.step()
        for value, move in moves.items():
            value.requires_grad_(False).copy_(start[value] + units[value] * move)
    for value, dtype in dtypes.items():
        value.copy_(value.to(dtype))
    if not (is_better := bool(sum(map(loss, judged)) < before)):
        for value in dtypes:
            value.copy_(start[value])
    return is_better


def _unit(value: Tensor) -> Tensor:
    """Steps are in proportion to a tensor's typical entry, and smaller for small ones, which tame huge channels."""
    typical = value.abs().median()
    return value.abs().minimum(typical) + 0.1 * typical
