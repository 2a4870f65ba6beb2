"""`cv2.resize` for 8-bit images, without OpenCV.

Unlike Pillow, it does not widen its filter when it shrinks an image, so a photo or a page comes out aliased.
A model trained on that has to be served that.
"""

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from PIL.Image import Resampling

from convserve.engine.pictures import Crop, Picture

Integers = NDArray[np.int32]

TAPS = {Resampling.NEAREST: 1, Resampling.BILINEAR: 2, Resampling.BICUBIC: 4, Resampling.LANCZOS: 8}
"""The filters that OpenCV has, under Pillow's names, and how many pixels each reads along an axis."""
_BITS = 11  # of a weight's fraction


def apply(crop: Crop, image: Image.Image) -> Image.Image:
    """`crop.apply(image)`, with OpenCV's resize in the place of Pillow's."""
    rows, columns = (
        np.arange(max(corner, 0), min(corner + size, resized))
        for corner, size, resized in zip(crop.corner, crop.size, crop.resized, strict=True)
    )
    pixels = Picture.of(image).pixels
    visible = _resize(pixels, crop.resized, rows, columns, crop.filter)
    cropped = Image.new(image.mode, crop.size[::-1], crop.fill[: pixels.shape[2]])
    corner = max(-crop.corner[1], 0), max(-crop.corner[0], 0)
    cropped.paste(Image.frombytes(image.mode, (len(columns), len(rows)), visible.tobytes()), corner)
    return cropped


def _resize(
    pixels: NDArray[np.uint8],
    size: tuple[int, int],
    rows: NDArray[np.intp],
    columns: NDArray[np.intp],
    filter: Resampling,
) -> NDArray[np.uint8]:
    """Those rows and columns of the image resized to `size`."""
    height, width = pixels.shape[:2]
    scale_y, scale_x = 1 / (size[0] / height), 1 / (size[1] / width)  # as OpenCV rounds them
    if filter == Resampling.NEAREST:
        return np.asarray(
            pixels[np.ix_((rows * scale_y).astype(np.intp), (columns * scale_x).astype(np.intp))]
        )
    ys, y_weights = _taps(rows, scale_y, height, filter)
    xs, x_weights = _taps(columns, scale_x, width, filter)
    used, places = np.unique(ys, return_inverse=True)
    lines = pixels[used]
    across = sum(lines[:, x] * weight[:, None] for x, weight in zip(xs, x_weights, strict=True))
    terms = zip(np.asarray(across)[places.reshape(ys.shape)], y_weights[..., None, None], strict=True)
    if filter == Resampling.BILINEAR:  # which OpenCV does in 16 bits, dropping low bits as it goes
        total = (sum((line >> 4) * weight >> 16 for line, weight in terms) + 2) >> 2
    else:
        total = (sum(line * weight for line, weight in terms) + (1 << 2 * _BITS - 1)) >> 2 * _BITS
    return np.asarray(np.clip(total, 0, 255), np.uint8)


def _taps(
    outputs: NDArray[np.intp], scale: float, length: int, filter: Resampling
) -> tuple[Integers, Integers]:
    """The input pixels of each output and their fixed-point weights, both [taps, outputs]."""
    centres = ((outputs + 0.5) * scale - 0.5).astype(np.float32)
    offsets = np.arange(TAPS[filter])[:, None] - (TAPS[filter] // 2 - 1)
    distance = np.abs(centres - np.floor(centres) - offsets.astype(np.float32))
    if filter == Resampling.BILINEAR:
        weights = 1 - distance
    elif filter == Resampling.BICUBIC:
        near, far = (1.25 * distance - 2.25) * distance**2 + 1, -0.75 * (distance - 1) * (distance - 2) ** 2
        weights = np.where(distance <= 1, near, far)
    else:
        weights = np.sinc(distance) * np.sinc(distance / 4)
        weights /= weights.sum(axis=0)
    pixels = np.clip(np.floor(centres) + offsets, 0, length - 1)
    return pixels.astype(np.int32), np.rint(weights * (1 << _BITS)).astype(np.int32)
