"""uvicorn's httptools connection, which is faster than its h11 one, with limits on what a client can make it keep."""

import asyncio
import weakref
from collections.abc import Callable, Sized
from itertools import chain
from time import monotonic
from typing import Any, NamedTuple

import httptools
from starlette.types import Message, Scope, Send
from uvicorn.protocols.http.flow_control import HIGH_WATER_LIMIT, FlowControl
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from convserve.service.front_end.admission import Reservation
from convserve.service.front_end.slow_clients import SlowClientPolicy, Wait

MAX_HEAD_BYTES = 2**16
MAX_HEADERS = 128
MAX_PIPELINED = 16
"""How many requests may wait behind the one being served. The last one's reply closes the connection."""
CLOSE = (b"connection", b"close")
_HEAD_TOO_LARGE = (
    f"The request's headers are over the limit of {MAX_HEAD_BYTES} bytes or {MAX_HEADERS} lines."
)


class BodyReader(NamedTuple):
    """A route that is waiting for a body."""

    timeout: float | None
    """The lag that the upload is allowed, or None for the server's own timeout."""
    give_up: Callable[[str], object]


class Connection(HttpToolsProtocol):
    """Limits the size of headers and the depth of the pipeline, and is a `Client` of the `SlowClientPolicy`.

    It also declines offers to upgrade, which Java's HttpClient and `curl --http2` make with every request.
    The parser takes whatever follows such an offer for the new protocol, so the body would be lost.
    """

    task_to_cancel: asyncio.Task[Any] | None = None
    """Cancelled if the client disconnects. Awaiting ASGI's disconnect message would cost each request a second task."""
    reader: BodyReader | None = None
    reservation: Reservation | None = None
    """The latest request's share of the byte budget."""
    closing_since: float | None = None
    """When the server began to drain."""
    _serving: RequestResponseCycle | None = None
    """The request being served. uvicorn's `cycle` is the last one parsed, which may be waiting in the pipeline."""
    _head_bytes = _body_bytes = _moved = _buffered = 0
    _pipeline_overflowed = False
    """Once it has, nothing more is parsed."""

    def __init__(self, policy: SlowClientPolicy, max_body_bytes: int, **uvicorn: Any) -> None:
        super().__init__(**uvicorn)
        self._policy, self._max_body_bytes = policy, max_body_bytes
        self._unsent: list[Reservation] = []

    @property
    def has_sent_request(self) -> bool:
        return self.cycle is not None

    def waiting(self) -> Wait | None:
        cycle, policy, moved = self._serving, self._policy, self._moved
        self._moved = 0
        if self.flow.write_paused:
            before, self._buffered = self._buffered, self.transport.get_write_buffer_size()
            reservation = self._unsent[0] if self._unsent else self.reservation
            return Wait(
                policy.reply_timeout, moved + before - self._buffered, reservation, self.closing_since
            )
        if cycle is None or (cycle.response_complete and not cycle.more_body):
            return Wait(policy.idle_timeout)  # header bytes don't extend this timeout
        if cycle.response_complete:  # the client may not read its refusal until it has sent all its body
            return Wait(policy.upload_timeout, moved)
        if self.reader and cycle.more_body and not self.flow.read_paused:
            budget = self.reservation.budget if self.reservation else None
            closing_since = self.closing_since or (budget.closing_since if budget else None)
            return Wait(self.reader.timeout or policy.upload_timeout, moved, self.reservation, closing_since)
        return None

    def give_up(self, reason: str) -> None:
        if self.reader and not self.flow.write_paused:
            reader, self.reader = self.reader, None
            reader.give_up(reason)
        else:
            self.transport.abort()

    def evict(self) -> None:
        self.transport.abort()

    def shutdown(self) -> None:
        self.closing_since = monotonic()
        super().shutdown()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.flow = _Flow(transport, self.pipeline)
        transport.set_write_buffer_limits(0)  # so `resume_writing` tells when all has left
        self._policy.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._policy.remove(self)
        super().connection_lost(exc)
        if self._serving and not self._serving.response_complete:
            self._serving.disconnected = True
        self.pipeline.clear()
        self.resume_writing()
        if self.task_to_cancel:
            self.task_to_cancel.cancel()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._buffered = self.transport.get_write_buffer_size()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._moved += self._buffered
        self._buffered = 0
        if self._serving and self._serving.response_complete:
            self.lagging_since = monotonic()
        while self._unsent:
            self._unsent.pop().release()

    def keep_until_sent(self, reservation: Reservation) -> None:
        """Releases the calling request's reservation once its whole reply has been sent, or its client has left."""

        def written(task: object) -> None:
            if self.flow.write_paused:
                self._unsent.append(reservation)
            else:
                reservation.release()

        task, self.reservation = asyncio.current_task(), reservation
        assert task
        task.add_done_callback(written)

    def whole_body(self, scope: Scope, limit: int) -> bytes | None:
        """The request's body if all of it has arrived, as is usual for a photo. That saves a stream and a timer."""
        cycle = self.cycle
        if cycle.scope is not scope or cycle.more_body or len(cycle.body) > limit:
            return None
        body, cycle.body = bytes(cycle.body), bytearray()
        self.flow.resume_reading()  # or a disconnect would go unnoticed
        return body

    def data_received(self, data: bytes) -> None:
        if self._pipeline_overflowed:
            return
        self._head_bytes += len(data)
        try:
            self._parse(data)
        except httptools.HttpParserError:
            if not self._pipeline_overflowed:
                self.send_400_response(
                    _HEAD_TOO_LARGE if self._head_too_large() else "The request is not valid HTTP."
                )
            return
        # uvicorn pauses reading after 64 KB of any body. We skip those two system calls if the body is complete.
        cycle = self.cycle
        if cycle and cycle.more_body and not cycle.response_complete and len(cycle.body) > HIGH_WATER_LIMIT:
            self.flow.pause_reading()
        unfinished = not cycle or cycle.scope is not self.scope
        if self._head_bytes > MAX_HEAD_BYTES or (unfinished and self._head_too_large()):
            self.send_400_response(_HEAD_TOO_LARGE)

    def on_headers_complete(self) -> None:
        if len(self.pipeline) >= MAX_PIPELINED:
            self.cycle.keep_alive, self._pipeline_overflowed = False, True
        if self._pipeline_overflowed or self._head_too_large():
            raise httptools.HttpParserError
        self._head_bytes = self._body_bytes = 0
        # Weakly, or what a closed connection has read would stay in memory until the cycle collector came.
        self.scope["connection"] = weakref.proxy(self)  # type: ignore[typeddict-unknown-key]
        if not self.parser.should_upgrade():
            super().on_headers_complete()
            if not self.pipeline:
                self._serving = self.cycle
                if not self.flow.write_paused:  # otherwise the client has yet to read the last reply
                    self.lagging_since = monotonic()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        self._body_bytes += len(body)
        if self._body_bytes <= self._max_body_bytes:  # or a refused body could go on for ever
            self._moved += len(body)
        if not self.cycle.response_complete:
            if not self.cycle.body:
                self.cycle.body = body  # type: ignore[assignment]  # uncopied, for a body that comes in one piece
            else:
                if isinstance(self.cycle.body, bytes):
                    self.cycle.body = bytearray(self.cycle.body)
                self.cycle.body += body
            self.cycle.message_event.set()

    def on_message_complete(self) -> None:
        self._head_bytes = 0
        if not self.parser.should_upgrade():
            self.cycle.more_body = False
            self.cycle.message_event.set()

    def on_response_complete(self) -> None:
        """Without uvicorn's keep-alive timer, whose work the policy does."""
        self.lagging_since, self._moved = monotonic(), 0
        if self._serving:
            self._serving.body = bytearray()  # what was left unread
        if self.pipeline:
            self._serving = self.pipeline[-1][0]
            super().on_response_complete()
        self.flow.resume_reading()

    def _head_too_large(self) -> bool:
        """Whether the latest request's line and headers, as far as they are parsed, are over a limit."""
        if self.headers is None:
            return False
        size = len(self.url) + sum(map(len, chain.from_iterable(self.headers)))
        return size > MAX_HEAD_BYTES or len(self.headers) > MAX_HEADERS

    def _parse(self, data: bytes) -> None:
        while True:
            try:
                return self.parser.feed_data(data)
            except httptools.HttpParserUpgrade as upgrade:
                data = self._head_without_offer() + data[upgrade.args[0] :]
                self.parser = httptools.HttpRequestParser(self)

    def _head_without_offer(self) -> bytes:
        method, version = self.parser.get_method(), self.parser.get_http_version().encode()
        kept = [b"%s: %s" % header for header in self.headers if header[0] != b"upgrade"]
        if len(kept) == len(self.headers):  # CONNECT, the other way to ask for another protocol
            raise httptools.HttpParserError
        return b"\r\n".join([b"%s %s HTTP/%s" % (method, self.url, version), *kept, b"", b""])


