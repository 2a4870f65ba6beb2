"""Instance masks. A mask's logits are the sum of a few low-resolution prototypes, each times the box's coefficient.

The masks are those of Ultralytics' `retina_masks`, which cuts the padding off the logits, scales them bilinearly to
the whole photo, and keeps the positive pixels inside the box. Here only a window of logits around the box is computed
and scaled, and the mask is drawn from its outline, so a large mask costs little more than its PNG.
"""

import base64
import struct
import zlib
from collections.abc import Iterable
from math import ceil, floor, gcd
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convserve.engine.held import Windows, areas
from convserve.engine.ops import Array
from convserve.engine.window import Pair
from convserve.models.images.decoding import ImageTooLarge
from convserve.models.images.preprocessing import Geometry

MAX_PIXELS = 2**32
"""The most pixels in all of a photo's masks: 357 that each cover 12 megapixels."""
MAX_BYTES = 32 << 20
"""The most base64 text in all of a photo's masks."""
_SHORTEST_PHOTO = 16
"""A pixel is in a box if its corner is, but is sampled at its centre. Windows allow for that in photos this long."""

Floats = NDArray[np.float64]
Bits = NDArray[np.uint8]
"""[lines, bytes]: eight pixels in a byte, the first in its highest bit."""


def logit_windows(corners: Array, input_size: Pair, stride: int) -> Windows:
    """The prototypes' pixels that the masks of these boxes depend on. `stride` is the input's size over theirs."""
    cells, half_pixel = np.array(input_size[::-1]) // stride, max(input_size) / _SHORTEST_PHOTO / 2
    starts = np.clip(np.floor(corners[:, :2] / stride) - 1, 0, cells - 1)
    stops = np.clip(np.ceil((corners[:, 2:] + half_pixel) / stride) + 1, starts + 1, cells)
    return np.concatenate([starts, stops], 1).astype(np.intp)


def encode_masks(
    logits: Iterable[Array], windows: Windows, boxes: Floats, geometry: Geometry, stride: int
) -> list[str | None]:
    """Each box's mask as a base64 PNG that covers the box rounded outwards, or None if the mask is empty.

    `boxes` are clipped to the photo, and each has the logits of its window. Raises ImageTooLarge past the limits.
    """
    advice = "raise the threshold, or lower max_detections"
    frames = np.concatenate([np.floor(boxes[:, :2]), np.ceil(boxes[:, 2:])], 1).astype(np.intp)
    if (pixels := areas(frames).sum()) > MAX_PIXELS:
        raise ImageTooLarge(
            f"its masks would have {pixels:,} pixels, and the limit is {MAX_PIXELS:,}: {advice}"
        )
    masks: list[str | None] = []
    across, down = _Axis.pair(geometry, stride)
    total_bytes = 0
    for own, window, (left, top, right, bottom) in zip(logits, windows.tolist(), boxes.tolist(), strict=True):
        if ceil(left) >= right or ceil(top) >= bottom:  # it holds no pixel
            masks.append(None)
            continue
        lines, heights = down.refine(own, window[1], top, bottom)
        columns, places = across.refine(lines.T, window[0], left, right)
        columns = _interpolate(columns, places)
        columns[: ceil(left) - floor(left)] = 0  # the pixels that rounding outwards has added
        bits = _positive_bits(columns, heights)
        bits[: ceil(top) - floor(top)] = 0
        masks.append(mask := base64.b64encode(_png(bits, len(columns))).decode() if bits.any() else None)
        if (total_bytes := total_bytes + len(mask or "")) > MAX_BYTES:
            raise ImageTooLarge(f"its masks take over {MAX_BYTES >> 20} MB, which is the limit: {advice}")
    return masks


