"""Reads all 16 bits of an image's samples, and reduces them to 8 bits.

A sensor often fills only the low 10, 12 or 14 bits. Pillow keeps the top 8 of a colour sample, which are then black.
"""

import io
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

from convserve.models.images import png, tiff

Band = NDArray[np.uint16]

_OTHER_BYTE_ORDER = {"B": "L", "L": "B", "N": "B" if np.little_endian else "L"}


@dataclass(frozen=True)
class Image16Bit:
    """An image with 16 bits a sample."""

    colours: list[Band]
    """Grey alone, or red, green and blue."""
    alpha: Band | None
    keyed: NDArray[np.bool_] | None
    """The pixels of a PNG's transparent colour, if it has one."""
    largest: int
    """The largest colour sample. A transparent colour does not count, as it often marks missing data."""
    declared_bits: int | None
    """How many low bits are in use, if the file says."""
    premultiplied: bool
    white_is_zero: bool

    def to_8_bit(self, bits: int) -> Image.Image:
        """An image with the top 8 of the low `bits` bits of each sample."""
        bands = [_top_byte(band, bits) for band in self.colours]
        if self.white_is_zero:
            bands = [~band for band in bands]
        if self.alpha is not None:  # alpha may have the colours' range, or use all 16 bits
            bands.append(_top_byte(self.alpha, 16 if int(self.alpha.max()) >> bits else bits))
        elif self.keyed is not None:
            bands.append(np.where(self.keyed, np.uint8(0), np.uint8(255)))
        mode = {1: "L", 2: "LA", 3: "RGB", 4: "RGBa" if self.premultiplied else "RGBA"}[len(bands)]
        return Image.merge(mode, [Image.fromarray(band) for band in bands])


def is_16_bit(image: Image.Image) -> bool:
    """Whether an image has 16-bit samples to read. Colour that Pillow has decoded is 8-bit already.

    CMYK is left to Pillow: ink amounts come from no sensor, and fill all their bits.
    """
    if image.mode.startswith("I;16"):
        return True
    if image.mode not in ("RGB", "RGBA") or not (tiles := getattr(image, "tile", ())):
        return False
    if image.format == "PNG":
        return ";16" in tiles[0].args
    return 16 in getattr(image, "tag_v2", {}).get(ExifTags.Base.BitsPerSample, ())


def read_16_bit(image: Image.Image, file: bytes | None) -> Image16Bit | None:
    """The samples of a 16-bit image, or None for any other. `file` is its contents, if it is not yet decoded."""
    if not is_16_bit(image):
        return None
    tags = getattr(image, "tag_v2", {})
    if image.mode.startswith("I;16"):
        bands = [np.asarray(image, np.uint16)]
    elif file is None:
        return None
    elif tags.get(ExifTags.Base.PlanarConfiguration) == 2:
        planes = tiff.planes(file, tags, len(image.getbands()))
        bands = [np.asarray(plane, np.uint16) for plane in planes]
    else:
        bands = _interleaved_bands(image, file)
    alpha = bands.pop() if len(bands) in (2, 4) else None
    keyed = None
    if (key := image.info.get("transparency")) is not None:
        keyed = np.all([band == level for band, level in zip(bands, np.ravel(key), strict=True)], axis=0)
    largest = max(int(band.max(initial=0, where=True if keyed is None else ~keyed)) for band in bands)
    return Image16Bit(
        bands,
        alpha,
        keyed,
        largest,
        _png_bits(file, bands, largest) if file and image.format == "PNG" else _tiff_bits(tags, largest),
        premultiplied=tags.get(ExifTags.Base.ExtraSamples) == (1,),
        white_is_zero=tags.get(ExifTags.Base.PhotometricInterpretation) == 0,
    )


def _top_byte(band: Band, bits: int) -> NDArray[np.uint8]:
    shifted = band >> (bits - 8)
    return shifted.clip(max=255, out=shifted).astype(np.uint8)  # only a transparent colour can be larger


def _interleaved_bands(image: Any, file: bytes) -> list[Band]:
    """Reads 16-bit colour by decoding twice: Pillow keeps the high byte, or with the byte order swapped the low one."""
    (tile,) = image.tile
    stored, *others = (tile.args,) if image.format == "PNG" else tile.args

    def decoded(undecoded: Any, raw_mode: str) -> NDArray[np.uint8]:
        undecoded.tile = [tile._replace(args=(raw_mode, *others) if others else raw_mode)]
        return np.asarray(undecoded)

    if stored == "LA;16B":  # Pillow knows no other byte order for it, but its four bytes fit RGBA
        samples = decoded(image, "RGBA").view(">u2")
    else:
        layout, order = stored[:-1].replace("RGBa", "RGBA"), stored[-1]  # `to_8_bit` divides by alpha
        low = decoded(type(image)(io.BytesIO(file)), layout + _OTHER_BYTE_ORDER[order])
        samples = decoded(image, layout + order).astype(np.uint16)
        samples <<= 8
        samples |= low
    return list(np.moveaxis(samples.astype(np.uint16, copy=False), -1, 0))


def _png_bits(file: bytes, colours: list[Band], largest: int) -> int | None:
    if not 8 <= (bits := png.significant_bits(file) or 16) < 16:
        return None
    # The PNG spec scales such samples up to 16 bits, which leaves the low bits empty. Sensors' files often don't.
    low_bits = (1 << 16 - bits) - 1
    is_scaled_up = largest >> bits or all((band & low_bits).max() <= 1 for band in colours)
    return 16 if is_scaled_up else bits


def _tiff_bits(tags: Any, largest: int) -> int | None:
    if (stored := int(tags.get(ExifTags.Base.BitsPerSample, (16,))[0])) < 16:
        return stored
    # Some writers give the picture's own largest sample here, so only a whole number of bits counts.
    limit = int(np.max(tags.get(ExifTags.Base.MaxSampleValue, 0)))
    return limit.bit_length() if limit in (1023, 4095, 16383) and largest <= limit else None
