"""The GPU cuts regions from a photo that it keeps, to the host's bytes."""

import io
from contextlib import closing

import numpy as np
import pytest
from PIL import Image

from convserve.engine.decoded import HostPhoto, RegionInput
from convserve.engine.devices import Options, open_backend
from convserve.engine.pictures import Crop, Picture, PictureFactory
from convserve.engine.regions import Quadrilateral, Rectangle, WholePhoto
from convserve.models.images.decoding import decode_pixels, open_image
from convserve.models.images.photos import whole_for_device
from tests.engine.cuda.networks import IMAGENET, Network
from tests.engine.test_regions import QUADRILATERALS, assert_same_but_for_rounding
from tests.models.tasks.tiny import turned

BICUBIC, BILINEAR, LANCZOS = Image.Resampling.BICUBIC, Image.Resampling.BILINEAR, Image.Resampling.LANCZOS


@pytest.fixture
def backend(device):
    net = Network()
    graph = net.graph(net.conv(net.input(3, 20, 26), 8))
    options = Options(f"cuda:{device}", 16, tune=False, check=False, buckets="on demand", jpeg="device")
    with closing(open_backend(graph, IMAGENET, options)) as opened:
        yield opened


def jpeg(height=60, width=90, seed=0):
    return turned(
        Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)), "JPEG"
    )


def kept(backend, *files):
    return backend.decode_photos([whole_for_device(file, backend.picture_factory) for file in files])


def on_host(file, wanted):
    if not isinstance(wanted.region, Rectangle):
        pytest.importorskip("cv2")
    return HostPhoto(decode_pixels(open_image(file))).picture(wanted, PictureFactory()).pixels


def on_device(backend, photo, *wanted):
    pictures = [photo.picture(each, backend.picture_factory) for each in wanted]
    assert all(picture.nbytes < 200 for picture in pictures)  # no pixel is uploaded
    return backend.time_crops(pictures)[0]


@pytest.mark.parametrize("channels", ["RGB", "BGR", "L"])
def test_rectangles_have_the_hosts_bytes(backend, channels):
    crops = [
        Crop((24, 30), (2, 3), (20, 26), BICUBIC),
        Crop((14, 26), (-3, 0), (20, 26), BILINEAR, (114, 114, 114), "opencv"),
    ]
    boxes = (0, 0, 90, 60), (0, 0, 1, 1), (89, 59, 90, 60), (13, 7, 58, 29), (3, 50, 90, 53)
    wanted = [RegionInput(Rectangle(*box), channels, crop) for box in boxes for crop in crops]
    (photo,) = kept(backend, file := jpeg())
    np.testing.assert_array_equal(
        on_device(backend, photo, *wanted), [on_host(file, each) for each in wanted]
    )


@pytest.mark.parametrize("is_turned", [False, True])
def test_quadrilaterals_have_opencvs_pixels(backend, is_turned):
    (photo,) = kept(backend, file := jpeg())
    for corners in QUADRILATERALS:
        region = Quadrilateral(corners, is_turned)
        for crop in Crop.whole(*region.size), Crop((30, 40), (6, 9), (20, 26), BILINEAR, resizer="opencv"):
            wanted = RegionInput(region, "BGR", crop)
            assert_same_but_for_rounding(on_device(backend, photo, wanted)[0], on_host(file, wanted))


def test_a_quadrilateral_with_no_area_reads_nothing_outside_the_photo(backend):
    (photo,) = kept(backend, turned(Image.new("RGB", (40, 30), "white"), "JPEG"))
    for corners in ((0, 0), (9, 9), (18, 18), (27, 27)), ((0, 0), (20, 20), (20, 0), (0, 20)):
        region = Quadrilateral(corners)
        assert (on_device(backend, photo, RegionInput(region, "RGB", Crop.whole(*region.size))) == 255).all()


def test_regions_share_a_batch_with_jpegs_and_pixels(backend):
    files, crop = [jpeg(seed=0), jpeg(33, 47, seed=1)], Crop((20, 26), (0, 0), (20, 26), BILINEAR)
    wanted = RegionInput(Rectangle(4, 5, 40, 30), "RGB", crop)
    small = jpeg(20, 26, seed=2)
    pixels = decode_pixels(open_image(small))
    first, second = (photo.picture(wanted, backend.picture_factory) for photo in kept(backend, *files))
    crops, _ = backend.time_crops(
        [first, whole_for_device(small, backend.picture_factory), Picture(pixels), second]
    )
    np.testing.assert_array_equal(
        crops, [on_host(files[0], wanted), pixels, pixels, on_host(files[1], wanted)]
    )


def test_what_the_kernels_cannot_reproduce_is_cut_on_the_host(backend):
    pytest.importorskip("cv2")
    (photo,) = kept(backend, file := jpeg())
    nested = Quadrilateral(QUADRILATERALS[0]).part(Rectangle(1, 2, 30, 12))
    for region, kind in (
        (Rectangle(4, 5, 40, 30), LANCZOS),
        (Rectangle(0, 0, 5, 60), BICUBIC),
        (nested, BICUBIC),
    ):
        wanted = RegionInput(region, "RGB", Crop((20, 26), (0, 0), (20, 26), kind))
        crops, _ = backend.time_crops([photo.picture(wanted, backend.picture_factory)])
        np.testing.assert_array_equal(crops[0], on_host(file, wanted))


def test_a_damaged_jpeg_fails_alone(backend):
    buffer = io.BytesIO()
    Image.open(io.BytesIO(jpeg())).save(buffer, "JPEG")
    damaged = buffer.getvalue()[:-900] + b"\xff\xd9"
    assert [photo is None for photo in kept(backend, jpeg(), damaged, jpeg())] == [False, True, False]


def test_a_photos_memory_is_reused_only_once_its_regions_are_gone(backend):
    wanted = RegionInput(WholePhoto.of(60, 90), "RGB", Crop.whole(60, 90))
    picture = kept(backend, jpeg(seed=0))[0].picture(wanted, backend.picture_factory)
    kept(backend, jpeg(seed=1))
    np.testing.assert_array_equal(backend.time_crops([picture])[0][0], on_host(jpeg(seed=0), wanted))
    del picture
    before = backend.device_bytes
    for _ in range(3):
        kept(backend, jpeg(seed=2), jpeg(seed=3))
    assert backend.device_bytes == before


def test_without_memory_the_host_decodes_the_photo_or_cuts_the_region(backend, monkeypatch):
    from convserve.engine.cuda.device.runtime import Gpu, OutOfMemoryError

    (photo,) = kept(backend, file := jpeg())
    wanted = RegionInput(Rectangle(4, 5, 80, 50), "RGB", Crop((20, 26), (0, 0), (20, 26), BILINEAR))
    picture = photo.picture(wanted, backend.picture_factory)
    picture.header = picture.header._replace(scratch=256 << 20)  # as a much larger region's would be
    kept(backend, jpeg(9, 9))
    before = backend.device_bytes

    def allocate(gpu, size, original=Gpu.allocate):
        if size > 20 * 26 * 3:
            raise OutOfMemoryError
        return original(gpu, size)

    monkeypatch.setattr(Gpu, "allocate", allocate)
    np.testing.assert_array_equal(backend.time_crops([picture])[0][0], on_host(file, wanted))
    assert kept(backend, jpeg(70, 110)) == [None]
    assert backend.device_bytes < before  # the idle buffers were given up first
