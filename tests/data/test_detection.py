"""A detector is measured on its objects, boxes included."""

import pytest
import torch
import transformers as tf

from structsurgeon.data.tasks.detection import DetectionTask
from structsurgeon.data.tasks.metrics import ratio
from structsurgeon.report.schema import RUINED

from ..tiny import SIZES


@pytest.fixture
def detector():
    config = tf.YolosConfig(**SIZES, image_size=[16, 16], patch_size=8, num_detection_tokens=4, initializer_range=0.1)
    model = tf.YolosForObjectDetection(config).eval()
    model.class_labels_classifier.layers[-1].bias.data[0] += 5
    return model


def save(model, folder):
    model.save_pretrained(folder)
    tf.YolosImageProcessorPil(size={"height": 16, "width": 16}).save_pretrained(folder)


def test_boxes_that_move_are_lost_objects(run, detector, image_folder):
    save(detector, "original")
    detector.bbox_predictor.layers[-1].bias.data[:2] += 3
    save(detector, "moved")
    result = run("evaluate", "moved", "--against", "original", "--data", image_folder, "--json")
    assert (result["metric"], result["value"], result["against"]["value"]) == ("detection_agreement", 0, 1)
    assert result["warnings"] == [RUINED]
    quality = run("convert", "original", "--bits", 8, "--data", image_folder, "--effort", "fast", "--json")["quality"]
    assert (quality["metric"], quality["after"]) == ("detection_agreement", 1)


def test_an_object_is_matched_once_and_by_its_class(detector):
    def objects(*labels):
        return {"labels": torch.tensor(labels), "boxes": torch.tensor([0, 0, 1.0, 1]).expand(len(labels), 4)}

    own, reference = [objects(0, 0, 1), objects(), objects()], [objects(0, 2), objects(1), objects()]
    (metric,) = DetectionTask(detector, None, "image").metrics(own, reference)
    assert len(metric.own) == 2 and ratio(metric.own.sum(0)) == pytest.approx(2 * 1 / (3 + 3))
