"""What training lowers: a mix of the divergence from the teacher and the task's own loss."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from ..data.tasks import IGNORED, Batch, Task
from ..measure.scores import Scores, comparable, distance
from ..mixers.base import AnyMixer


class Objective(NamedTuple):
    task: Task
    teacher: nn.Module | None
    task_weight: float

    def loss(self, student: nn.Module, batch: Batch) -> Tensor:
        """The mean over the batch's predictions, plus the mixers' penalties."""
        with torch.no_grad():
            wanted = None if self.teacher is None else comparable(*self.task.run(self.teacher, batch)[:2])
        rows, are_logits, labels = self.task.run(student, batch)
        rows = comparable(rows, are_logits)
        total = rows.new_zeros(())
        if wanted is not None:
            total = total + (1 - self.task_weight) * distance(rows, wanted, are_logits).mean()
        if labels is not None and self.task_weight:
            total = total + self.task_weight * self.task.losses(rows, labels).sum() / (labels != IGNORED).sum()
        penalties = [mixer.penalty() for mixer in _outermost_mixers(student)]
        return total + sum(each.full_tensor() if isinstance(each, DTensor) else each for each in penalties)

    def value(self, scores: Scores) -> float:
        """The same mix over held-out scores, without the penalties."""
        total = self.task_weight * float(scores["loss"].mean()) if self.task_weight else 0.0
        if self.teacher is not None:
            total += (1 - self.task_weight) * float(scores["distance"].mean())
        return total


def _outermost_mixers(module: nn.Module) -> list[AnyMixer]:
    if isinstance(module, AnyMixer):
        return [module]
    return [mixer for child in module.children() for mixer in _outermost_mixers(child)]
