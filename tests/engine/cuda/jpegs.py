"""JPEGs of every kind, and what the device and Pillow make of them.

python -m tests.emulator -m tests.engine.cuda.jpegs COUNT    # runs that many mutated files, and counts
"""

import io
import sys
from collections import Counter
from dataclasses import replace
from importlib.util import find_spec
from math import prod

import numpy as np
from PIL import Image

from convserve.engine.cuda.device.picture_factory import picture_from_jpeg, picture_from_pixels
from convserve.engine.cuda.kernels import jpeg, resample
from convserve.engine.cuda.launch import Launch
from convserve.engine.pictures import PictureFactory
from convserve.engine.resizing.crop import image_of, pixels_of, with_channels
from convserve.models.images.decoding import MAX_PIXELS, decode, open_image
from convserve.models.images.photos import prepare_for_device
from convserve.models.images.preprocessing import Preprocessing
from tests.engine.cuda.harness import open_gpu

FACTORY = PictureFactory(picture_from_pixels, picture_from_jpeg)
SIMPLEJPEG_SAMPLINGS = ("440", "411") if find_spec("simplejpeg") else ()
"""Those that Pillow cannot write."""
SAMPLINGS = "444", "422", "420", *SIMPLEJPEG_SAMPLINGS, "Gray"
DC_SYMBOLS = list(range(6))
AC_SYMBOLS = [0x00, 0xF0, *(16 * zeros + size for zeros in range(3) for size in range(1, 5))]
"""The end of a block, 16 zeros, and values of up to 4 bits after up to 2 zeros."""


