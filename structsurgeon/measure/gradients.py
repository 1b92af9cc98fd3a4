"""A backward pass that tells how far a change in any layer's output would move the model's."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..data.tasks import Outputs


class Paired(torch.autograd.Function):
    """Hands `receive` the kept tensors and then the gradient at `output`. A recomputed block brings those back."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, receive: Callable[..., None], *kept: Tensor) -> Tensor:
        ctx.save_for_backward(*kept)
        ctx.receive = receive
        return output.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        kept = ctx.saved_tensors
        ctx.receive(*kept, gradient)
        return gradient, None, *(None for _ in kept)


def random_gradient(outputs: Outputs) -> Tensor:
    """A random gradient at the outputs whose covariance is the curvature of the divergence from the original.

    For logits that is `diag(p) - p p^T`, as for a label drawn from p. Random signs on every class give the same
    mean with less noise, since a confident prediction no longer counts only on its rare misses.
    """
    rows = outputs.rows.detach()
    gradient = torch.empty_like(rows)
    step = max(1, 2**20 // rows.shape[1])
    for start in range(0, len(rows), step):
        chunk = rows[start : start + step].float()
        draws = chunk.new_empty(chunk.numel() // 8 + 1, dtype=torch.int64).random_(-(2**63), None)
        signs = draws.view(torch.int8)[: chunk.numel()].view(chunk.shape).float()  # Eight from each draw.
        if outputs.are_logits:
            p = chunk.softmax(-1)
            signs = p.sqrt().copysign_(signs)
            gradient[start : start + step] = signs.addcmul_(p, signs.sum(-1, keepdim=True), value=-1)
        else:
            gradient[start : start + step] = torch.ones_like(chunk).copysign_(signs)
    return gradient
