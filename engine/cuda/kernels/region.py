"""Describes a region of a photo on the GPU to region.cu, and launches it."""

import struct
from math import floor

import numpy as np

from convserve.engine.cuda.kernels.resample import THREADS, Extent, Pass
from convserve.engine.cuda.layout import ceil_div, round_up
from convserve.engine.cuda.source import Kernel, struct_type
from convserve.engine.pictures import HEADER_BYTES, Crop, Header, Picture
from convserve.engine.regions import Quadrilateral, Rectangle
from convserve.engine.window import Pair

KERNEL = Kernel.of("region")

_SOURCE = struct.Struct("Q6i9f4x")
assert _SOURCE.size == struct_type(KERNEL.name, "Source").itemsize
assert HEADER_BYTES % 8 == 0, "the source's pointer must be aligned"


def describe(
    address: int, photo_size: Pair, region: Rectangle | Quadrilateral, channels: str, crop: Crop
) -> Picture:
    """The picture from which the kernels make `crop` of a region, with channels RGB, BGR or L."""
    if isinstance(region, Rectangle):
        height, width = photo_size
        assert 0 <= region.left < region.right <= width
        assert 0 <= region.top < region.bottom <= height
        warped, left, top, homography = False, region.left, region.top, [0.0] * 9
    else:  # from its first corner, which leaves more of a float's bits for the fraction of a pixel
        warped, (left, top) = True, map(floor, region.corners[0])
        homography = (np.array([[1, 0, -left], [0, 1, -top], [0, 0, 1]]) @ region.homography).ravel().tolist()
    source = _SOURCE.pack(address, *photo_size, channels == "BGR", warped, left, top, *homography)
    header = Header.of(*region.size, len(channels), crop)
    pixels = round_up(header.lines * header.columns * header.channels, 16)
    header = header._replace(
        nbytes=HEADER_BYTES + len(source), scratch=pixels + header.scratch, decoder_scratch=pixels
    )
    return Picture.from_parts(header, header.pack() + source)


def passes(extent: Extent) -> list[Pass]:
    """The launch for a batch's regions, which leaves pixels for `resample`."""
    return [Pass("cut the regions", KERNEL, 0, ceil_div(extent.pixels, THREADS), THREADS)]
