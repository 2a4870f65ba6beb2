"""Inflates a request that was compressed with gzip or deflate, for both protocols."""

import asyncio
import io
import zlib
from collections.abc import Callable

from convserve.engine.errors import InputError
from convserve.service.shared.errors import Refusal

GZIP_OR_ZLIB = zlib.MAX_WBITS | 32
_INPUT_STEP, _OUTPUT_STEP = 2**18, 2**20
_FREE_MEMBERS, _BYTES_PER_MEMBER = 256, 2**14
"""Starting a gzip member costs about as much as inflating this many bytes. bgzip's members hold four times as many."""


async def inflate(body: bytes, limit: int, reserve: Callable[[int], object]) -> bytes:
    """Works in steps, as a kilobyte can hold a megabyte. `reserve` gets each step's size, and may raise to stop it."""
    stream, members = zlib.decompressobj(GZIP_OR_ZLIB), 1
    with io.BytesIO() as inflated:
        for start in range(0, len(body), _INPUT_STEP):
            pending = body[start : start + _INPUT_STEP]
            while pending:
                if stream.eof:  # gzip files may be joined end to end
                    stream, members = zlib.decompressobj(GZIP_OR_ZLIB), members + 1
                    if members > _FREE_MEMBERS + inflated.tell() // _BYTES_PER_MEMBER:
                        raise Refusal(
                            413,
                            f"the compressed body has more members than the limit of {_FREE_MEMBERS}, "
                            f"and one more for each {_BYTES_PER_MEMBER:,} bytes in them",
                        )
                try:
                    piece = await asyncio.to_thread(stream.decompress, pending, _OUTPUT_STEP)
                except zlib.error:
                    raise InputError("the body is not valid gzip or deflate data") from None
                if inflated.tell() + len(piece) > limit:
                    raise Refusal(413, f"the decompressed body is over the limit of {limit:,} bytes")
                if piece:
                    reserve(len(piece))
                    inflated.write(piece)
                pending = stream.unused_data if stream.eof else stream.unconsumed_tail
        if not stream.eof:
            raise InputError("the compressed body is cut off")
        return inflated.getvalue()
