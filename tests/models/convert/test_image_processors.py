"""Our reading of preprocessor_config.json, against transformers' own processors."""

import json

import numpy as np
import pytest
from PIL import Image

from convserve.models.formats.image_processor import PROCESSORS, read_image_processor
from convserve.models.formats.readers import read_checkpoint
from convserve.models.sources.config import Config
from tests.models.accuracy import preprocess
from tests.models.onnx.files import save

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
]


@pytest.mark.parametrize(("kind", "options"), [*((kind, {}) for kind in PROCESSORS), *VARIANTS])
def test_a_photo_becomes_the_input_that_transformers_makes(tmp_path, kind, options):
    values = {"image_processor_type": f"{kind}ImageProcessor", **options}
    settings = read_image_processor(Config(values, "preprocessor_config.json")).values
    (tmp_path / "model.convserve.json").write_text(json.dumps(settings))
    preprocessing = read_checkpoint(save(tmp_path, "y = GlobalMaxPool(x)", "float[N,3,H,W] x")).preprocessing
    processor = getattr(transformers, f"{kind}ImageProcessor" + "Pil" * (kind != "DINOv3ViT"))(**options)
    cells = Image.fromarray(np.random.default_rng(0).integers(0, 256, (40, 40, 3), np.uint8))
    for size in [(400, 300), (300, 400)] if "sizes" in settings else [(403, 270), (270, 419)]:
        image = cells.resize(size)
        expected = processor(image, return_tensors="np")["pixel_values"]
        levels = 1.5 if kind == "DINOv3ViT" else 0.01  # which resizes in floats
        tolerance = levels / 255 / min(preprocessing.std)
        np.testing.assert_allclose(
            preprocess(preprocessing, [image]), expected, rtol=0, atol=tolerance, strict=True
        )
