"""Resizing and cropping on the GPU gives the bytes of `Crop.apply`: Pillow's, or OpenCV's."""

import numpy as np
import pytest
from PIL import Image

from convserve.engine.cuda.launch import Spec
from convserve.engine.pictures import Crop, Picture
from convserve.engine.resizing.filters import reproduces
from tests.engine.cuda.harness import open_gpu
from tests.engine.cuda.networks import IMAGENET, Network

BICUBIC, BILINEAR = Image.Resampling.BICUBIC, Image.Resampling.BILINEAR


def noise(random, height, width, channels=3):
    """Half of it black or white, which makes the cubic filter overshoot."""
    pixels = random.integers(-128, 384, (height, width, channels)).clip(0, 255).astype(np.uint8)
    return Image.fromarray(pixels if channels == 3 else pixels[..., 0])


def assert_pillows_bytes(device, images, crops, pictures=None):
    from convserve.engine.cuda.device.lane import Capacity, Lane

    expected = np.stack(
        [Picture.of(crop.apply(image)).pixels for image, crop in zip(images, crops, strict=True)]
    )
    count, height, width, channels = expected.shape
    net = Network()
    with open_gpu(device) as gpu, gpu.active():
        graph = net.graph(net.input(channels, height, width))
        lane = Lane(gpu, Capacity.of(graph, Spec(gpu.target, count, IMAGENET)))
        with lane.running(graph):
            (address,) = lane.stage_pictures(pictures or list(map(Picture.of, images, crops))).values()
        np.testing.assert_array_equal(
            lane.stream.read(address, expected.size).reshape(expected.shape), expected
        )


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("kind", [BICUBIC, BILINEAR])
def test_any_size_and_crop(device, kind, channels):
    random = np.random.default_rng(channels)
    sizes = [
        (1, 1),
        (2, 150),
        (100, 1),
        (20, 26),
        (20, 300),
        *np.exp(random.uniform(1.5, 6, (120, 2))).astype(int),
    ]
    images, crops = [noise(random, *size, channels) for size in sizes], []
    for index in range(len(images)):
        margins = random.integers(0, 30, 2) * (index > 4)
        corner = tuple(random.integers(0, margins + 1).tolist())
        crops.append(Crop(tuple((margins + np.array([20, 26])).tolist()), corner, (20, 26), kind))
    accepted = [
        (i, crop) for i, crop in zip(images, crops, strict=True) if reproduces(crop, i.height, i.width)
    ]
    assert len(accepted) > 70
    assert_pillows_bytes(device, *zip(*accepted, strict=True))


@pytest.mark.parametrize("channels", [1, 3])
def test_padding_and_opencvs_bilinear_mix_in_a_batch(device, channels):
    random, images, crops = np.random.default_rng(channels), [], []
    for index in range(90):
        resized = random.integers(4, 36, 2)
        corner = random.integers(-12, 4, 2)
        size = [2 * resized, resized, (1, 1), *np.exp(random.uniform(0, 5, (6, 2))).astype(int)][
            index // 3 % 9
        ]
        kind, resizer = [(BILINEAR, "opencv"), (BICUBIC, "pillow"), (BILINEAR, "opencv")][index % 3]
        fill = tuple(random.choice([0, 1, 114, 255], channels).tolist())
        crop = Crop(tuple(resized.tolist()), tuple(corner.tolist()), (21, 25), kind, fill, resizer)
        if resizer == "opencv" or reproduces(crop, *size):
            images.append(noise(random, *size, channels))
            crops.append(crop)
    assert len(crops) > 70
    assert_pillows_bytes(device, images, crops)


def test_a_batch_too_large_for_the_staging_buffer_goes_in_rounds(device):
    random = np.random.default_rng(0)
    images = [noise(random, 1500, 1800 - index) for index in range(6)]
    assert_pillows_bytes(device, images, [Crop((8, 8), (0, 0), (8, 8), BILINEAR)] * 6)


def test_pictures_that_pillow_cropped_mix_with_the_others(device):
    random = np.random.default_rng(0)
    images, crop = [noise(random, 375, 500), noise(random, 300, 200)], Crop((235, 313), (6, 44), (224, 224))
    assert_pillows_bytes(
        device, images, [crop] * 2, [Picture.of(images[0], crop), Picture.of(crop.apply(images[1]))]
    )


@pytest.mark.parametrize(
    ("crop", "size"),
    [
        (Crop((32, 32), (0, 0), (32, 32), Image.Resampling.LANCZOS), (50, 50)),
        (Crop((32, 32), (0, 0), (32, 32), BICUBIC, resizer="opencv"), (50, 80)),
        (Crop((32, 32), (0, 0), (32, 32)), (300, 140)),
        (Crop((32, 32), (0, 0), (32, 32)), (3000, 4000)),
    ],
    ids=["another filter", "OpenCV's bicubic", "a tall photo", "a large photo"],
)
def test_what_is_left_to_pillow(gpu, crop, size):
    from convserve.engine.cuda.device.picture_factory import device_can_resize

    assert not device_can_resize(crop, *size, channels=3)
