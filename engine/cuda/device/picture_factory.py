"""Decides which photos a GPU decodes and resizes itself. Front ends call this, so it needs no device."""

from convserve.engine.cuda.kernels.jpeg import describe
from convserve.engine.jpeg import Jpeg
from convserve.engine.pictures import Crop, Picture
from convserve.engine.resizing.crop import Pixels
from convserve.engine.resizing.filters import reproduces

STAGING_BYTES = 32 << 20
"""The usual size of a lane's buffer for uploads. A batch with more goes in several rounds."""
MAX_FILE_BYTES = 31 << 20
MAX_JPEG_SIDE = 16_384
MAX_JPEG_PIXELS = 100_000_000
"""Keeps every offset within 31 bits."""
MAX_SCRATCH = 512 << 20
"""The limit for one JPEG, which needs 6 bytes (4:2:0) to 9 (4:4:4) for each pixel that its crop reaches."""
MAX_PHOTO_BYTES = 8 << 20
"""A decoded photo that is larger than this, before or between its two resizing passes, is resized on the host."""


def staging_bytes(input_bytes: int) -> int:
    """The size of a lane's buffer for uploads. It also holds a photo that the host has resized to the input's size."""
    return STAGING_BYTES + max(input_bytes - MAX_FILE_BYTES, 0)


def device_can_resize(crop: Crop, height: int, width: int, channels: int) -> bool:
    largest = height * max(width, crop.size[1] * (2 if crop.resizer == "opencv" else 1)) * channels
    return largest <= MAX_PHOTO_BYTES and reproduces(crop, height, width)


def picture_from_pixels(pixels: Pixels, crop: Crop) -> Picture:
    return Picture(pixels, crop) if device_can_resize(crop, *pixels.shape) else Picture.cropped(pixels, crop)


def picture_from_jpeg(jpeg: Jpeg, orientation: int, channels: str, crop: Crop) -> Picture | None:
    height, width = (jpeg.width, jpeg.height) if orientation > 4 else (jpeg.height, jpeg.width)
    # Each 8×8 block takes at least two bits, so reject a tiny file that declares a large photo.
    if not height * width // 256 <= len(jpeg.scan) <= MAX_FILE_BYTES or height * width > MAX_JPEG_PIXELS:
        return None
    if not reproduces(crop, height, width, MAX_JPEG_SIDE):
        return None
    picture = describe(jpeg, orientation, channels, crop)
    return picture if picture.header.scratch <= MAX_SCRATCH else None
