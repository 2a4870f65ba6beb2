"""Carries connections between the server's gRPC port and grpcio, which listens on a private one.

grpcio cannot drain. From the moment that it is told to stop, it fails the calls that are on their way with CANCELLED,
which no client retries. So the relay sends HTTP/2's GOAWAY itself, while grpcio still serves. It also lets gRPC use the
supervisor's listeners, in which connections wait while a front end is being replaced.
"""

import asyncio
import fcntl
import socket
import sys
import termios
from contextlib import suppress
from time import monotonic
from typing import cast

_BACKLOG = 128
"""asyncio also accepts this many at once, which must fit in the descriptors that a front end keeps spare."""
_HEADER_BYTES = 9
"""Of a frame: three of length, the type, the flags, and four for the stream."""
_HEADERS, _CONTINUATION, _END_HEADERS = 0x1, 0x9, 0x4
GOAWAY = bytes.fromhex("000008 07 00 00000000 7fffffff 00000000")
"""Open no more streams; there is no error, and all that you have opened will be answered (RFC 9113, 6.8)."""


class Frames:
    """Follows the frames that a server sends, to put a GOAWAY between two of them."""

    def __init__(self) -> None:
        self._header, self._left = b"", 0
        self._may_follow = False  # not before the first frame, nor within a block of headers
        self._pending = False

    def go_away(self) -> bytes:
        """The GOAWAY if it can be sent now, and otherwise nothing: `forward` then adds it as soon as it can."""
        self._pending = not (self._may_follow and not self._header and not self._left)
        return b"" if self._pending else GOAWAY

    def forward(self, data: bytes) -> bytes:
        at = 0
        while at < len(data):
            if self._left:
                step = min(self._left, len(data) - at)
                self._left -= step
            else:
                step = min(_HEADER_BYTES - len(self._header), len(data) - at)
                self._header += data[at : at + step]
                if len(self._header) == _HEADER_BYTES:
                    kind, flags = self._header[3:5]
                    self._may_follow = kind not in (_HEADERS, _CONTINUATION) or bool(flags & _END_HEADERS)
                    self._header, self._left = b"", int.from_bytes(self._header[:3])
            at += step
            if self._pending and self.go_away():
                return data[:at] + GOAWAY + self.forward(data[at:])
        return data


class Relay:
    """Not thread-safe: call it only from the event loop."""

    def __init__(self, port: int, most_clients: int) -> None:
        self.port, self.most_clients = port, most_clients
        self.clients: set[_Client] = set()
        self.leaving = False
        self.moved_at = 0.0
        """When it last carried anything."""

    async def listen(self, listener: socket.socket) -> asyncio.Server:
        return await asyncio.get_running_loop().create_server(
            lambda: _Client(self), sock=listener, backlog=_BACKLOG
        )

    @property
    def unsent(self) -> bool:
        """Whether a client has yet to take some of a reply. One that has vanished never takes even the GOAWAY."""
        return any(_unsent_bytes(client.transport) > len(GOAWAY) for client in self.clients)

    def go_away(self) -> None:
        """Tells every client to make its next calls on a new connection."""
        self.leaving, self.moved_at = True, monotonic()
        for client in self.clients:
            client.transport.write(client.frames.go_away())

    def drop(self, port: int) -> bool:
        """Closes the connection that reaches grpcio from this port. Returns whether there was one."""
        for client in self.clients:
            if client.other and client.other.transport.get_extra_info("sockname")[1] == port:
                client.transport.abort()
                return True
        return False

    def close(self) -> None:
        for client in list(self.clients):
            client.transport.abort()


def _unsent_bytes(transport: asyncio.Transport) -> int:
    """With those in the kernel, which drops them if the socket is closed and its peer sends anything more."""
    queued = bytes(4)
    with suppress(OSError):  # only Linux tells
        queued = fcntl.ioctl(transport.get_extra_info("socket"), termios.TIOCOUTQ, queued)
    return transport.get_write_buffer_size() + int.from_bytes(queued, sys.byteorder)


class _End(asyncio.Protocol):
    """One of a connection's two sockets. It is read only as fast as the other can be written."""

    transport: asyncio.Transport
    other: "_End | None" = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def pause_writing(self) -> None:
        if self.other:
            self.other.transport.pause_reading()

    def resume_writing(self) -> None:
        if self.other:
            self.other.transport.resume_reading()


class _Client(_End):
    def __init__(self, relay: Relay) -> None:
        self.relay, self.frames = relay, Frames()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        if self.relay.leaving or len(self.relay.clients) >= self.relay.most_clients:
            self.transport.abort()  # before any call is sent, as gRPC's clients wait for the server's first frame
            return
        self.relay.clients.add(self)
        self.transport.pause_reading()
        self._connecting = asyncio.create_task(self._connect())

    async def _connect(self) -> None:
        try:
            loop = asyncio.get_running_loop()
            await loop.create_connection(lambda: _Server(self), "127.0.0.1", self.relay.port)
        except OSError:
            self.transport.abort()

    def data_received(self, data: bytes) -> None:
        self.relay.moved_at = monotonic()
        if self.other:
            self.other.transport.write(data)

    def connection_lost(self, error: Exception | None) -> None:
        self.relay.clients.discard(self)
        if self.other:
            self.other.transport.abort()
            self.other = None


class _Server(_End):
    _LINGER_SECONDS = 5
    """How long a client has to read what is left, once grpcio has closed."""

    def __init__(self, client: _Client) -> None:
        self.other = self._client = client

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        if self._client.transport.is_closing():
            self.transport.abort()
        else:
            self._client.other = self
            self._client.transport.resume_reading()

    def data_received(self, data: bytes) -> None:
        self._client.relay.moved_at = monotonic()
        self._client.transport.write(self._client.frames.forward(data))

    def connection_lost(self, error: Exception | None) -> None:
        self._client.other = None
        self._client.transport.close()
        if self._client.transport.get_write_buffer_size():
            asyncio.get_running_loop().call_later(self._LINGER_SECONDS, self._client.transport.abort)
