"""The JPEGs that the HTTP benchmarks send."""

import argparse
import io
from itertools import cycle, product
from pathlib import Path

import numpy as np
from PIL import Image


def add_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--photos", type=Path, help="a folder of JPEGs (default: synthetic, like ImageNet's)")


def enlarged(photos: list[bytes], size: tuple[int, int] = (4032, 3024)) -> list[bytes]:
    """Two files like a phone's, of 12 MP at 4:2:0. They are mosaics, since scaling a photo up adds no detail."""
    tiles, files = (
        cycle([Image.open(io.BytesIO(photo)).convert("RGB").resize((504, 378)) for photo in photos[:99]]),
        [],
    )
    for _ in range(2):
        image, file = Image.new("RGB", size), io.BytesIO()
        for corner in product(range(0, size[0], 504), range(0, size[1], 378)):
            image.paste(next(tiles), corner)
        image.save(file, "JPEG", quality=88, subsampling="4:2:0")
        files.append(file.getvalue())
    return files


def read_photos(folder: Path | None) -> list[bytes]:
    if folder is None:
        return [_synthetic(seed) for seed in range(16)]
    photos = [
        path.read_bytes() for path in sorted(folder.iterdir()) if path.suffix.lower() in (".jpg", ".jpeg")
    ]
    if not photos:
        raise SystemExit(f"there is no JPEG in {folder}")
    return photos


def _synthetic(seed: int) -> bytes:
    """500×375 and about 100 KB, with detail at every scale, so that it costs what a photo does to decode."""
    random, size = np.random.default_rng(seed), (500, 375)
    pixels = np.zeros((size[1], size[0], 3), np.float32)
    for cells in (3, 9, 27, 81, 243, 500):
        noise = Image.fromarray(random.integers(0, 256, (cells, cells, 3), np.uint8))
        pixels += (np.asarray(noise.resize(size, Image.Resampling.BICUBIC)) - 127.5) * cells**-0.25
    file = io.BytesIO()
    Image.fromarray((pixels + 127.5).clip(0, 255).astype(np.uint8)).save(file, "JPEG", quality=93)
    return file.getvalue()
