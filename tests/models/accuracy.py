"""Runs a checkpoint, and measures its distance from a reference."""

from contextlib import closing

import numpy as np

import convserve
from convserve.engine.devices import Options, open_backend
from convserve.engine.pictures import Picture


def preprocess(preprocessing, images):
    crops = [crop.apply(image) for image, crop in map(preprocessing.begin, images)]
    return preprocessing.normalization.apply(np.stack([Picture.of(crop).pixels for crop in crops]))


def logits(checkpoint, x, device="cpu"):
    options = Options(device, len(x), tune=False, check=False, buckets="on demand")
    with closing(open_backend(checkpoint.graph, None, options)) as backend:
        return backend.run({"input": x})["logits"]


def assert_close(actual, expected, tolerance):
    """In relative L2, for each sample."""
    assert actual.shape == expected.shape
    errors = np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)
    assert (errors < tolerance).all(), errors


def loaded(source, where, **options):
    """A model on `cpu`, on `cuda` in fp16, or on `cuda in fp32` or `cuda in auto`, untuned."""
    device, _, precision = where.partition(" in ")
    return closing(convserve.load(source, device, precision=precision or "fp16", tune=False, **options))