def scene(random, height, width, grain=20):
    """Saturated blotches, with grain."""
    blotches = random.integers(-64, 320, (height // 5 + 1, width // 5 + 1, 3)).clip(0, 255).astype(np.uint8)
    pixels = np.asarray(Image.fromarray(blotches).resize((width, height)))
    return (pixels + random.integers(-grain, grain + 1, pixels.shape)).clip(0, 255).astype(np.uint8)


def save(pixels, **settings):
    Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", **settings)
    return file.getvalue()


def turned(file, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return with_segment(file, 0xE1, exif.tobytes())


def with_segment(file, marker, data):
    return file[:2] + bytes([0xFF, marker]) + (len(data) + 2).to_bytes(2) + data + file[2:]


def any_file(random, longest):
    height, width = np.exp(random.uniform(0, np.log(longest), 2)).astype(int).tolist()
    pixels, quality = scene(random, height, width, random.integers(40)), int(random.integers(1, 101))
    sampling = SAMPLINGS[random.integers(len(SAMPLINGS))]
    if sampling in SIMPLEJPEG_SAMPLINGS:
        import simplejpeg

        file = simplejpeg.encode_jpeg(pixels, quality, colorsubsampling=sampling)
    else:
        settings = {"quality": quality, "optimize": random.random() < 0.5}
        settings["restart_marker_blocks"] = int(random.choice([0, 0, 1, 2, 7]))
        if sampling == "Gray":
            file = save(pixels[..., 0], **settings, subsampling=int(random.integers(3)))
        else:
            keep_rgb = sampling == "444" and random.random() < 0.3
            file = save(pixels, **settings, subsampling=":".join(sampling), keep_rgb=keep_rgb)
    return turned(file, int(random.integers(1, 9))) if random.random() < 0.7 else file


def mutated(random):
    """A small file with a few bytes changed, added or cut, as often in its markers as in its coded data."""
    file = bytearray(any_file(random, 48))
    start = file.index(b"\xff\xda") if random.random() < 0.5 else 2
    for _ in range(random.integers(1, 4)):
        at, kind = int(random.integers(min(start, len(file) - 1), len(file))), random.integers(10)
        if kind < 4:
            file[at] ^= 1 << random.integers(8)
        elif kind < 7:
            file[at] = random.choice([0, 0xFF, random.integers(256)])
        elif kind == 7:
            file[at:at] = [0xFF, random.choice([0, 0xD0, 0xD1, 0xD9, 0xFF, random.integers(256)])]
        else:
            del file[at : at + random.choice([1, 2, 9, len(file)])]
    return bytes(file)


def huffman_table(lengths):
    """A table as a file holds it, and each symbol's code, from the length of each symbol's code."""
    symbols, codes, next_code = sorted(lengths, key=lengths.get), {}, 0  # as the first of 16 bits
    for symbol in symbols:
        codes[symbol] = f"{next_code:016b}"[: lengths[symbol]]
        next_code += 1 << 16 - lengths[symbol]
    counts = np.bincount(list(lengths.values()), minlength=17)[1:].tolist()
    return bytes(counts + symbols), codes


def with_codes(random, dc_lengths, ac_lengths):
    """A grey file of 32×32 pixels with codes of these lengths. It uses the symbols of `DC_SYMBOLS` and `AC_SYMBOLS`."""
    (dc_table, dc_codes), (ac_table, ac_codes) = huffman_table(dc_lengths), huffman_table(ac_lengths)

    def coded(codes, symbol):
        return codes[symbol] + "".join(random.choice(["0", "1"], symbol & 15))

    bits = ""
    for _ in range(16):
        bits += coded(dc_codes, random.choice(DC_SYMBOLS))
        bits += "".join(coded(ac_codes, symbol) for symbol in random.permutation(AC_SYMBOLS[1:]))
        bits += ac_codes[AC_SYMBOLS[0]]
    bits += "1" * (-len(bits) % 8)
    file = b"\xff\xd8" + int(bits, 2).to_bytes(len(bits) // 8).replace(b"\xff", b"\xff\0") + b"\xff\xd9"
    file = with_segment(file, 0xDA, bytes([1, 1, 0, 0, 63, 0]))
    file = with_segment(file, 0xC4, b"\0" + dc_table + b"\x10" + ac_table)
    file = with_segment(file, 0xC0, bytes([8, 0, 32, 0, 32, 1, 1, 0x11, 0]))
    return with_segment(file, 0xDB, bytes([0, *[4] * 64]))


def recipe(size, resize=None, channels="RGB", fit="cover", **settings):
    ones = (1.0,) * len(channels)
    return Preprocessing(size, resize or size, fit, "bicubic", ones, ones, channels, **settings)


class Whole:
    """In place of a recipe: every pixel of the photo, unchanged."""

    channels = "RGB"
    max_photo_pixels = None
    max_input_pixels = MAX_PIXELS

    def geometry_of(self, height, width):
        return replace(recipe((height, width), fit="squash"), interpolation="bilinear").geometry_of(
            height, width
        )


def by_pillow(file, preprocessing):
    pixels = with_channels(pixels_of(decode(open_image(file))), preprocessing.channels)
    return pixels_of(preprocessing.geometry_of(*pixels.shape[:2]).crop.apply(image_of(pixels)))


def by_device(gpu, picture, blocks=lambda each: each.blocks):
    """The crop, or None if the kernels give up. Each buffer is allocated alone, so a stray access is caught.

    `blocks` gives the size of each pass's grid.
    """
    header, flat = picture.header, b"".join(picture.parts())
    shape = (*picture.input_size, header.channels)
    contents = (
        flat + b"\xd9" * (-len(flat) % 4),
        *(b"\xff" * size for size in (header.scratch, prod(shape), 4)),
    )
    buffers = [gpu.put(np.frombuffer(data, np.uint8)) for data in contents]
    photos = gpu.put(np.array(buffers, np.uint64).view(np.uint8))
    extent = resample.Extent.of([header])
    for each in jpeg.passes(extent) + resample.passes(extent):
        params = {"photos": photos, "step": each.step}
        gpu.stream.run(gpu.call(Launch(each.kernel, params, (blocks(each), 1), each.threads)))
    crop, status = (
        gpu.stream.read(buffers[2], len(contents[2])),
        gpu.stream.read(buffers[3], 4).view(np.int32),
    )
    for address in (*buffers, photos):
        gpu.free(address)
    return crop.reshape(shape) if status == jpeg.ENDED else None


def fate(gpu, file, preprocessing=None):
    """Where the file is decoded. Fails if that is the device, and Pillow refuses it or differs in any byte."""
    preprocessing = preprocessing or Whole()
    if (prepared := prepare_for_device(file, preprocessing, FACTORY)) is None:
        return "not taken"
    if (crop := by_device(gpu, prepared.picture)) is None:
        return "given up"
    np.testing.assert_array_equal(crop, by_pillow(file, preprocessing), strict=True)
    return "exact"


def fates_of_mutants(gpu, seeds):
    return Counter(fate(gpu, mutated(np.random.default_rng(seed))) for seed in seeds)


if __name__ == "__main__":
    with open_gpu(0) as gpu, gpu.active():
        print(dict(fates_of_mutants(gpu, range(int(sys.argv[1])))))
