"""Small image files, inside every limit on bytes and pixels, that take a decoder minutes or gigabytes."""

import struct
import zlib

from PIL import Image

from tests.service.servers import encode

SIDE = 7900
"""Of a square of 62 megapixels."""
MEGABYTE = 2**20


def repeated_scans(side=SIDE, times=10_000):
    """A progressive JPEG whose last scan, which visits every block, comes again and again."""
    file = encode(Image.new("L", (side, side)), "JPEG", progressive=True)
    last = file[file.rindex(b"\xff\xda") : -2]
    return file[:-2] + last * times + file[-2:]


def zeros(megabytes):
    """A zlib stream, made without compressing them all."""
    deflater = zlib.compressobj(wbits=-15)
    block = deflater.compress(bytes(MEGABYTE)) + deflater.flush(zlib.Z_FULL_FLUSH)
    adler = (megabytes * MEGABYTE % 65521) << 16 | 1
    return b"\x78\x9c" + block * megabytes + deflater.flush() + struct.pack(">I", adler)


def _chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def compressed_text():
    """An 8×8 PNG with 64 MB of text."""
    file, text = encode(Image.new("RGB", (8, 8))), zlib.compress(bytes(MEGABYTE - 1))
    chunks = b"".join(_chunk(b"zTXt", b"note %d\0\0" % number + text) for number in range(64))
    return file[:33] + chunks + file[33:]


def flat_png(side=SIDE):
    return encode(Image.new("RGB", (side, side)), compress_level=6)


def _tiff(data, tags):
    """A grey 16×16 image. `data` is at offset 8, and each tag has a type, a count and a value or an offset."""
    longs = {256: 16, 257: 16, 258: 8, 259: 1, 262: 1}
    tags = {tag: (4, 1, value) for tag, value in longs.items()} | tags
    entries = b"".join(struct.pack("<HHII", tag, *fields) for tag, fields in sorted(tags.items()))
    return (
        b"II*\0" + struct.pack("<I", 8 + len(data)) + data + struct.pack("<H", len(tags)) + entries + bytes(4)
    )


def shared_tags():
    """A TIFF whose 1,000 tags all have the same megabyte as their value."""
    strip = {273: (4, 1, 8), 278: (4, 1, 16), 279: (4, 1, 256)}
    return _tiff(bytes(MEGABYTE), strip | {60_000 + number: (7, MEGABYTE, 8) for number in range(1000)})


def huge_tile():
    """A TIFF that is the corner of one tile of a gigabyte."""
    tile = zeros(1024)
    longs = {259: 8, 322: 32768, 323: 32768, 324: 8, 325: len(tile)}
    return _tiff(tile, {tag: (4, 1, value) for tag, value in longs.items()})


def understated_avif(side=16_000):
    """An AVIF that declares 64×64, and whose frame has 256 megapixels."""
    file = encode(Image.new("L", (side, side)), "AVIF", speed=10, subsampling="4:0:0")
    size = file.index(b"ispe") + 8
    return file[:size] + struct.pack(">II", 64, 64) + file[size + 8 :]
