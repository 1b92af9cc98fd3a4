"""What training lowers: a mix of the KL divergence from the teacher and the task's own loss.

This is distillation, at a temperature of 1: Hinton, Vinyals and Dean, "Distilling the Knowledge in a Neural Network",
arXiv:1503.02531.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from ..data.tasks import IGNORED, Batch, Task
from ..measure.scores import Scores, comparable, distance
from ..mixers.base import AnyMixer
from .heads import Heads


class Objective(NamedTuple):
    task: Task
    teacher: nn.Module | None
    task_weight: float
    heads: Heads | None = None

    def loss(self, student: nn.Module, batch: Batch) -> Tensor:
        """The mean over the batch's predictions, plus the mixers' penalties."""
        if self.heads is not None and batch.labels is not None:
            part = functools.partial(self._part, True, batch.labels.numel(), _count(batch.labels))
            total = self.heads.total(self.task, student, self.teacher, batch, part)
        else:
            with torch.no_grad():
                wanted = None if self.teacher is None else self.task.run(self.teacher, batch).rows
            rows, are_logits, labels = self.task.run(student, batch)
            total = self._part(are_logits, len(rows), _count(labels), rows, wanted, labels)
        penalties = [mixer.penalty() for mixer in _outermost_mixers(student)]
        return total + sum(each.full_tensor() if isinstance(each, DTensor) else each for each in penalties)

    def _part(
        self, are_logits: bool, count: int, labelled: int, rows: Tensor, wanted: Tensor | None, labels: Tensor | None
    ) -> Tensor:
        """These rows' part of the mean over a batch of `count` predictions and `labelled` labels."""
        rows = comparable(rows, are_logits)
        total = rows.new_zeros(())
        if wanted is not None:
            distances = distance(rows, comparable(wanted, are_logits), are_logits)
            total = total + (1 - self.task_weight) * distances.sum() / count
        if labels is not None and self.task_weight:
            total = total + self.task_weight * self.task.losses(rows, labels).sum() / labelled
        return total

    def value(self, scores: Scores) -> float:
        """The same mix over held-out scores, without the penalties."""
        total = self.task_weight * float(scores["loss"].mean()) if self.task_weight else 0.0
        if self.teacher is not None:
            total += (1 - self.task_weight) * float(scores["distance"].mean())
        return total


def _count(labels: Tensor | None) -> int:
    return 0 if labels is None else int((labels != IGNORED).sum())


def _outermost_mixers(module: nn.Module) -> list[AnyMixer]:
    if isinstance(module, AnyMixer):
        return [module]
    return [mixer for child in module.children() for mixer in _outermost_mixers(child)]
