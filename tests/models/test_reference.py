"""Trained checkpoints from the hub, against the logits that timm and transformers give for real photos."""

from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

import convserve
from convserve.engine.reports.summary import summarize
from convserve.models.formats.labels import imagenet_labels
from convserve.models.formats.readers import default_name, read_checkpoint
from convserve.models.images.decoding import decode, open_image
from tests.models.accuracy import assert_close
from tests.models.runners import runner_of

REFERENCE = Path(__file__).resolve().parents[3] / "shared" / "reference"
pytestmark = pytest.mark.skipif(
    not REFERENCE.is_dir(), reason="the reference photos are not beside the checkout"
)

# transformers resized its photos with torchvision, which rounds differently from Pillow.
CPU_TOLERANCES = {"timm/resnet18.a1_in1k": 1e-4, "timm/resnet50.a1_in1k": 1e-4, "microsoft/resnet-50": 5e-3}


def assert_matches_reference(source, device, photos, tolerance):
    with np.load(REFERENCE / "logits.npz") as reference:
        files, expected = reference["files"][photos], reference[default_name(source)][photos]
    with closing(convserve.load(source, device, max_batch_size=len(files), tune=False, check=False)) as model:
        backend, preprocessing = runner_of(model).backend, runner_of(model).checkpoint.preprocessing
        images = [decode(open_image(REFERENCE / "photos" / file)) for file in files]
        pictures = [backend.prepare(image, preprocessing.crop(image.height, image.width)) for image in images]
        logits = backend.run_pictures(pictures)["logits"]
    assert_close(logits, expected, tolerance)
    np.testing.assert_array_equal(logits.argmax(1), expected.argmax(1))


@pytest.mark.parametrize(("source", "tolerance"), CPU_TOLERANCES.items())
def test_the_cpu_gives_the_training_codes_logits_for_every_photo(source, tolerance):
    assert_matches_reference(source, "cpu", slice(None), tolerance)


@pytest.mark.matrix
@pytest.mark.parametrize(("first", "source"), list(enumerate(CPU_TOLERANCES)))
def test_the_kernels_give_the_training_codes_logits(gpu, first, source):
    assert_matches_reference(source, "cuda", slice(first, None, 8), 5e-3)


@pytest.mark.parametrize(
    ("source", "total", "trainable", "gmacs"),
    [
        ("timm/resnet18.a1_in1k", 11_699_112, 11_689_512, 1.81),
        ("timm/resnet50.a1_in1k", 25_610_152, 25_557_032, 4.09),
        ("microsoft/resnet-50", 25_610_152, 25_557_032, 4.09),
    ],
)
def test_the_totals_are_paddles(source, total, trainable, gmacs):
    summary = summarize(read_checkpoint(source).graph)
    assert (summary.total_params, summary.trainable_params, round(summary.macs / 1e9, 2)) == (
        total,
        trainable,
        gmacs,
    )


def test_imagenets_names_are_in_the_order_that_transformers_has_them():
    theirs = read_checkpoint("microsoft/resnet-50").labels
    assert [name.split(",")[0] for name in imagenet_labels()] == [name.split(",")[0] for name in theirs]
