"""A causal model's loss from a few positions' logits at a time: all of a batch's take more memory than its blocks."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from ..data.tasks import Batch, CausalTask, Task
from ..models.placement import wrapped

_CHUNK_LOGITS = 2**23

Loss = Callable[[Tensor, Tensor | None, Tensor | None], Tensor]
"""The sum over some predictions, from the student's rows, the teacher's rows and the labels."""


class Heads(NamedTuple):
    """The last layers of a student and of its teacher."""

    student: nn.Module
    teacher: nn.Module | None
    classes: int

    @classmethod
    def find(cls, task: Task, student: nn.Module, teacher: nn.Module | None) -> Self | None:
        """None unless each model gives out what its head gave, with no cap or scale after it."""
        if not isinstance(task, CausalTask):
            return None
        own, other = (model and _plain_head(task, model) for model in (student, teacher))
        return None if own is None or (teacher and other is None) else cls(own, other, task.vocabulary)

    def total(self, task: Task, student: nn.Module, teacher: nn.Module | None, batch: Batch, loss: Loss) -> Tensor:
        """It is computed in the place of the student's head, so that DDP, FSDP and autocast see it as the model's."""
        assert batch.labels is not None
        labels, wanted = batch.labels.flatten(), list[Tensor]()

        def keep_inputs(head: nn.Module, forward: Any, x: Tensor) -> Tensor:
            wanted.append(x.flatten(0, -2))
            return x[..., :1]

        def by_chunks(head: nn.Module, forward: Any, x: Tensor) -> Tensor:
            def part(rows: Tensor, own: slice) -> Tensor:
                with torch.no_grad(), torch.autocast(x.device.type, enabled=False):
                    theirs = None if self.teacher is None else self.teacher(wanted[0][own])
                return loss(forward(rows), theirs, labels[own].to(x.device))

            size = max(1, _CHUNK_LOGITS // self.classes)
            return sum_in_chunks(part, x.flatten(0, -2), size, student.parameters()).expand(*x.shape[:-1], 1)

        if teacher is not None and self.teacher is not None:
            with torch.no_grad(), wrapped([self.teacher], keep_inputs):
                task.run(teacher, batch)
        with wrapped([self.student], by_chunks):
            return task.run(student, batch).rows[0, 0]


@torch.no_grad()
def _plain_head(task: CausalTask, model: Any) -> nn.Module | None:
    if (head := model.get_output_embeddings()) is None:
        return None
    seen: list[Tensor] = []
    with head.register_forward_hook(lambda _, args, output: seen.extend([output.clone()] * len(args))):
        rows = task.run(model, task.batch(torch.arange(2)[None])).rows
    return head if len(seen) == 1 and torch.equal(seen[0].flatten(0, -2).float(), rows.float()) else None


def sum_in_chunks(
    function: Callable[[Tensor, slice], Tensor], rows: Tensor, size: int, parameters: Iterable[Tensor]
) -> Tensor:
    """The sum of `function(rows[part], part)`. Each part's backward pass runs at once, so nothing of it is kept."""
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    total, at_rows, sums = rows.new_zeros((), dtype=torch.float32), torch.empty_like(rows), dict[Tensor, Tensor]()
    for part in (slice(start, start + size) for start in range(0, len(rows), size)):
        chunk = rows[part].detach().requires_grad_()
        value = function(chunk, part)
        at_rows[part], *gradients = torch.autograd.grad(value, [chunk, *trained], allow_unused=True)
        sums |= {key: sums.get(key, 0) + g for key, g in zip(trained, gradients, strict=True) if g is not None}
        total += value.detach()
    return _Known.apply(total, [at_rows, *sums.values()], rows, *sums)


class _Known(torch.autograd.Function):
    """A value whose gradients at `inputs` have been found already."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, gradients: list[Tensor], *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*gradients)
        return value.clone()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *(gradient * scale for gradient in ctx.saved_tensors)
