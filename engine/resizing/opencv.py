"""`cv2.resize` for 8-bit images, without OpenCV.

Unlike Pillow, it does not widen its filter when it shrinks an image, so a photo or a page comes out aliased.
A model that was trained on such images needs the same aliasing when it is served.
"""

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Resampling

from convserve.engine.window import Pair

Integers = NDArray[np.int32]

TAPS = {Resampling.NEAREST: 1, Resampling.BILINEAR: 2, Resampling.BICUBIC: 4, Resampling.LANCZOS: 8}
"""The filters that OpenCV has, under Pillow's names, and how many pixels each reads along an axis."""
_BITS = 11  # the fractional bits of a fixed-point weight


def resize(
    pixels: NDArray[np.uint8], size: Pair, rows: range, columns: range, filter: Resampling
) -> NDArray[np.uint8]:
    """Resizes the image to `size`, computing only the given rows and columns of the result."""
    ys, y_weights = taps(np.array(rows), pixels.shape[0], size[0], filter)
    xs, x_weights = taps(np.array(columns), pixels.shape[1], size[1], filter)
    if filter == Resampling.NEAREST:
        return np.asarray(pixels[np.ix_(ys[0], xs[0])])
    used, places = np.unique(ys, return_inverse=True)
    lines = pixels[used]
    across = sum(lines[:, x] * weight[:, None] for x, weight in zip(xs, x_weights, strict=True))
    terms = zip(np.asarray(across)[places.reshape(ys.shape)], y_weights[..., None, None], strict=True)
    if filter == Resampling.BILINEAR:  # which OpenCV does in 16 bits, dropping low bits as it goes
        total = (sum((line >> 4) * weight >> 16 for line, weight in terms) + 2) >> 2
    else:
        total = (sum(line * weight for line, weight in terms) + (1 << 2 * _BITS - 1)) >> 2 * _BITS
    return np.asarray(np.clip(total, 0, 255), np.uint8)


def taps(
    outputs: NDArray[np.intp], length: int, resized: int, filter: Resampling
) -> tuple[Integers, Integers]:
    """The input pixels of each output and their fixed-point weights, both [taps, outputs]."""
    scale = 1 / (resized / length)  # as OpenCV rounds it
    if filter == Resampling.NEAREST:
        return (outputs[None] * scale).astype(np.int32), np.full((1, len(outputs)), 1 << _BITS, np.int32)
    centres = ((outputs + 0.5) * scale - 0.5).astype(np.float32)
    offsets = np.arange(TAPS[filter])[:, None] - (TAPS[filter] // 2 - 1)
    distance = np.abs(centres - np.floor(centres) - offsets.astype(np.float32))
    if filter == Resampling.BILINEAR:
        weights = distance[::-1]
    elif filter == Resampling.BICUBIC:
        near, far = (1.25 * distance - 2.25) * distance**2 + 1, -0.75 * (distance - 1) * (distance - 2) ** 2
        weights = np.where(distance <= 1, near, far)
    else:
        weights = np.sinc(distance) * np.sinc(distance / 4)
        weights /= weights.sum(axis=0)
    pixels = np.clip(np.floor(centres) + offsets, 0, length - 1)
    return pixels.astype(np.int32), np.rint(weights * (1 << _BITS)).astype(np.int32)
