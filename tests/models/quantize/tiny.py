"""Tiny networks with random weights, photos for them, and the command that quantises them."""

import json

import numpy as np
from PIL import Image

from convserve.service.cli import main
from tests.models.onnx.files import normal, save

SIDE = 16
BODY = """
    stem = Conv<pads=[1,1,1,1]>(x, stem_weight) a = Relu(stem)
    first = Conv<pads=[1,1,1,1]>(a, first_weight) normal = BatchNormalization(first, gain, shift, shift, gain)
    b = Relu(normal)
    second = Conv<pads=[1,1,1,1]>(b, second_weight) sum = Add(second, a) features = Relu(sum)
"""
POOLED = "pooled = GlobalAveragePool(features) flat = Flatten(pooled) y = Gemm<transB=1>(flat, head)"
MAP = "y = Conv(features, head)"


def weight(*shape, seed=0):
    values = np.random.default_rng([seed, *shape]).standard_normal(shape)
    values -= values.mean(axis=1, keepdims=True) * (shape[1] > 3)  # so that the answer depends on the photo
    return values * np.sqrt(2 / np.prod(shape[1:]))


def network(
    folder, settings, head, ending=POOLED, body=BODY, inputs=f"float[N,3,{SIDE},{SIDE}] x", **changes
):
    """A residual block between a stem and a head. Returns its folder."""
    folder.mkdir()
    constants = {
        "stem_weight": weight(16, 3, 3, 3),
        "first_weight": weight(16, 16, 3, 3),
        "second_weight": weight(16, 16, 3, 3, seed=1),
        "gain": 1 + normal(16) ** 2 / 4,
        "shift": normal(16) / 8,
        "head": head,
    }
    save(folder, f"{body} {ending}", inputs, **constants | changes)
    (folder / "model.convserve.json").write_text(json.dumps({"mean": 0.5, "std": 0.25} | settings))
    return folder


def photo(seed, size=(48, 40)):
    """Blurred blotches of colour."""
    cells = np.random.default_rng(seed).integers(0, 256, (2, 3, 3), np.uint8)
    return Image.fromarray(cells).resize(size, Image.Resampling.BICUBIC)


def save_photos(folder, seeds):
    folder.mkdir(exist_ok=True)
    for seed in seeds:
        photo(seed).save(folder / f"{seed}.bmp")
    return folder


def quantize(capsys, model, photos, output, *flags):
    """The exit status, what was printed, and the notices."""
    status = main(["quantize", str(model), str(photos), "--output", str(output), "--device=cpu", *flags])
    return status, *capsys.readouterr()
