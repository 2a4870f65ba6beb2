"""Reads a request's body, and stops as soon as it is over the limit."""

import asyncio
import zlib
from collections.abc import AsyncIterator, Callable

from starlette.requests import Request

from convserve.service.errors import Refusal

_INFLATE_STEP = 2**20


def declared_size(request: Request, limit: int) -> int:
    """Content-Length, which the HTTP parser has checked to be a number; 0 for a chunked body."""
    size = int(request.headers.get("content-length", 0))
    if size > limit:
        raise Refusal(413, f"the body has {size:,} bytes, over the limit of {limit:,}")
    return size


async def read_body(request: Request, limit: int, hold: Callable[[int], None] = lambda size: None) -> bytes:
    """Decompressed. `hold` hears of each piece before it is kept, and may refuse it."""
    pieces = _limited(request.stream(), limit, "the body")
    encoding = request.headers.get("content-encoding", "").lower()
    if encoding in ("gzip", "x-gzip", "deflate"):
        pieces = _limited(_inflated(pieces, encoding), limit, "the decompressed body")
    elif encoding not in ("", "identity"):
        raise Refusal(415, f"Content-Encoding {encoding!r} is not supported: use gzip or deflate")
    kept = []
    async for piece in pieces:
        if piece:
            hold(len(piece))
            kept.append(piece)
    return b"".join(kept)


async def _limited(pieces: AsyncIterator[bytes], limit: int, what: str) -> AsyncIterator[bytes]:
    size = 0
    async for piece in pieces:
        size += len(piece)
        if size > limit:
            raise Refusal(413, f"{what} is over the limit of {limit:,} bytes")
        yield piece


async def _inflated(pieces: AsyncIterator[bytes], encoding: str) -> AsyncIterator[bytes]:
    """In steps, since a kilobyte can hold a megabyte."""
    stream = zlib.decompressobj(zlib.MAX_WBITS | 32)  # takes a gzip or a zlib header
    try:
        async for piece in pieces:
            while piece:
                if stream.eof:  # gzip files may be joined end to end
                    stream = zlib.decompressobj(zlib.MAX_WBITS | 32)
                yield await asyncio.to_thread(stream.decompress, piece, _INFLATE_STEP)
                piece = stream.unused_data if stream.eof else stream.unconsumed_tail
        yield stream.flush()
    except zlib.error:
        raise Refusal(400, f"the body is not valid {encoding} data") from None
    if not stream.eof:
        raise Refusal(400, f"the {encoding} body is cut off")