class _Flow(FlowControl):
    """Reads nothing while requests wait in the pipeline, because their bodies are not counted in any budget."""

    def __init__(self, transport: asyncio.Transport, pipeline: Sized) -> None:
        super().__init__(transport)
        self._pipeline = pipeline

    def resume_reading(self) -> None:
        if self.read_paused and not self._pipeline:
            super().resume_reading()


def in_one_write(scope: Scope, send: Send) -> Send:
    """A `send` that writes a reply's headers and its whole body together, and doesn't validate our own headers.

    That saves about 6% of the CPU time of a prediction, by `benchmarks.server.host_cpu`.
    """
    connection = connection_of(scope)
    cycle = connection.cycle
    start: Message = {}

    async def write(message: Message) -> None:
        if not start:
            start.update(message)
            return
        is_ordinary = start["status"] == 200 and cycle.keep_alive and CLOSE not in start["headers"]
        if not is_ordinary or cycle.disconnected or connection.flow.write_paused:
            await send(start)
            await send(message)
        else:
            lines = map(b": ".join, cycle.default_headers + start["headers"])
            connection.transport.write(b"\r\n".join([b"HTTP/1.1 200 OK", *lines, b"", message["body"]]))
            cycle.response_started = cycle.response_complete = True
            cycle.on_response()

    return write if cycle.scope is scope else send  # otherwise `cycle` is a later, pipelined request's


def connection_of(scope: Scope) -> Connection:
    connection: Connection = scope["connection"]
    return connection
