"""What surrounds every call: the request id, the API key, the status, the count and the log line."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from time import monotonic
from typing import NamedTuple

import grpc
from grpc import StatusCode

from convserve.service.front_end.admission import RefusalPacer
from convserve.service.front_end.grpc.uploads import Uploads
from convserve.service.front_end.oip.statuses import status_of
from convserve.service.front_end.reception import (
    LONGEST_MESSAGE,
    WRONG_KEY,
    Reception,
    report_unforeseen,
    request_id,
)
from convserve.service.front_end.registry import Registry
from convserve.service.front_end.request import Request
from convserve.service.front_end.telemetry.timing import server_timing
from convserve.service.front_end.telemetry.tracing import Traced
from convserve.service.shared.errors import Overloaded, Unavailable, forget_frames

_CODES = {
    400: StatusCode.INVALID_ARGUMENT,
    401: StatusCode.UNAUTHENTICATED,
    403: StatusCode.PERMISSION_DENIED,
    404: StatusCode.NOT_FOUND,
    413: StatusCode.RESOURCE_EXHAUSTED,
    422: StatusCode.OUT_OF_RANGE,
    500: StatusCode.INTERNAL,
    503: StatusCode.UNAVAILABLE,
    504: StatusCode.DEADLINE_EXCEEDED,
}
_CLOCK_SECONDS = 0.05
"""A client cancels at its deadline, which by the server's clock is up to about this much early."""
_LEAST_READING_SECONDS = 5

Context = grpc.aio.ServicerContext[bytes, bytes]


@dataclass
class Call:
    registry: Registry
    context: Context
    uploads: Uploads
    model: str | None = None
    """Set by its method, for the metrics."""
    request: Request | None = None
    """Set by its method, for the gateway to report its times."""

    @property
    def expired(self) -> bool:
        """Whether its client's deadline has passed."""
        left = self.context.time_remaining()
        return left is not None and left < _CLOCK_SECONDS

    def when_over(self, callback: Callable[[], object]) -> None:
        """Calls back once the reply has been sent, or never will be."""
        self.context.add_done_callback(lambda _: callback())  # type: ignore[arg-type]


class Method(NamedTuple):
    route: str
    """Its name in the metrics: that of the HTTP route which does the same."""
    answer: Callable[[Call], Awaitable[bytes | None]]
    """Reads the request, and returns the reply. That of a stream writes its replies itself."""
    public: bool = False
    """Whether it needs no key. These are polled, so they are logged only at the debug level."""
    streams: bool = False
    large: bool = False
    """Whether its request may be as large as a body."""


class _WrongKey(Exception):
    pass


class Gateway:
    """`hang_up` closes the connection of a call's peer. Not thread-safe: call it only from the event loop."""

    def __init__(self, registry: Registry, hang_up: Callable[[str], object]) -> None:
        self._hang_up = hang_up
        self._registry, self._reception, self._pacer = registry, Reception(registry), RefusalPacer()
        self._uploads: list[Uploads] = []
        self._streams: set[asyncio.Timeout] = set()
        self._closing = False
        self.calls = 0
        """Those whose status has not been sent."""

    def handler(self, path: str, method: Method) -> "grpc.RpcMethodHandler[bytes, bytes]":
        """To gRPC every request is a stream, so that the key is checked before any of it is read."""
        uploads = Uploads(self._registry.settings, method.large)  # its own, so no method holds up another
        self._uploads.append(uploads)

        async def handle(requests: object, context: Context) -> bytes | None:
            return await self._handle(path, method, Call(self._registry, context, uploads))

        kind = (
            grpc.stream_stream_rpc_method_handler if method.streams else grpc.stream_unary_rpc_method_handler
        )
        return kind(handle)

    def tick(self) -> None:
        for uploads in self._uploads:
            uploads.tick()

    def end_streams(self) -> None:
        """Ends the health watches and reflection sessions, which would otherwise outlast a drain."""
        self._closing = True
        for limit in self._streams:
            limit.reschedule(0)

    async def _handle(self, path: str, method: Method, call: Call) -> bytes | None:
        context = call.context
        headers = {key: str(value) for key, value in context.invocation_metadata() or ()}
        began, identifier = monotonic(), request_id(headers.get("x-request-id", ""))
        status, complaint, trailers = 200, None, [("x-request-id", identifier)]
        self.calls += 1
        call.when_over(self._ended)
        try:
            reply = await self._answer(method, call, headers.get("authorization", ""))
            if call.request:
                trailers.append(("server-timing", server_timing(call.request.seconds()).decode()))
        except asyncio.CancelledError as cancelled:
            forget_frames(cancelled)
            status, complaint = (
                (504, "its deadline has passed") if call.expired else (499, "the client has left")
            )
            raise
        except Exception as error:
            status, complaint = _refusal(error, identifier)
            if isinstance(error, Overloaded):
                trailers.append(("grpc-retry-pushback-ms", "1000"))
            forget_frames(error)
        finally:
            level = logging.DEBUG if method.public else logging.INFO
            traced = _traced(path, status, headers, call) if self._reception.tracing else None
            self._reception.record(
                "GRPC", path, method.route, call.model, status, began, identifier, complaint, level, traced
            )
        if complaint is not None:
            await context.abort(_CODES[status], complaint, tuple(trailers))
        context.set_trailing_metadata(tuple(trailers))
        self._limit_reading(call)
        return reply

    def _limit_reading(self, call: Call) -> None:
        """An unread reply keeps its room. grpcio cannot withdraw one, so its whole connection must go."""
        seconds = max(self._registry.settings.timeout, _LEAST_READING_SECONDS)
        timer = asyncio.get_running_loop().call_later(seconds, self._hang_up, call.context.peer())
        call.when_over(timer.cancel)

    async def _answer(self, method: Method, call: Call, authorization: str) -> bytes | None:
        if not (method.public or self._reception.accepts(authorization)):
            raise _WrongKey
        try:
            return await (self._stream(method, call) if method.streams else method.answer(call))
        except Overloaded:
            await self._pacer.wait()
            raise

    async def _stream(self, method: Method, call: Call) -> None:
        if len(self._streams) >= self._registry.settings.max_connections:
            raise Overloaded(f"the server is overloaded: {len(self._streams)} streams are open")
        try:
            async with asyncio.timeout(0 if self._closing else None) as limit:
                self._streams.add(limit)
                await method.answer(call)
        except TimeoutError:
            raise Unavailable("the server is shutting down") from None
        finally:
            self._streams.discard(limit)

    def _ended(self) -> None:
        self.calls -= 1


def _traced(path: str, status: int, headers: dict[str, str], call: Call) -> Traced:
    """As OpenTelemetry's conventions for RPC servers have it."""
    _, service, method = path.split("/")
    code = {200: StatusCode.OK, 499: StatusCode.CANCELLED, **_CODES}[status]
    attributes = {"rpc.system": "grpc", "rpc.service": service, "rpc.method": method}
    return Traced(
        path[1:], {**attributes, "rpc.grpc.status_code": code.value[0]}, headers.items(), call.request
    )


def _refusal(error: Exception, request_id: str) -> tuple[int, str]:
    if isinstance(error, _WrongKey):
        return 401, WRONG_KEY
    if status := status_of(error):
        return status, str(error)[:LONGEST_MESSAGE].encode(errors="replace").decode()
    return 500, report_unforeseen(error, request_id)
