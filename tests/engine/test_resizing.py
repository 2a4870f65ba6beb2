"""The host's C resize gives the bytes of `Crop.apply`, and touches no memory but its own."""

import ctypes
import importlib.util
import mmap
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from convserve.engine.resizing import host
from convserve.engine.resizing.crop import Crop, image_of, pixels_of
from convserve.engine.resizing.filters import filters_for, reproduces

BICUBIC, BILINEAR = Image.Resampling.BICUBIC, Image.Resampling.BILINEAR
MANNERS = [(BICUBIC, "pillow"), (BILINEAR, "pillow"), (BILINEAR, "opencv")]
ROOT = Path(__file__).parents[2]

built = pytest.mark.skipif(host.native is None, reason="the C resize is built by installing the package")


def guarded(pixels, at_end):
    """A copy that ends, or begins, right at a page that may not be read."""
    pages = -(-pixels.size // mmap.PAGESIZE)
    memory = np.frombuffer(mmap.mmap(-1, (pages + 2) * mmap.PAGESIZE), np.uint8)
    for page in (0, pages + 1):
        address = ctypes.c_void_p(memory.ctypes.data + page * mmap.PAGESIZE)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    start = (pages + 1) * mmap.PAGESIZE - pixels.size if at_end else mmap.PAGESIZE
    copy = memory[start : start + pixels.size].reshape(pixels.shape)
    copy[...] = pixels
    return copy


def sweep(count, guard):
    """Random sizes, crops, padding, filters, orientations and channel orders. Half the pixels are black or white."""
    random, native = np.random.default_rng(0), 0
    for index in range(count):
        channels, (kind, resizer) = random.choice([1, 3]), MANNERS[index % 3]
        stored, resized = np.exp(random.uniform(0, [[6], [4.8]], (2, 2))).astype(int)
        pixels = random.integers(-128, 384, (*stored, channels)).clip(0, 255).astype(np.uint8)
        pixels = guarded(pixels, at_end=index % 2) if guard else pixels
        pixels = pixels.swapaxes(0, random.integers(2))
        pixels = pixels[tuple(slice(None, None, step) for step in random.choice([1, -1], 3))]
        corner, margin = random.integers(-3, resized // 2 + 1, (2, 2)) * random.integers(2)
        size = np.maximum(resized - corner - margin, 1)
        crop = Crop(*(tuple(pair.tolist()) for pair in (resized, corner, size)), kind, (9, 114, 255), resizer)
        if reproduces(crop, *pixels.shape[:2]):
            expected = pixels_of(crop.apply(image_of(pixels)))
            np.testing.assert_array_equal(host.resize(pixels, crop), expected, str(crop), strict=True)
            native += 1
    assert native > count * 0.6


@built
def test_any_crop_of_any_view_is_exact_between_guard_pages():
    sweep(900, guard=True)


@built
@pytest.mark.parametrize(("kind", "resizer"), MANNERS)
@pytest.mark.parametrize("turns", [0, 1])
def test_filters_of_thousands_of_taps_do_not_overflow(kind, resizer, turns):
    pixels = np.random.default_rng(0).integers(250, 256, (40, 8192, 3), np.uint8)
    pixels = pixels.swapaxes(0, 1).copy().swapaxes(0, 1) if turns else pixels
    for width in (1, 3, 33, 130):
        crop = Crop((38, width), (0, 0), (38, width), kind, resizer=resizer)
        assert reproduces(crop, 40, 8192)
        np.testing.assert_array_equal(host.resize(pixels, crop), crop.apply(image_of(pixels)))


@pytest.mark.parametrize(
    "crop",
    [
        Crop((9, 9), (0, 0), (9, 9), Image.Resampling.LANCZOS),
        Crop((4, 30), (0, 0), (4, 30)),
        Crop((60, 9), (0, 9), (9, 9)),
    ],
    ids=["another filter", "down the columns first", "only padding"],
)
def test_what_the_tables_cannot_do_is_left_to_pillow(crop):
    pixels = np.random.default_rng(0).integers(0, 256, (60, 30, 3), np.uint8)
    assert not reproduces(crop, 60, 30)
    np.testing.assert_array_equal(host.resize(pixels, crop), crop.apply(image_of(pixels)))


@built
def test_arguments_that_do_not_fit_are_refused():
    down, across = (each.table for each in filters_for(Crop((5, 5), (0, 0), (5, 5)), 9, 9))
    pixels, out = np.zeros((9, 9, 3), np.uint8), np.zeros((5, 5, 3), np.uint8)
    host.native.resize(pixels, down, across, out, False)
    for arguments in [
        (pixels[1:], down, across, out, False),
        (pixels[..., :2], down, across, out[..., :2], False),
        (pixels[0], down, across, out, False),
        (pixels, down - 1, across, out, False),
        (pixels, down, across[1:], out, False),
        (pixels, down.astype(np.int64), across, out, False),
        (pixels, down, across, out[:, ::-1], False),
        (pixels, down, across, out, True),
    ]:
        with pytest.raises(ValueError, match=r"do not fit|wrong type"):
            host.native.resize(*arguments)


@pytest.mark.matrix
@pytest.mark.parametrize("variant", [[], ["-DPORTABLE"]], ids=["fastest", "portable"])
def test_it_is_exact_and_clean_under_the_sanitizers(tmp_path, variant):
    library, source = tmp_path / "_native.so", ROOT / "engine/resizing/_native.c"
    flags = "-O1", "-g", "-Wall", "-Werror", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"
    headers = f"-I{sysconfig.get_path('include')}"
    subprocess.run(["gcc", *flags, *variant, headers, "-shared", "-fPIC", source, "-o", library], check=True)
    runtime = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    environment = os.environ | {"LD_PRELOAD": runtime, "ASAN_OPTIONS": "detect_leaks=0"}
    subprocess.run([sys.executable, "-m", __name__, library], cwd=ROOT, env=environment, check=True)


if __name__ == "__main__":
    host.native = importlib.util.module_from_spec(
        importlib.util.spec_from_file_location("_native", sys.argv[1])
    )
    sweep(900, guard=False)
