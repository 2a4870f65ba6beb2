"""The hub's ResNet-18 against timm, from a picture to every class, with neither torch nor outside files."""

import os
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
from PIL import Image

import convserve

REPOSITORY = "timm/resnet18.a1_in1k"
RECORD = Path(__file__).with_name("resnet18_log_probabilities.txt")
TOLERANCE = 1e-3
"""For fp32 sums in another order, and a record of four decimals."""


def picture():
    """Rings, a ramp and checks, in whole numbers so that every machine draws the same."""
    y, x = np.mgrid[:301, :443]
    rings = ((x - 190) ** 2 + (y - 140) ** 2) // 37 % 256
    return Image.fromarray(
        np.dstack([rings, (x + 2 * y) // 5, (x // 23 + y // 17) % 2 * 200]).astype(np.uint8)
    )


@pytest.fixture
def source():
    if not isinstance(huggingface_hub.try_to_load_from_cache(REPOSITORY, "model.safetensors"), str):
        try:
            huggingface_hub.get_hf_file_metadata(
                huggingface_hub.hf_hub_url(REPOSITORY, "config.json"), timeout=10
            )
        except huggingface_hub.errors.HfHubHTTPError:
            raise  # the hub has answered
        except Exception as error:  # of whichever HTTP library the hub's client uses
            pytest.skip(f"{REPOSITORY} is not cached, and the hub cannot be reached: {error}")
    return REPOSITORY


def test_every_class_gets_the_probability_that_timm_gives(source):
    (predictions,) = convserve.load(source, "cpu").predict([picture()], top_k=1000)
    scores = [prediction.score for prediction in sorted(predictions, key=lambda p: p.index)]
    np.testing.assert_allclose(np.log(scores), np.loadtxt(RECORD).ravel(), rtol=0, atol=TOLERANCE)


@pytest.mark.oracle
def test_the_record_is_what_timm_gives(source):
    """RECORD_TIMM=1 writes it."""
    import timm

    model = timm.create_model(f"hf-hub:{source}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    expected = model(transform(picture())[None]).log_softmax(1).detach().numpy().reshape(-1, 10)
    if os.environ.get("RECORD_TIMM"):
        np.savetxt(
            RECORD, expected, "%.4f", header=f"{source} by timm {timm.__version__}, ten classes a line"
        )
    np.testing.assert_allclose(np.loadtxt(RECORD), expected, rtol=0, atol=TOLERANCE / 5)
