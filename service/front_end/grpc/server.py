"""One front end's gRPC server, on the same event loop as its HTTP server."""

import asyncio
import logging
import socket
from functools import partial
from time import monotonic

import grpc

from convserve.service.front_end.grpc import health, inference, reflection
from convserve.service.front_end.grpc.gateway import Gateway
from convserve.service.front_end.grpc.protocol import HEALTH, INFERENCE, REFLECTION
from convserve.service.front_end.grpc.relay import Connection, Relay
from convserve.service.front_end.registry import Registry

_SERVICES = {
    INFERENCE: inference.METHODS,
    HEALTH: health.METHODS,
    REFLECTION: reflection.METHODS,
    "grpc.reflection.v1.ServerReflection": reflection.METHODS,  # it has the same messages as v1alpha
}
_BACKLOG = 128
"""asyncio also accepts this many connections at once, which must fit in a front end's spare file descriptors."""
_QUIET_SECONDS = 1
"""A drain stops waiting for idle clients to disconnect once there has been no traffic for this long."""
_UNLIMITED = 2**31 - 1
_OPTIONS = {
    "grpc.so_reuseport": 0,
    # `Call.read` limits a message's size and inflates it, counting the bytes as it goes.
    "grpc.max_receive_message_length": _UNLIMITED,
    "grpc.per_message_decompression": 0,
    # A client may send this much of a call before it is read. Probing would widen that window to megabytes.
    "grpc.http2.lookahead_bytes": 2**18,
    "grpc.http2.bdp_probe": 0,
    # By default grpcio cancels calls that the event loop has yet to take, beyond 1,000 of them or after 30 s.
    "grpc.server_max_unrequested_time_in_server": _UNLIMITED,
    "grpc.server.max_pending_requests": _UNLIMITED,
    "grpc.server.max_pending_requests_hard_limit": _UNLIMITED,
    # Close a connection that never speaks, is idle, or whose client has frozen.
    "grpc.server_handshake_timeout_ms": 5_000,
    "grpc.max_connection_idle_ms": 75_000,
    "grpc.keepalive_time_ms": 30_000,
    "grpc.keepalive_timeout_ms": 20_000,
    # By default grpcio disconnects a client that pings more often than every five minutes.
    "grpc.keepalive_permit_without_calls": 1,
    "grpc.http2.min_ping_interval_without_data_ms": 1_000,
}


class GrpcServer:
    """Not thread-safe: create and call it only on the event loop, and only after the fork."""

    def __init__(self, registry: Registry, listener: socket.socket, max_connections: int) -> None:
        self._settings, self._listener = registry.settings, listener
        logging.getLogger("grpc._cython.cygrpc").addFilter(_is_not_a_disconnect)
        options = _OPTIONS | {"grpc.max_concurrent_streams": min(self._settings.max_connections, _UNLIMITED)}
        self._server = grpc.aio.server(options=list(options.items()))
        self._relay = Relay(self._server.add_insecure_port("127.0.0.1:0"), max_connections)
        self._gateway = Gateway(registry, self._relay)
        for service, methods in _SERVICES.items():
            handlers = {name: self._gateway.handler(f"/{service}/{name}", methods[name]) for name in methods}
            self._server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service, handlers)])

    async def start(self) -> None:
        await self._server.start()
        self._accepting = await asyncio.get_running_loop().create_server(
            partial(Connection, self._relay), sock=self._listener, backlog=_BACKLOG
        )

    def tick(self) -> None:
        self._gateway.uploads.tick()
        self._gateway.replies.tick()

    async def drain(self) -> None:
        """Returns once every call that a client sent before it received the GOAWAY has been answered."""
        relay, deadline = self._relay, monotonic() + self._settings.longest_timeout + _QUIET_SECONDS
        self._accepting.close()
        relay.go_away()
        self._gateway.end_streaming_calls()
        while (connections := relay.connections.values()) and monotonic() < deadline:
            if monotonic() - relay.last_active > _QUIET_SECONDS and not any(one.busy for one in connections):
                break
            await asyncio.sleep(0.01)
        for connection in connections:
            connection.transport.abort()
        await self._server.stop(None)


def _is_not_a_disconnect(record: logging.LogRecord) -> bool:
    """Filters out the traceback that grpcio logs when a client leaves while its reply is being sent."""
    return not (record.exc_info and type(record.exc_info[1]).__name__ == "ExecuteBatchError")
