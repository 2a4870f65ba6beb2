"""Our reading of preprocessor_config.json, against transformers' own processors."""

import numpy as np
import pytest
from PIL import Image

from convserve.models.formats.image_processor import preprocessing_of, read_image_processor
from convserve.models.formats.processor_classes import DEFAULTS
from convserve.models.sources.config import Config
from tests.models.accuracy import preprocess

pytestmark = [pytest.mark.oracle, pytest.mark.filterwarnings("ignore")]
transformers = pytest.importorskip("transformers")

VARIANTS = [
    ("ViT", {"size": 40, "resample": 3, "do_rescale": False}),
    ("DeiT", {"size": 45, "crop_size": 32}),
    ("Bit", {"size": 45, "crop_size": {"height": 32, "width": 40}}),
    ("ConvNext", {"size": 40}),
    ("MobileViT", {"size": 45, "crop_size": 32}),
    ("EfficientNet", {"size": 40, "rescale_offset": True, "rescale_factor": 1 / 127.5}),
    ("EfficientNet", {"size": 40, "image_std": [0.47, 0.46, 0.48], "do_normalize": False}),
    ("PoolFormer", {"size": {"height": 40, "width": 40}, "crop_size": 40}),
    ("Detr", {"size": 60, "max_size": 70}),
    ("Detr", {"size": {"max_height": 50, "max_width": 70}}),
    ("Yolos", {"size": {"shortest_edge": 100, "longest_edge": 140}}),
    ("RTDetr", {"size": {"shortest_edge": 40, "longest_edge": 50}, "do_normalize": True}),
    ("DPT", {"size": 100, "ensure_multiple_of": 14}),
    ("DPT", {"size": 100, "ensure_multiple_of": 14, "keep_aspect_ratio": True}),
    ("Levit", {"size": 63, "do_center_crop": False}),
    ("Swin2SR", {"pad_size": 10}),
    ("ViT", {"size": 40, "crop_pct": 0.5, "include_top": True}),  # fields that this class ignores
]


@pytest.mark.parametrize(("kind", "options"), [*((kind, {}) for kind in DEFAULTS), *VARIANTS])
def test_a_photo_becomes_the_input_that_transformers_makes(kind, options):
    values = {"image_processor_type": f"{kind}ImageProcessor", **options}
    preprocessing = preprocessing_of(read_image_processor(Config(values, "preprocessor_config.json")), 3)
    processor = getattr(transformers, f"{kind}ImageProcessor" + "Pil" * (kind != "DINOv3ViT"))(**options)
    cells = Image.fromarray(np.random.default_rng(0).integers(0, 256, (40, 40, 3), np.uint8))
    for size in [(403, 270), (270, 419), (400, 130)]:
        image = cells.resize(size)
        expected = processor(image, return_tensors="np")["pixel_values"]
        levels = 1.5 if kind == "DINOv3ViT" else 0.01  # which resizes in floats
        tolerance = levels / 255 / min(preprocessing.std)
        np.testing.assert_allclose(
            preprocess(preprocessing, [image]), expected, rtol=0, atol=tolerance, strict=True
        )
