"""Image files as people send them, to upright 8-bit RGB.

`open_image` reads only the header, so that limits are enforced before `decode` does the work.
"""

import io
import struct
from contextlib import suppress
from functools import cache
from os import PathLike
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageCms, TiffImagePlugin

from convserve.engine.errors import InputError

ImageSource = bytes | str | PathLike[str] | Image.Image

MAX_PIXELS = 64_000_000
MAX_SIDE = 65_535
"""JPEG's own limit. A resize's filter table grows with the side, to 2 GB for one row of 64 million pixels."""

FORMATS = {
    "JPEG": (".jpg", ".jpeg", ".jpe", ".jfif", ".mpo"),
    "PNG": (".png",),
    "WEBP": (".webp",),
    "AVIF": (".avif",),
    "HEIF": (".heic", ".heif", ".hif"),
    "TIFF": (".tif", ".tiff"),
    "BMP": (".bmp",),
    "GIF": (".gif",),
}
"""The only decoders that ever see a file, and the suffixes by which images are found in a folder."""

_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class ImageError(InputError):
    """The file is empty, cut off, or not an image in one of `FORMATS`."""


class ImageTooLarge(ImageError):
    """The image has more pixels than the limit, as it is or once resized."""


def open_image(source: ImageSource, max_pixels: int = MAX_PIXELS) -> Image.Image:
    """An image whose size is known and within the limit, but whose pixels are not yet decoded."""
    image = source if isinstance(source, Image.Image) else _read_header(_contents(source), max_pixels)
    _check_size(*image.size, max_pixels)
    return image


def _check_size(width: int, height: int, max_pixels: int) -> None:
    if width * height == 0:
        raise ImageError("the image has no pixels")
    if width * height > max_pixels:
        raise ImageTooLarge(f"the image has {width}x{height} pixels, over the limit of {max_pixels:,}")
    if max(width, height) > MAX_SIDE:
        raise ImageTooLarge(f"the image has {width}x{height} pixels, over the limit of {MAX_SIDE:,} a side")


def decode(image: Image.Image) -> Image.Image:
    """The picture as a viewer shows it on a white page. One that is upright RGB already is not copied."""
    try:
        image.load()
        rgb = _to_rgb(image) if image.mode != "RGB" or image.has_transparency_data else image
    except (MemoryError, ImageError):
        raise
    except Exception as error:  # the decoders raise a dozen types between them
        raise _damaged(image.format) from error
    turn = _turn_upright(image)
    return rgb if turn is None else rgb.transpose(turn)


def _contents(source: bytes | str | PathLike[str]) -> bytes:
    if isinstance(source, bytes | bytearray | memoryview):
        return source
    if not isinstance(source, str | PathLike):
        raise ImageError(f"an image is a path, bytes or a PIL image, not {type(source).__name__}")
    try:
        return Path(source).read_bytes()
    except OSError as error:
        raise ImageError(f"the file cannot be read: {error.strerror}") from error


@cache
def _enabled_formats() -> list[str]:
    Image.init()
    TiffImagePlugin.READ_LIBTIFF = True  # Pillow's own reader takes separate 16-bit planes for 8-bit ones
    with suppress(ImportError):  # everything but HEIC works without its wheel
        from pillow_heif import register_heif_opener

        register_heif_opener()
    return [name for name in FORMATS if name in Image.OPEN]


def _read_header(data: bytes, max_pixels: int) -> Image.Image:
    """Not by `Image.open`, which applies Pillow's own pixel limit and can't tell damaged from unknown."""
    if not data:
        raise ImageError("the file is empty")
    # A few decoders consult Pillow's process-wide limit themselves. By default it is above ours, and stays.
    if Image.MAX_IMAGE_PIXELS is not None and max_pixels > Image.MAX_IMAGE_PIXELS:
        Image.MAX_IMAGE_PIXELS = max_pixels
    if len(data) >= 24 and data[12:16] == b"IHDR":  # older Pillows fill an animated PNG's canvas on opening
        width, height = struct.unpack_from(">II", data, 16)
        _check_size(width, height, max_pixels)
    refusal = None
    for name in _enabled_formats():
        opener, accepts = Image.OPEN[name]
        if accepts and accepts(bytes(data[:16])) is True:
            try:
                image = opener(io.BytesIO(data), "")
                # In one piece, a JPEG decodes a tenth sooner.
                image.decodermaxblock = max(image.decodermaxblock, len(data))
                if hasattr(image, "dispose"):  # an animation's canvas, which only its second frame would use
                    image.dispose = None
                return image
            except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
                raise ImageTooLarge(f"the image has more pixels than the limit of {max_pixels:,}") from error
            except Exception:
                refusal = _damaged(name)  # AVIF and HEIF can share a signature, so the next may succeed
    raise refusal or ImageError(f"the file is not an image in any of {', '.join(_enabled_formats())}")


def _damaged(format: str | None) -> ImageError:
    return ImageError(f"the {format or 'image'} file is cut off (truncated), damaged, or of a rare kind")


def _turn_upright(image: Image.Image) -> Image.Transpose | None:
    # `ImageOps.exif_transpose` would copy every image, and fails to rewrite damaged metadata.
    try:
        return _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:
        return None  # viewers, too, show the pixels of a photo whose EXIF they cannot read


def _to_rgb(image: Image.Image) -> Image.Image:
    signed = 2 in getattr(image, "tag_v2", {}).get(ExifTags.Base.SampleFormat, ())
    if signed or image.mode in ("I", "F"):
        raise ImageError("signed, 32-bit or floating-point samples have no agreed white: use 8 or 16 bits")
    if image.mode == "La":  # premultiplied, which converts to nothing else
        image = image.convert("LA")
    if image.mode.startswith("I;16"):
        image = _narrow(image)
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        with suppress(ImageCms.PyCMSError):  # ink amounts mean a colour only through the press's profile
            srgb = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB") or image
    if not image.has_transparency_data:
        return image.convert("RGB")
    rgba = image if image.mode == "RGBA" else image.convert("RGBA")
    page = Image.new("RGB", image.size, "white")
    page.paste(rgba, mask=rgba)
    return page


def _narrow(image: Image.Image) -> Image.Image:
    """Wide grey samples to 8 bits. Pillow's conversion clips them at 255, which turns the picture white."""
    tags = getattr(image, "tag_v2", {})
    bits = tags.get(ExifTags.Base.BitsPerSample, (16,))[0]
    samples = np.asarray(image)
    grey = (samples >> (bits - 8)).astype(np.uint8)
    if tags.get(ExifTags.Base.PhotometricInterpretation) == 0:  # TIFF's "white is zero"
        grey = ~grey
    if "transparency" in image.info:
        grey[samples == image.info["transparency"]] = 255
    return Image.fromarray(grey)