class _Axis:
    """Maps the photo's columns, or its lines, to the logits.

    Ultralytics scales in two steps. It enlarges the logits by the least `factor` that makes the padding a whole
    number of their pixels, here called the fine grid, and then scales what is inside the padding to the photo.
    """

    def __init__(self, geometry: Geometry, axis: int, stride: int, factor: int) -> None:
        crop, fine_per_input = geometry.crop, factor / stride
        self._factor = factor
        self._scale = crop.resized[axis] / geometry.size[1 - axis] * fine_per_input
        self._offset = -crop.corner[axis] * fine_per_input
        self._first, self._last = (
            (edge - crop.corner[axis]) * factor // stride - is_end
            for is_end, edge in enumerate((crop.visible(axis).start, crop.visible(axis).stop))
        )

    @classmethod
    def pair(cls, geometry: Geometry, stride: int) -> tuple["_Axis", "_Axis"]:
        """The columns' and the lines'."""
        factor = stride // gcd(stride, *map(int, geometry.visible_region[1]))
        return cls(geometry, 1, stride, factor), cls(geometry, 0, stride, factor)

    def refine(self, logits: Array, origin: int, start: float, stop: float) -> tuple[Array, Floats]:
        """The logits on the part of the fine grid that the photo's pixels from `start` to `stop` lie in, and where.

        It works along the first axis of `logits`, which begins at the prototypes' pixel `origin`.
        """
        centres = np.arange(floor(start), ceil(stop)) + 0.5
        places = np.clip(centres * self._scale + (self._offset - 0.5), self._first, self._last)
        first = floor(places[0])
        fine_centres = np.arange(first, ceil(places[-1]) + 1) + 0.5
        in_window = np.clip(fine_centres / self._factor - (0.5 + origin), 0, len(logits) - 1)
        return _interpolate(logits, in_window), places - first


def _interpolate(rows: Array, places: Floats) -> Array:
    """The rows at these fractional indices, linearly."""
    before = places.astype(np.intp)
    result, steps = rows[before], np.diff(rows, axis=0, append=rows[-1:])[before]
    steps *= (places - before).astype(np.float32)[:, None]
    result += steps
    return result


def _positive_bits(columns: Array, heights: Floats) -> Bits:
    """Where `_interpolate(columns.T, heights)` is positive, without computing it. `heights` must ascend.

    Between two of its values a column is linear, so it changes sign at most once. This marks the line at which each
    such change first shows, and a running XOR down the lines fills in the rest.
    """
    positive = columns > 0
    x, y = np.divmod(np.flatnonzero(positive[:, 1:] != positive[:, :-1]), max(columns.shape[1] - 1, 1))
    above, below = columns[x, y].astype(np.float64), columns[x, y + 1]
    zeros = y + above / (above - below)
    zeros = np.where(below > 0, np.nextafter(zeros, np.inf), zeros)  # zero itself is not positive

    line_bytes, words = -(-len(columns) // 8), -(-len(columns) // 64)
    changes = np.zeros((len(heights) + 1, 8 * words), np.uint8)
    changes[0, :line_bytes] = np.packbits(positive[:, 0])
    at = np.searchsorted(heights, zeros) * changes.shape[1] + (x >> 3)
    np.bitwise_xor.at(changes.reshape(-1), at, (128 >> (x & 7)).astype(np.uint8))
    filled: NDArray[Any] = np.bitwise_xor.accumulate(changes.view(np.uint64)[:-1])
    return filled.view(np.uint8)[:, :line_bytes]


def _png(bits: Bits, width: int) -> bytes:
    """A black and white PNG. Pillow would take a byte for each pixel, only to pack them again."""

    def chunk(kind: bytes, data: bytes) -> bytes:
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    lines = np.zeros((len(bits), 1 + bits.shape[1]), np.uint8)  # each begins with its filter, which is none
    lines[:, 1:] = bits
    header = struct.pack(">IIBBBBB", width, len(bits), 1, 0, 0, 0, 0)
    parts = chunk(b"IHDR", header), chunk(b"IDAT", zlib.compress(lines.data, 1)), chunk(b"IEND", b"")
    return b"\x89PNG\r\n\x1a\n" + b"".join(parts)
