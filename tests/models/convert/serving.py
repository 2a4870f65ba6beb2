"""Converts and serves as a user does."""

from contextlib import closing

import numpy as np
from PIL import Image

import convserve
from convserve.service.cli import main
from tests.models.runners import runner_of

PRETRAINED = "--preprocess", "pretrained"


def photo(width=123, height=77):
    cells = np.random.default_rng(1).integers(0, 256, (9, 11, 3), np.uint8)
    return Image.fromarray(cells).resize((width, height))


def convert(source, folder, *flags):
    return main(["convert", str(source), "--output", str(folder), *map(str, flags)])


def assert_serves(folder, expected_scores, device="cpu", tolerance=1e-4):
    """`expected_scores` takes one photo, and gives a torch tensor of shape [1, classes]. Returns the labels."""
    photos = [photo(), photo(200, 311), photo(640, 427)]
    with closing(convserve.load(folder, device, max_batch_size=4, tune=False, convert=False)) as model:
        answers = [
            sorted(each, key=lambda p: p.index)
            for each in model.predict(photos, top_k=runner_of(model).classes)
        ]
    expected = np.concatenate([expected_scores(each).detach().numpy() for each in photos])
    scores = [[prediction.score for prediction in answer] for answer in answers]
    np.testing.assert_allclose(scores, expected, rtol=0, atol=tolerance, equal_nan=False)
    return [prediction.label for prediction in answers[0]]
