"""`convserve quantize` on trained networks. `python -m benchmarks.int8 accuracy` measures more of them."""

import json

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont

import convserve
from convserve.service.cli import main
from tests.models.test_reference import REFERENCE
from tests.models.wheels import LETTERS

pytestmark = pytest.mark.matrix


def quantize(capsys, model, photos, output):
    assert (
        main(["quantize", *map(str, (model, *photos)), f"--output={output}", "--device=cpu", "--json"]) == 0
    )
    return json.loads(capsys.readouterr().out)


@pytest.mark.skipif(not (REFERENCE / "calibration").is_dir(), reason="the reference photos are absent")
def test_resnet18_runs_nine_tenths_in_int8_and_keeps_timms_classes(capsys, tmp_path):
    photos = sorted((REFERENCE / "calibration").iterdir())[::2]
    report = quantize(capsys, "timm/resnet18.a1_in1k", photos, tmp_path / "int8")
    assert report["int8_share"] >= 0.9

    reference = np.load(REFERENCE / "logits.npz")
    with convserve.load(tmp_path / "int8", "cpu") as model:
        results = model.predict([REFERENCE / "photos" / name for name in reference["files"]], top_k=1)
    changed = [best.index for (best,) in results] != reference["resnet18.a1_in1k"].argmax(axis=1)
    assert changed.sum() <= 1


def page_of_letters(seed):
    """A picture with four letters, and their boxes from left to right."""
    random = np.random.default_rng(seed)
    image = Image.new("RGB", (500, 260), tuple(random.integers(200, 256, 3)))
    draw, boxes = ImageDraw.Draw(image), []
    for left in range(20, 500, 120):
        letter, font = (
            random.choice(list("ABDEGHKMNRSWXZ")),
            ImageFont.load_default(int(random.integers(52, 72))),
        )
        corner = left + int(random.integers(30)), int(random.integers(10, 170))
        draw.text(corner, letter, tuple(random.integers(0, 120, 3)), font)
        boxes.append(draw.textbbox(corner, letter, font))
    return image, boxes


def test_a_trained_yolox_keeps_its_letters(fetch, capsys, tmp_path):
    path = fetch(*LETTERS)
    path.with_suffix(".convserve.json").write_text('{"layout": "yolox"}')
    photos = [tmp_path / f"{seed}.png" for seed in range(66)]
    for seed, photo in enumerate(photos):
        page_of_letters(seed)[0].save(photo, compress_level=1)
    report = quantize(capsys, path, photos, tmp_path / "int8")
    assert report["agreement"]["samples"] >= 4 * 50 * 0.9

    with convserve.load(tmp_path / "int8", "cpu") as model:
        for image, letters in map(page_of_letters, range(100, 105)):
            (found,) = model.predict([image])
            np.testing.assert_allclose(sorted(each.box for each in found), letters, atol=10)
