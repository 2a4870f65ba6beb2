"""Reads a request's body, and stops as soon as it is over the limit."""

import asyncio
import io
from collections.abc import Callable

from starlette.requests import Request
from starlette.types import Scope

from convserve.service.front_end.compression import inflate
from convserve.service.front_end.http.connection import BodyReader, connection_of
from convserve.service.shared.errors import Refusal

_COMPRESSED = ("gzip", "x-gzip", "deflate")


def header(scope: Scope, name: bytes) -> str:
    """The value for a lower-case name, or an empty string. It is several times faster than Starlette's `Headers`."""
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
    reserve: Callable[[int], None] = lambda size: None,
    timeout: float | None = None,
) -> bytes:
    """The body, decompressed. `reserve` is told of its bytes as they arrive or inflate, and may raise to refuse them.

    The upload may lag by `timeout` seconds, which by default is the server's own timeout.
    """
    connection, encoding = connection_of(request.scope), header(request.scope, b"content-encoding").lower()
    if encoding not in ("", "identity", *_COMPRESSED):
        raise Refusal(415, f"Content-Encoding {encoding!r} is not supported: use gzip or deflate")
    if (body := connection.whole_body(request.scope, limit)) is not None:
        reserve(len(body))
    else:
        body = await _receive(request, limit, reserve, timeout)
    # It is inflated only once it is complete, so a client that stalls occupies no more memory than it has sent.
    return await inflate(body, limit, reserve) if encoding in _COMPRESSED else body


async def _receive(
    request: Request, limit: int, reserve: Callable[[int], None], timeout: float | None
) -> bytes:
    """Reads a body that is still arriving. It ends in a 408 if the `SlowClientPolicy` gives up on it."""
    connection, reasons = connection_of(request.scope), []

    def give_up(reason: str) -> None:
        reasons.append(reason)
        scope.reschedule(0)

    try:
        async with asyncio.timeout(None) as scope:
            connection.reader, body = BodyReader(timeout, give_up), io.BytesIO()
            async for piece in request.stream():
                if body.tell() + len(piece) > limit:
                    raise Refusal(413, f"the body is over the limit of {limit:,} bytes")
                if piece:
                    reserve(len(piece))
                    body.write(piece)
            return body.getvalue()
    except TimeoutError:
        raise Refusal(408, f"the body did not arrive: {reasons[0]}", {"Connection": "close"}) from None
    finally:
        connection.reader = None
