"""Resizes on the host with `_native.c`, or with Pillow and numpy where that was not built. The bytes are the same."""

from importlib import import_module
from importlib.util import find_spec

import numpy as np

from convserve.engine.resizing.crop import Crop, Pixels, image_of, pixels_of
from convserve.engine.resizing.filters import filters_for, reproduces

_NAME = f"{__package__}._native"
native = import_module(_NAME) if find_spec(_NAME) else None
"""None in a bare checkout, or if the package was installed without a C compiler."""


def resize(pixels: Pixels, crop: Crop) -> Pixels:
    """Gives the same bytes as `crop.apply`, for an image of one or three channels. It releases the GIL."""
    height, width, channels = pixels.shape
    if native is None or not reproduces(crop, height, width):
        return pixels_of(crop.apply(image_of(pixels)))
    down, across = filters_for(crop, height, width)
    rows, columns = (
        slice(shown.start - corner, shown.stop - corner)
        for shown, corner in zip(map(crop.visible, (0, 1)), crop.corner, strict=True)
    )
    result = np.empty((*crop.size, channels), np.uint8)
    unpadded = result[rows, columns]
    if unpadded.size < result.size:
        result[:] = np.full(result.shape[1:], crop.fill[:channels], np.uint8)  # whole lines copy faster
    reached = pixels[down.start : down.stop, across.start : across.stop]
    native.resize(reached, down.table[rows], across.table[columns], unpadded, down.opencv)
    return result
