"""Tiny models for pipelines, and photos for them."""

import numpy as np
from PIL import Image

from tests.models.tasks.tiny import NAMES, SIDE, ULTRALYTICS, planted, save

PLAIN = {"mean": 0, "std": 1}


def finder(folder, boxes, name="finder", settings=None):
    """A detector that always finds these boxes: left, top, right and bottom of 32, and a class. The first is best."""
    boxes = np.array(boxes, np.float32)
    scores = np.eye(len(NAMES))[boxes[:, 4].astype(int)] * np.linspace(0.9, 0.6, len(boxes))[:, None]
    head = np.concatenate([(boxes[:, :2] + boxes[:, 2:4]) / 2, boxes[:, 2:4] - boxes[:, :2], scores], 1).T
    (own := folder / name).mkdir()
    planted(own, settings, ULTRALYTICS, y=head)
    return own


def crowd(folder, count):
    """A detector that finds so many boxes, side by side."""
    side = int(np.ceil(np.sqrt(count)))
    corners = np.stack(np.divmod(np.arange(count), side), 1) * SIDE / side
    boxes = np.concatenate([corners, corners + 0.9 * SIDE / side, np.zeros((count, 1))], 1)
    return finder(folder, boxes, "crowd", {"max_detections": count})


def classifier(folder, name="kinds", **settings):
    """Four classes, whose scores change with every pixel and with its place."""
    weight = np.random.default_rng(0).normal(0, 0.03, (4, 3, SIDE, SIDE))
    settings = {"labels": ["ant", "bee", "cat", "dog"], "resize": SIDE + 4, **PLAIN, **settings}
    return save(folder, "scores = Conv(x, weight) y = Flatten(scores)", settings, name=name, weight=weight)


def pipeline(folder, detector, then, name="both", **others):
    lines = {"detector": detector.relative_to(folder), "then": then.relative_to(folder), **others}
    (path := folder / f"{name}.yaml").write_text("".join(f"{key}: {value}\n" for key, value in lines.items()))
    return path


def blotches(size=(150, 150), seed=0):
    pixels = np.random.default_rng(seed).integers(0, 256, (size[1] // 5, size[0] // 5, 3), np.uint8)
    return Image.fromarray(pixels).resize(size)


def crop_of(photo, box):
    return photo.crop((*np.floor(box[:2]).astype(int), *np.ceil(box[2:]).astype(int)))
