"""One front end's gRPC server, on the same event loop as its HTTP server."""

import asyncio
import logging
import socket
from time import monotonic

import grpc

from convserve.service.front_end.grpc import health, inference, reflection
from convserve.service.front_end.grpc.gateway import Gateway
from convserve.service.front_end.grpc.protocol import HEALTH, INFERENCE, REFLECTION
from convserve.service.front_end.grpc.relay import Relay
from convserve.service.front_end.grpc.uploads import UNREAD_BYTES
from convserve.service.front_end.registry import Registry
from convserve.service.settings import Settings

log = logging.getLogger(__name__)

_SERVICES = {
    INFERENCE: inference.METHODS,
    HEALTH: health.METHODS,
    REFLECTION: reflection.METHODS,
    "grpc.reflection.v1.ServerReflection": reflection.METHODS,  # its messages are the same
}
_QUIET_SECONDS = 1
"""A drain leaves a client that has not closed its connection once nothing has moved for this long."""
_MOST = 2**31 - 1


class GrpcServer:
    """Not thread-safe: make and call it only on the event loop, and only after the fork."""

    def __init__(self, registry: Registry, listener: socket.socket, most_connections: int) -> None:
        self._settings, self._listener = registry.settings, listener
        self._gateway = Gateway(registry, self._hang_up)
        logging.getLogger("grpc._cython.cygrpc").addFilter(_is_news)
        handlers = [
            grpc.method_handlers_generic_handler(
                service,
                {
                    name: self._gateway.handler(f"/{service}/{name}", method)
                    for name, method in methods.items()
                },
            )
            for service, methods in _SERVICES.items()
        ]
        self._server = grpc.aio.server(handlers=handlers, options=list(_options(self._settings).items()))
        self._relay = Relay(self._server.add_insecure_port("127.0.0.1:0"), most_connections)

    async def start(self) -> None:
        await self._server.start()
        self._accepting = await self._relay.listen(self._listener)

    def stop_accepting(self) -> None:
        self._accepting.close()

    def tick(self) -> None:
        self._gateway.tick()

    async def drain(self) -> None:
        """Returns once every call that a client sent before it heard of the drain is answered."""
        relay, deadline = self._relay, monotonic() + self._settings.longest_timeout + _QUIET_SECONDS
        relay.go_away()
        self._gateway.end_streams()
        while monotonic() < deadline and (
            self._gateway.calls
            or relay.unsent
            or (relay.clients and monotonic() - relay.moved_at < _QUIET_SECONDS)
        ):
            await asyncio.sleep(0.01)
        relay.close()
        await self._server.stop(None)

    def _hang_up(self, peer: str) -> None:
        if self._relay.drop(int(peer.rpartition(":")[2])):
            log.warning("closed a gRPC connection whose client did not read a reply in time")


def _is_news(record: logging.LogRecord) -> bool:
    """grpcio logs a traceback for each reply whose client leaves while it is being sent."""
    return not (record.exc_info and type(record.exc_info[1]).__name__ == "ExecuteBatchError")


def _options(settings: Settings) -> dict[str, int]:
    return {
        "grpc.so_reuseport": 0,
        "grpc.max_receive_message_length": min(settings.max_body_bytes, _MOST),
        "grpc.http2.lookahead_bytes": UNREAD_BYTES,
        "grpc.http2.bdp_probe": 0,  # it would widen that window to megabytes
        "grpc.max_concurrent_streams": min(settings.max_connections, _MOST),
        # grpcio would cancel calls that the event loop has yet to take, beyond 1,000 or after 30 s. We answer them.
        "grpc.server_max_unrequested_time_in_server": _MOST,
        "grpc.server.max_pending_requests": _MOST,
        "grpc.server.max_pending_requests_hard_limit": _MOST,
        # A connection that never speaks, is idle, or has a frozen client gives up its place and its replies' room.
        "grpc.server_handshake_timeout_ms": 5_000,
        "grpc.max_connection_idle_ms": 75_000,
        "grpc.keepalive_time_ms": 30_000,
        "grpc.keepalive_timeout_ms": 20_000,
        # By default, a client that pings more often than every five minutes is thrown out.
        "grpc.keepalive_permit_without_calls": 1,
        "grpc.http2.min_ping_interval_without_data_ms": 1_000,
    }
