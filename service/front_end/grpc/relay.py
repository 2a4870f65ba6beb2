"""Carries connections between the server's gRPC port and grpcio, which listens on a private loopback port.

The relay does three things that grpcio cannot:

- It drains. Once grpcio is told to stop, it fails the calls that are still on the network with CANCELLED, which no
  client retries. So the relay sends HTTP/2's GOAWAY itself, while grpcio goes on serving.
- It accepts from the supervisor's listener, where connections wait while a front end is being replaced.
- It counts each call's bytes as they pass, whereas grpcio reports only whole messages. It adds a header to each call,
  by which the call's handler finds its `Stream`.

Everything here runs on the event loop.
"""

import asyncio
import fcntl
import secrets
import sys
import termios
from collections.abc import Callable
from contextlib import suppress
from time import monotonic
from typing import cast

from convserve.service.front_end.grpc import frames
from convserve.service.front_end.grpc.frames import CONTINUATION, DATA, END_HEADERS, END_STREAM, HEADERS

STREAM_HEADER = "convserve-stream"
HEAD_BYTES = 1024
_LINGER_SECONDS = 5
"""How long a client has to read the rest of what grpcio sent, once grpcio has closed the connection."""


class Relay:
    def __init__(self, grpcio_port: int, max_connections: int) -> None:
        self.grpcio_port, self.max_connections = grpcio_port, max_connections
        self.connections: dict[str, Connection] = {}
        """By a secret token, so that no client can name a stream in a header of its own."""
        self.closing_since: float | None = None
        self.last_active = 0.0
        self.newest_stream: Stream | None = None

    def find_stream(self, header: str) -> "Stream | None":
        """The stream that a call's `STREAM_HEADER` names, or None if it has closed."""
        token, _, stream_id = header.partition(" ")
        connection = self.connections.get(token)
        return connection.streams.get(int(stream_id)) if connection else None

    def go_away(self) -> None:
        """Tells every client to make its next calls on a new connection."""
        self.closing_since = self.last_active = monotonic()
        for connection in self.connections.values():
            connection.transport.write(connection.pending_goaway())


class Stream:
    """One call's traffic."""

    unread = 0
    """The bytes that it has received, less those that its handler has read."""
    head = b""
    """The first `HEAD_BYTES` that it has received."""
    request_ended = False
    on_data: Callable[[], object] | None = None
    _own_progress = 0

    def __init__(self, connection: "Connection") -> None:
        self.connection = connection
        self._opened_at = self._moved_at = self._checked_at = connection.moved

    def count(self, size: int) -> None:
        self._own_progress += size
        self.connection.moved += size
        self._moved_at, self.connection.last_moving_opened_at = self.connection.moved, self._opened_at

    def progress(self) -> int:
        """The bytes of progress since the previous call, for the slow-client policy.

        The streams of a connection take turns, and on a slow link a turn can be minutes away. So a stream that is
        waiting for its turn is credited with an equal share of the connection's traffic. It has missed its turn once
        data flows for a stream that was opened after its own last byte.
        """
        connection, own = self.connection, self._own_progress
        share = (connection.moved - self._checked_at) // max(len(connection.streams), 1)
        self._own_progress, self._checked_at = 0, connection.moved
        return max(own, share) if connection.last_moving_opened_at <= self._moved_at else own


class _Socket(asyncio.Protocol):
    """One of a connection's two sockets. It is read only as fast as its peer can be written to."""

    transport: asyncio.Transport
    peer: "_Socket"

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def pause_writing(self) -> None:
        self.peer.transport.pause_reading()

    def resume_writing(self) -> None:
        self.peer.transport.resume_reading()


class _Upstream(_Socket):
    """The socket to grpcio."""

    def __init__(self, client: "Connection") -> None:
        self.peer: Connection = client

    def data_received(self, data: bytes) -> None:
        self.peer.send(data)

    def connection_lost(self, error: Exception | None) -> None:
        self.peer.transport.close()
        asyncio.get_running_loop().call_later(_LINGER_SECONDS, self._stop_lingering)

    def _stop_lingering(self) -> None:
        if self.peer.transport.get_write_buffer_size():
            self.peer.transport.abort()


