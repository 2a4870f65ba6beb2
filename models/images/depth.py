"""Narrows 16-bit samples to 8 bits. A sensor often fills only the low 10, 12 or 14, so the top 8 would be black."""

import io
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

from convserve.models.images import png

_DIM = 1 << 14
"""A picture with no sample this large is a sensor's, or too dark to classify."""
_OTHER_BYTE = {"B": "L", "L": "B", "N": "B" if np.little_endian else "L"}


def wide_samples(image: Image.Image, file: bytes | None) -> NDArray[np.uint16] | None:
    """The samples of a 16-bit image, or None for any other. `file` is its contents, if it is not yet decoded."""
    if image.mode.startswith("I;16"):
        return np.asarray(image, np.uint16)
    tiles: Any = getattr(image, "tile", ())
    if not (file and len(tiles) == 1 and image.mode == "RGB" and image.format in ("PNG", "TIFF")):
        return None
    packing, *others = (tiles[0].args,) if isinstance(tiles[0].args, str) else tiles[0].args
    planes = getattr(image, "tag_v2", {}).get(ExifTags.Base.PlanarConfiguration) == 2
    if packing[:-1] != "RGB;16" or planes or image.has_transparency_data:
        return None
    # Pillow keeps only a colour sample's high byte. Told the opposite byte order, it keeps the low one.
    low = type(image)(io.BytesIO(file))  # type: ignore[call-arg]
    swapped = packing[:-1] + _OTHER_BYTE[packing[-1]]
    low.tile = [tiles[0]._replace(args=(swapped, *others) if others else swapped)]  # type: ignore[attr-defined]
    return np.asarray(np.asarray(image, np.uint16) << 8 | np.asarray(low), np.uint16)


def narrow(
    image: Image.Image,
    samples: NDArray[np.uint16],
    file: bytes | None,
    bit_depth: int | None,
    warn: Callable[[str], object],
) -> Image.Image:
    """The top 8 of the bits in use: those that the file declares, or else `bit_depth`, or else all 16."""
    largest = int(samples.max())
    bits = _declared_bits(image, samples, file) or bit_depth
    if bits is None and 0 < largest < _DIM:
        warn(
            f"the image uses only the low {largest.bit_length()} of its 16 bits, so the model saw it nearly black: "
            "for a sensor's data, set \"bit_depth\" in the model's settings"
        )
    if bits and largest >> bits:
        warn(f"the image has samples up to {largest}, which were clipped to the bit_depth of {bits}")
    narrowed = np.minimum(samples >> ((bits or 16) - 8), 255).astype(np.uint8)
    if (
        getattr(image, "tag_v2", {}).get(ExifTags.Base.PhotometricInterpretation) == 0
    ):  # TIFF's "white is zero"
        narrowed = ~narrowed
    if "transparency" in image.info:
        narrowed[samples == image.info["transparency"]] = 255
    return Image.fromarray(narrowed)


def _declared_bits(image: Image.Image, samples: NDArray[np.uint16], file: bytes | None) -> int | None:
    tags = getattr(image, "tag_v2", {})
    if (stored := int(tags.get(ExifTags.Base.BitsPerSample, (16,))[0])) < 16:
        return stored
    if file and image.format == "PNG" and 8 <= (bits := png.significant_bits(file) or 16) < 16:
        # PNG wants such samples scaled up to 16 bits, which leaves a dark one's low bits empty. Sensors often don't.
        return 16 if samples.max() >> bits or (samples & (1 << 16 - bits) - 1).max() <= 1 else bits
    # Some writers give the picture's own largest sample here, so only a whole number of bits counts.
    limit = int(np.max(tags.get(ExifTags.Base.MaxSampleValue, 0)))
    return limit.bit_length() if limit in (1023, 4095, 16383) and samples.max() <= limit else None
