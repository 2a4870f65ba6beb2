"""Reads a request's body, and stops as soon as it is over the limit."""

import asyncio
import io
import zlib
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from starlette.requests import Request
from starlette.types import Scope

from convserve.service.front_end.http.connection import Connection, Reader, connection_of
from convserve.service.front_end.http.errors import Refusal

_COMPRESSED = ("gzip", "x-gzip", "deflate")
_DEFLATED_STEP, _INFLATED_STEP = 2**18, 2**20
_FREE_MEMBERS, _MEMBER_BYTES = 256, 2**14
"""A gzip member costs about as much to begin as this many bytes do to inflate. bgzip's hold four times as many."""


def header(scope: Scope, name: bytes) -> str:
    """A header by its name in lower case, or nothing. It is several times as quick as Starlette's `Headers`."""
    for key, value in scope["headers"]:
        if key == name:
            text: str = value.decode("latin-1")
            return text
    return ""


def declared_size(request: Request, limit: int) -> int:
    """Content-Length, which the HTTP parser has checked to be a number; 0 for a chunked body."""
    size = int(header(request.scope, b"content-length") or 0)
    if size > limit:
        raise Refusal(413, f"the body has {size:,} bytes, over the limit of {limit:,}")
    return size


async def read_body(
    request: Request,
    limit: int,
    hold: Callable[[int], None] = lambda size: None,
    seconds: float | None = None,
) -> bytes:
    """The body, decompressed. `hold` gets each piece's size before it is kept, and may raise to refuse it.

    The body may lag by `seconds`, or else by the server's timeout.
    """
    connection, encoding = connection_of(request.scope), header(request.scope, b"content-encoding").lower()
    if encoding not in ("", "identity", *_COMPRESSED):
        raise Refusal(415, f"Content-Encoding {encoding!r} is not supported: use gzip or deflate")
    if (body := connection.whole_body(request.scope, limit)) is not None:
        hold(len(body))
    else:
        async with _while_it_keeps_up(connection, seconds):
            body = await _collect(request.stream(), limit, hold, "the body")
    if encoding in _COMPRESSED:  # only now, so that a client which stalls holds no more than it has sent
        return await _collect(_inflated(body, encoding), limit, hold, "the decompressed body")
    return body


@asynccontextmanager
async def _while_it_keeps_up(connection: Connection, seconds: float | None) -> AsyncIterator[None]:
    reasons = []

    def give_up(why: str) -> None:
        reasons.append(why)
        timeout.reschedule(0)

    try:
        async with asyncio.timeout(None) as timeout:
            connection.reader = Reader(seconds, give_up)
            yield
    except TimeoutError:
        raise Refusal(408, f"the body did not arrive: {reasons[0]}", {"Connection": "close"}) from None
    finally:
        connection.reader = None


async def _collect(pieces: AsyncIterator[bytes], limit: int, hold: Callable[[int], None], what: str) -> bytes:
    with io.BytesIO() as body:
        async for piece in pieces:
            if body.tell() + len(piece) > limit:
                raise Refusal(413, f"{what} is over the limit of {limit:,} bytes")
            if piece:
                hold(len(piece))
                body.write(piece)
        return body.getvalue()


async def _inflated(body: bytes, encoding: str) -> AsyncIterator[bytes]:
    """Decompresses in steps, since a kilobyte can hold a megabyte."""
    stream = zlib.decompressobj(zlib.MAX_WBITS | 32)  # takes a gzip or a zlib header
    members, size = 1, 0
    try:
        for start in range(0, len(body), _DEFLATED_STEP):
            piece = body[start : start + _DEFLATED_STEP]
            while piece:
                if stream.eof:  # gzip files may be joined end to end
                    stream, members = zlib.decompressobj(zlib.MAX_WBITS | 32), members + 1
                    if members > _FREE_MEMBERS + size // _MEMBER_BYTES:
                        limit = f"{_FREE_MEMBERS}, and one more for each {_MEMBER_BYTES:,} bytes in them"
                        raise Refusal(413, f"the {encoding} body has more members than the limit of {limit}")
                yield (inflated := await asyncio.to_thread(stream.decompress, piece, _INFLATED_STEP))
                size += len(inflated)
                piece = stream.unused_data if stream.eof else stream.unconsumed_tail
        yield stream.flush()
    except zlib.error:
        raise Refusal(400, f"the body is not valid {encoding} data") from None
    if not stream.eof:
        raise Refusal(400, f"the {encoding} body is cut off")
