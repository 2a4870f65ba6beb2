"""The JPEGs that the HTTP benchmarks send."""

import argparse
import io
from pathlib import Path

import numpy as np
from PIL import Image


def add_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--photos", type=Path, help="a folder of JPEGs (default: synthetic, like ImageNet's)")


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
