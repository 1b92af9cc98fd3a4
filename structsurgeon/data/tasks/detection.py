"""Object detection. Most of a detector's queries find nothing, and its logits say nothing of its boxes."""

from typing import Any

from torch import Tensor, nn

from .base import Batch, Outputs, failing_as
from .media import MediaTask
from .metrics import Metric, f1

_LEAST_SCORE, _LEAST_IOU = 0.5, 0.5


class DetectionTask(MediaTask):
    def predictions(self, model: nn.Module, batch: Batch, outputs: Outputs) -> list[Any]:
        """For each image, the `labels` and `boxes` that the model's own processor makes of its outputs."""
        output = self._call(model, batch)
        with failing_as(type(self.processor).__name__):
            found = self.processor.post_process_object_detection(output, threshold=_LEAST_SCORE)
        return [{name: each[name].cpu() for name in ("labels", "boxes")} for each in found]

    def metrics(self, own: list[Any], reference: list[Any] | None) -> list[Metric]:
        if reference is None:
            return []
        ours, theirs = ([*map(_counts, side, reference)] for side in (own, reference))
        return [f1("detection_agreement", ours, theirs)]


def _counts(found: dict[str, Tensor], wanted: dict[str, Tensor]) -> tuple[int, int]:
    """The most pairs of one class that overlap enough, with no box in two, and the number of all boxes."""
    from scipy.optimize import linear_sum_assignment
    from transformers.loss.loss_for_object_detection import box_iou

    overlaps = box_iou(found["boxes"].float(), wanted["boxes"].float())[0]
    alike = (found["labels"][:, None] == wanted["labels"]) & (overlaps >= _LEAST_IOU)
    return int(alike[linear_sum_assignment(alike, maximize=True)].sum()), sum(alike.shape)
