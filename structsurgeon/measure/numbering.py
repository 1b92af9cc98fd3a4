"""Whether data that gives its classes as bare numbers numbers them as the model does."""

import logging

import torch
from torch import Tensor, nn

from ..data.calibration import Split
from ..data.tasks import Task
from ..errors import UserError
from .scores import Scores, as_is, collect

logger = logging.getLogger(__name__)

_DOUBT = 4  # standard errors


def require_same_numbering(scores: Scores, task: Task, data: str) -> None:
    """The reference's predictions decide or, with no reference, the model's own."""
    if not task.guesses_numbering or "label" not in scores:
        return
    if pair := _confused(scores["label"], scores.get("reference_prediction", scores["prediction"])):
        names = task.config.id2label
        raise UserError(
            f"{data} numbers its classes in another order than the model: its {pair[0]} stands for {names[pair[1]]}, "
            f"and the model's {pair[0]} for {names[pair[0]]}. Give the classes by their names."
        )


def check_numbering(model: nn.Module, task: Task, split: Split) -> None:
    if task.guesses_numbering:
        require_same_numbering(collect(as_is(model), None, task, split.batches, None), task, split.name)


def without_misnumbered_labels(model: nn.Module, task: Task, split: Split) -> Split:
    try:
        check_numbering(model, task, split)
    except UserError as error:
        logger.warning("The labels are not used. %s", error)
        return split._replace(batches=[batch._replace(labels=None) for batch in split.batches])
    return split


def _confused(labels: Tensor, predictions: Tensor) -> tuple[int, int] | None:
    """A label and the class that it stands for, if another numbering fits the predictions beyond doubt.

    On the labels that it moves, that numbering must be right for most, and better than both the given one and any
    constant guess. So a model that is only bad, or that always gives one class, does not count.
    """
    from scipy.optimize import linear_sum_assignment

    classes, places = torch.stack([labels, predictions]).unique(return_inverse=True)
    count = len(classes)
    confusion = (places[0] * count + places[1]).bincount(minlength=count**2).view(count, count).double()
    own = torch.arange(count)
    best = torch.from_numpy(linear_sum_assignment(confusion + 0.5 * torch.eye(count), maximize=True)[1])
    moved, hits = best != own, confusion[own, best]
    # Some numbering fits any one example of a class, so that one is no evidence.
    right, given = (hits[moved] - 1).clamp_min(0).sum(), confusion.diagonal()[moved].sum()
    by_chance = (confusion.sum(1) * confusion.sum(0)[best])[moved].sum() / len(labels)
    total = confusion[moved].sum()
    is_clear = right - given > _DOUBT * total.sqrt() and right - by_chance > _DOUBT * total.sqrt() / 2
    if not (is_clear and right > 0.7 * total):
        return None
    clearest = (hits * moved).argmax()
    return int(classes[clearest]), int(classes[best[clearest]])
