"""Handles the PNG chunks that Pillow rejects or doesn't expose."""

import struct
import zlib
from collections.abc import Iterator
from contextlib import suppress

from PIL.PngImagePlugin import MAX_TEXT_CHUNK

SIGNATURE = b"\x89PNG\r\n\x1a\n"
_ORIENTING = (b"Raw profile type exif", b"XML:com.adobe.xmp", b"exif")
"""The keywords of the text in which Pillow looks for an orientation."""


def _chunks(data: bytes) -> Iterator[tuple[bytes, int, int]]:
    """Each whole chunk's type, start and end."""
    start = len(SIGNATURE)
    while start + 12 <= len(data):
        length, kind = struct.unpack_from(">I4s", data, start)
        if (end := start + 12 + length) > len(data):
            return
        yield kind, start, end
        start = end


def without_bulky_metadata(data: bytes) -> bytes:
    """The file without its colour profile and its compressible text chunks, except those that give an orientation.

    Pillow inflates all of these, and calls a file damaged if one passes a megabyte.
    """
    parts, done, wanted = [], 0, set(_ORIENTING)
    for kind, start, end in _chunks(data):
        if kind in (b"zTXt", b"iTXt", b"iCCP"):
            keyword, _, rest = bytes(data[start + 8 : end - 4]).partition(b"\0")
            if keyword in wanted and not _too_large(kind, rest):
                wanted.remove(keyword)
            else:
                parts.append(data[done:start])
                done = end
    return b"".join([*parts, data[done:]]) if parts else data


def _too_large(kind: bytes, body: bytes) -> bool:
    # iTXt has a flag, a method, a language and a translated keyword first, and the others only a method.
    stream = body[2:].split(b"\0", 2)[-1] if kind == b"iTXt" else body[1:]
    with suppress(zlib.error):  # uncompressed, or damaged, which Pillow will report
        return len(zlib.decompressobj().decompress(stream, MAX_TEXT_CHUNK)) == MAX_TEXT_CHUNK
    return False


def significant_bits(data: bytes) -> int | None:
    """The depth of the original samples, if the file declares it."""
    return next((data[start + 8] for kind, start, _ in _chunks(data) if kind == b"sBIT"), None)