class Connection(_Socket):
    """The socket to a client."""

    moved = 0
    """The bytes of messages that it has carried in both directions. Its streams also use this as their clock."""
    last_moving_opened_at = 0
    """By that clock, when the stream that most recently carried data was opened."""
    _newest_stream_id = 0
    _sent_goaway = False

    def __init__(self, relay: Relay) -> None:
        self.relay, self._token, self._lost = relay, secrets.token_hex(8), asyncio.Event()
        self.peer = _Upstream(self)
        self.streams: dict[int, Stream] = {}
        self._from_client, self._from_grpcio = frames.FrameParser(frames.PREFACE_BYTES), frames.FrameParser()

    @property
    def busy(self) -> bool:
        """Whether a call is open, or the client has yet to receive some of a reply.

        Bytes in the kernel count, as it drops them if the socket is closed and the client then sends anything.
        """
        in_kernel = bytes(4)
        with suppress(OSError):  # only Linux reports it
            in_kernel = fcntl.ioctl(self.transport.get_extra_info("socket"), termios.TIOCOUTQ, in_kernel)
        unsent = self.transport.get_write_buffer_size() + int.from_bytes(in_kernel, sys.byteorder)
        return bool(self.streams) or unsent > len(frames.GOAWAY)  # a vanished client never takes the GOAWAY

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        if self.relay.closing_since or len(self.relay.connections) >= self.relay.max_connections:
            self.transport.abort()  # no call is lost, as gRPC clients wait for the server's first frame
            return
        self.relay.connections[self._token] = self
        self.transport.pause_reading()
        self._task = asyncio.create_task(self._hold_upstream())

    async def _hold_upstream(self) -> None:
        """Keeps a socket to grpcio open for as long as the client's is."""
        loop = asyncio.get_running_loop()
        try:
            await loop.create_connection(lambda: self.peer, "127.0.0.1", self.relay.grpcio_port)
            self.transport.resume_reading()
            await self._lost.wait()
            self.peer.transport.abort()
        except OSError:
            self.transport.abort()

    def connection_lost(self, error: Exception | None) -> None:
        self.relay.connections.pop(self._token, None)
        self._lost.set()

    def data_received(self, data: bytes) -> None:
        self.relay.last_active = monotonic()
        frame, forwarded = self._from_client, list[bytes]()
        for header, payload in frame.feed(data):
            ends_headers = frame.type in (HEADERS, CONTINUATION) and frame.flags & END_HEADERS
            if ends_headers and frame.stream_id > self._newest_stream_id:
                if header:  # our header will end the block instead
                    header = header[:4] + bytes([frame.flags & ~END_HEADERS]) + header[5:]
                if not frame.missing:
                    payload += self._open_stream(frame.stream_id)
            elif frame.type == DATA and (stream := self.streams.get(frame.stream_id)):
                stream.count(len(payload))
                stream.unread += len(payload)
                stream.head += payload[: HEAD_BYTES - len(stream.head)]
                stream.request_ended = bool(frame.flags & END_STREAM) and not frame.missing
                if stream.on_data:
                    stream.on_data()
            elif frame.type == frames.RST_STREAM:
                self.streams.pop(frame.stream_id, None)
            forwarded += header, payload
        self.peer.transport.write(b"".join(forwarded))

    def _open_stream(self, stream_id: int) -> bytes:
        """Returns the frame that names the stream to its handler."""
        self._newest_stream_id = stream_id
        self.streams[stream_id] = self.relay.newest_stream = Stream(self)
        return frames.continuation(stream_id, STREAM_HEADER, f"{self._token} {stream_id}")

    def send(self, data: bytes) -> None:
        """Forwards what grpcio has sent."""
        self.relay.last_active = monotonic()
        frame, forwarded = self._from_grpcio, list[bytes]()
        for header, payload in frame.feed(data):
            if frame.type == DATA and (stream := self.streams.get(frame.stream_id)):
                stream.count(len(payload))
            elif frame.type == frames.RST_STREAM or (frame.type == HEADERS and frame.flags & END_STREAM):
                self.streams.pop(frame.stream_id, None)
            forwarded += header, payload, self.pending_goaway()
        self.transport.write(b"".join(forwarded))

    def pending_goaway(self) -> bytes:
        """The GOAWAY frame if it is due and may be sent at this point, and otherwise nothing."""
        if not self.relay.closing_since or self._sent_goaway or not self._from_grpcio.at_boundary:
            return b""
        self._sent_goaway = True
        return frames.GOAWAY
