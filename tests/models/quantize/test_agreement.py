"""A detector's agreement, between planted answers whose boxes are the same."""

from math import pi

import numpy as np
import pytest
from PIL import Image

import convserve
from convserve.models.formats.readers import read_checkpoint
from convserve.models.quantize.agreement import agreement_for
from tests.models.runners import runner_of
from tests.models.tasks.test_instances import ORIENTED, POSE, instance_segmenter
from tests.models.tasks.tiny import SIDE, planted

BOX = [16, 16, 20, 20, 0.75, 0, 0]


@pytest.fixture
def agreement(tmp_path):
    def between(save, *variants):
        answers = []
        for variant in variants:
            with convserve.load(path := save(tmp_path, variant), "cpu") as model:
                runner = runner_of(model)
                measure = agreement_for(read_checkpoint(path), runner.task)
                photo = runner.prepare(Image.new("RGB", (4 * SIDE, 4 * SIDE)))
                answers.append(runner.predict_batch([photo], [measure.options]))
        scores = [measure.score(answers[0], other) for other in answers[1:]]
        assert all(score.samples == 1 for score in scores)
        return [score.value for score in scores]

    return between


def test_keypoints_must_stay_in_place_unless_they_are_unseen(agreement):
    def save(folder, points):
        return planted(folder, metadata=POSE, y=np.array([BOX + points]).T)

    original = [10, 10, 0.9, 20, 20, 0.01]
    near, unseen_moved, seen_moved = (
        [11, 11, 0.9, 20, 20, 0.01],
        [10, 10, 0.9, 9, 9, 0.01],
        [13, 10, 0.9, 20, 20, 0.01],
    )
    assert agreement(save, original, near, unseen_moved, seen_moved) == [1, 1, 0]


def test_oriented_boxes_must_overlap_in_whatever_order_their_corners_are(agreement):
    def save(folder, shape):
        width, height, angle = shape
        return planted(folder, metadata=ORIENTED, y=np.array([[16, 16, width, height, 0.75, 0, 0, angle]]).T)

    near, sides_swapped, crossed = (20, 4, pi / 4 + 0.05), (4, 20, -pi / 4), (20, 4, -pi / 4)
    assert agreement(save, (20, 4, pi / 4), near, sides_swapped, crossed) == [1, 1, 0]


def test_masks_must_overlap_in_the_photo_wherever_their_boxes_start(agreement):
    def save(folder, place):
        centre, column = place
        stripe = np.tile(np.where(np.arange(SIDE // 4) == column, 1, -1), (1, SIDE // 4, 1))
        return instance_segmenter(folder, np.array([[centre, *BOX[1:], 1]]), stripe)

    box_left, box_right, mask_moved = (13, 3), (19, 3), (16, 4)
    assert agreement(save, (16, 3), box_left, box_right, mask_moved) == [1, 1, 0]
