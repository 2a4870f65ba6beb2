"""Decides at load whether a GPU decodes JPEGs. It must give the installed Pillow's pixels, and be no slower."""

import io
import logging
from functools import cache
from timeit import repeat
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from convserve.engine.backend import Options
from convserve.engine.cores import available_cores
from convserve.engine.cuda.kernels.jpeg import describe
from convserve.engine.decoded import RegionInput
from convserve.engine.jpeg import read_jpeg
from convserve.engine.pictures import Crop, Picture
from convserve.engine.regions import Quadrilateral, Rectangle
from convserve.engine.resizing.crop import pixels_of
from convserve.engine.resizing.host import resize

if TYPE_CHECKING:
    from convserve.engine.cuda.backend import CudaBackend

log = logging.getLogger(__name__)

_SMALL, _WHOLE = (27, 37), Crop.whole(27, 37)
_TYPICAL, _CENTRE = (375, 500), Crop((256, 341), (16, 58), (224, 224))


def device_decodes(backend: "CudaBackend", channels: int, options: Options) -> bool:
    """Whether JPEGs should go to the device. If they don't, and the options allowed it, the log says why."""
    if options.jpeg == "host":
        return False
    mode = "L" if channels == 1 else "RGB"
    if not (_is_exact(backend, mode) and _cuts_exactly(backend, mode)):
        log.warning(
            "JPEGs are decoded on the host, because %s and Pillow give different pixels", backend.device
        )
        return False
    return options.jpeg == "device" or not options.tune or _is_faster(backend, mode)


def _is_exact(backend: "CudaBackend", mode: str) -> bool:
    """Whether four small files decode as in Pillow. They don't if Pillow uses libjpeg 9 instead of libjpeg-turbo."""
    files = [
        _file(_SMALL, "RGB", subsampling="4:4:4", quality=95, optimize=True),
        _file(_SMALL, "RGB", subsampling="4:2:2", quality=50),
        _file(_SMALL, "RGB", subsampling="4:2:0", quality=85, restart_marker_blocks=2),
        _file(_SMALL, "L"),
    ]
    for file in files:
        crops, _ = backend.time_crops([_picture(file, mode, _WHOLE)])
        if crops is None or not np.array_equal(
            crops[0], pixels_of(Image.open(io.BytesIO(file)).convert(mode))
        ):
            return False
    return True


def _cuts_exactly(backend: "CudaBackend", mode: str) -> bool:
    """Whether the regions of a photo that the GPU keeps have Pillow's pixels. This warp only has to shift them."""
    file = _file(_SMALL, "RGB", subsampling="4:2:2", quality=50)
    (photo,) = backend.decode_photos([_picture(file, "RGB", _WHOLE)])
    if photo is None:
        return False
    regions = Rectangle(3, 5, 30, 21), Quadrilateral(((3, 5), (30, 5), (30, 21), (3, 21)))
    wanted = [RegionInput(region, mode, Crop.whole(*region.size)) for region in regions]
    expected = regions[0].cut(pixels_of(Image.open(io.BytesIO(file)).convert(mode)))
    crops = (backend.time_crops([photo.picture(each, backend.picture_factory)])[0] for each in wanted)
    return all(each is not None and np.array_equal(each[0], expected) for each in crops)


def _is_faster(backend: "CudaBackend", mode: str) -> bool:
    """Whether the GPU decodes faster than all the host's cores together, at any of a few batch sizes."""
    file = _file(_TYPICAL, "RGB", subsampling="4:2:0", quality=90)
    seconds = repeat(lambda: resize(pixels_of(Image.open(io.BytesIO(file))), _CENTRE), number=1, repeat=3)
    host_ms, picture = 1000 * min(seconds) / available_cores(), _picture(file, mode, _CENTRE)
    # The largest batch is timed twice, so that one slow run cannot decide.
    for count in (1, min(8, backend.max_batch_size), backend.max_batch_size, backend.max_batch_size):
        if (device_ms := backend.time_crops([picture] * count)[1] / count) <= host_ms:
            return True
    log.info("JPEGs are decoded on the host: %.2f ms each, against %.2f on the GPU", host_ms, device_ms)
    return False


def _picture(file: bytes, mode: str, crop: Crop) -> Picture:
    jpeg = read_jpeg(file)
    assert jpeg
    return describe(jpeg, 1, mode, crop)


@cache
def _file(size: tuple[int, int], mode: str, **settings: Any) -> bytes:
    """Blotches of colour with some grain, which compress about as a photo does."""
    random, file = np.random.default_rng(0), io.BytesIO()
    blotches = Image.fromarray(random.integers(0, 256, (size[0] // 6, size[1] // 6, 3), np.uint8))
    pixels = np.asarray(blotches.resize(size[::-1])) + random.integers(-8, 9, (*size, 1))
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).convert(mode).save(file, "JPEG", **settings)
    return file.getvalue()
