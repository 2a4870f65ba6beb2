"""Geometry worked by hand, and whole pipelines against timm's and transformers' own."""

import json

import numpy as np
import pytest
from PIL import Image

from convserve.models.formats.readers import read_checkpoint
from convserve.models.images.preprocessing import Preprocessing
from tests.models.accuracy import preprocess


@pytest.mark.parametrize(
    ("size", "resize", "fit", "offset", "image", "resized", "corner"),
    [
        (
            (224, 224),
            (235, 235),
            "cover",
            "round",
            (375, 500),
            (235, 313),
            (6, 44),
        ),  # 5.5 and 44.5 go to even
        ((224, 224), (235, 235), "cover", "floor", (375, 500), (235, 313), (5, 44)),
        ((224, 224), (256, 256), "cover", "round", (500, 300), (426, 256), (101, 16)),  # 426.67 is truncated
        ((100, 50), (100, 50), "cover", "round", (300, 200), (100, 67), (0, 8)),  # 66.67 is rounded
        ((32, 32), (40, 40), "squash", "round", (10, 900), (40, 40), (4, 4)),
        ((32, 32), (32, 32), "contain", "round", (29, 32), (29, 32), (-1, 0)),  # one row above, two below
        ((32, 32), (32, 32), "contain", "round", (1, 900), (1, 32), (-15, 0)),
        ((64, 64), (64, 64), "letterbox", "round", (70, 100), (45, 64), (-9, 0)),  # 44.8 is rounded
        ((64, 64), (64, 64), "top-left", "round", (70, 100), (44, 64), (0, 0)),
        ((64, 64), (64, 64), "letterbox", "round", (900, 1), (64, 1), (0, -31)),
    ],
)
def test_the_crop_is_placed_to_the_pixel(size, resize, fit, offset, image, resized, corner):
    crop = Preprocessing(size, resize, fit, "bicubic", (0.5,) * 3, (0.5,) * 3, crop_offset=offset).crop(
        *image
    )
    assert (crop.resized, crop.corner, crop.size) == (resized, corner, size)


@pytest.mark.parametrize("fit", ["cover", "squash", "contain", "letterbox", "top-left"])
@pytest.mark.parametrize("size", [(150, 200), (260, 130)])
def test_a_box_on_the_input_maps_back_to_where_it_is_in_the_photo(fit, size):
    photo = Image.new("RGB", size[::-1])
    photo.paste("white", (50, 75, 90, 115))
    preprocessing = Preprocessing((400, 300), (400, 300), fit, "bilinear", (0,) * 3, (1,) * 3)
    geometry = preprocessing.geometry(photo)
    seen = geometry.crop.apply(photo).point(lambda level: level > 127).getbbox()
    np.testing.assert_allclose(geometry.to_photo([seen]), [(50, 75, 90, 115)], atol=0.6)
    assert geometry.clip([-3, 7, 999, 999]).tolist() == [0, 7, *photo.size]
    assert geometry.to_photo(np.empty((0, 4))).shape == (0, 4)


def images(mode):
    random = np.random.default_rng(0)
    for height, width in [(32, 32), (5, 7), (200, 31), *random.integers(20, 150, (12, 2))]:
        yield Image.fromarray(random.integers(0, 256, (height, width, 3), np.uint8)).convert(mode)


@pytest.mark.oracle
@pytest.mark.parametrize("crop_mode", ["center", "squash", "border"])
@pytest.mark.parametrize("channels", [1, 3])
def test_timms_preprocessing_is_reproduced(tmp_path, crop_mode, channels):
    import timm

    model = timm.create_model("resnet18", layers=(1, 1, 1, 1), channels=(8, 8, 8, 8), in_chans=channels)
    timm.models.save_for_hf(model, tmp_path, safe_serialization=True)
    config = json.loads((tmp_path / "config.json").read_text())
    interpolations = ["nearest", "bilinear", "bicubic", "lanczos", "box", "hamming"]
    for interpolation, crop_pct in zip(interpolations, [0.875, 0.95, 1.0, 0.9, 1.15, 0.94], strict=True):
        config["pretrained_cfg"].update(crop_mode=crop_mode, crop_pct=crop_pct, interpolation=interpolation)
        (tmp_path / "config.json").write_text(json.dumps(config))
        for input_size in [(channels, 32, 32), (channels, 33, 33), (channels, 25, 48), (channels, 40, 17)]:
            ours = read_checkpoint(tmp_path, input_size).preprocessing
            data = timm.data.resolve_data_config({"input_size": input_size}, config["pretrained_cfg"])
            transform = timm.data.create_transform(**data)
            for image in images(ours.channels):
                np.testing.assert_allclose(preprocess(ours, [image])[0], transform(image), rtol=0, atol=1e-6)


@pytest.mark.oracle
@pytest.mark.parametrize(
    "settings",
    [
        {"size": 33},
        {"size": {"shortest_edge": 32}, "crop_pct": 0.9, "resample": 2},
        {
            "size": 32,
            "image_mean": [0.4, 0.5, 0.6],
            "image_std": [0.2, 0.3, 0.4],
            "rescale_factor": 1 / 127.5,
        },
        {"size": 32, "do_rescale": False, "image_mean": 120, "image_std": 60},
        {"size": 32, "do_normalize": False},
        {},
    ],
    ids=str,
)
def test_transformers_preprocessing_is_reproduced(tmp_path, settings):
    import transformers

    config = transformers.ResNetConfig(depths=[1], hidden_sizes=[8], embedding_size=8)
    transformers.ResNetForImageClassification(config).save_pretrained(tmp_path)
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))
    processor = transformers.ConvNextImageProcessorPil.from_pretrained(tmp_path)
    ours = read_checkpoint(tmp_path).preprocessing
    processor.save_pretrained(tmp_path)
    assert read_checkpoint(tmp_path).preprocessing == ours
    for image in images("RGB"):
        expected = processor(image, return_tensors="np")["pixel_values"]
        np.testing.assert_allclose(preprocess(ours, [image]), expected, rtol=0, atol=2e-6)
