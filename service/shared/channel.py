"""Messages between two of the server's processes, over a socket pair that nothing else can reach."""

import asyncio
import pickle
import selectors
import socket
import struct
import threading
import traceback
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

_LENGTH = struct.Struct("<Q")
_READ_BYTES = 2**18


class Channel:
    """One end of the pair. Any thread may `send`, and never waits, so a stalled process holds up no other."""

    def __init__(self, end: socket.socket) -> None:
        end.setblocking(False)
        self.socket = end
        self.closed = False
        self.unfinished = bytearray()
        """The part of a message that has arrived so far."""
        self._sending = threading.Lock()
        self._backlog: deque[memoryview] = deque()
        self._transport: asyncio.BaseTransport | None = None

    def send(self, *messages: NamedTuple) -> None:
        """Sends them in one write. They are dropped if the other end is gone, which this end's reader notices."""
        # A class and its fields pickle several times as fast as an instance does.
        data = pickle.dumps([(type(each), tuple(each)) for each in messages], pickle.HIGHEST_PROTOCOL)
        data = _LENGTH.pack(len(data)) + data
        with self._sending:
            if self._backlog:
                self._backlog.append(memoryview(data))
            elif (sent := self._write(data)) < len(data):
                self._backlog.append(memoryview(data)[sent:])
                threading.Thread(target=self._write_backlog, name="send", daemon=True).start()

    def receive(self) -> list[Any]:
        """The messages that have arrived. Raises EOFError once the other end is gone."""
        try:
            data = self.socket.recv(_READ_BYTES)
        except BlockingIOError:
            return []
        except OSError:
            data = b""
        if not data:
            raise EOFError
        return self._messages(data)

    async def listen(self, on_message: Callable[[Any], object], on_close: Callable[[], object]) -> None:
        """From now on, the event loop reads the socket and calls back, in place of `receive`."""
        channel = self

        class Receiver(asyncio.Protocol):
            def data_received(self, data: bytes) -> None:
                for message in channel._messages(data):
                    on_message(message)

            def connection_lost(self, exc: Exception | None) -> None:
                with channel._sending:  # the loop closes the socket next
                    channel.closed = True
                on_close()

        self._transport, _ = await asyncio.get_running_loop().create_connection(Receiver, sock=self.socket)

    def close(self) -> None:
        with self._sending:
            self.closed = True
            (self._transport or self.socket).close()

    def _messages(self, data: bytes) -> list[Any]:
        buffer, start, messages = self.unfinished, 0, list[Any]()
        buffer += data
        while (body := start + _LENGTH.size) <= len(buffer):
            end = body + _LENGTH.unpack_from(buffer, start)[0]
            if end > len(buffer):
                break
            messages.extend(tuple.__new__(*each) for each in pickle.loads(buffer[body:end]))
            start = end
        del buffer[:start]
        return messages

    def _write(self, data: bytes | memoryview) -> int:
        """Writes what the socket takes now, and returns how many bytes that was. A closed one takes them all."""
        try:
            return len(data) if self.closed else self.socket.send(data)
        except BlockingIOError:
            return 0
        except OSError:
            return len(data)

    def _write_backlog(self) -> None:
        with selectors.DefaultSelector() as selector:
            with suppress(ValueError, OSError):  # the channel has been closed, so the backlog is dropped
                selector.register(self.socket, selectors.EVENT_WRITE)
            while True:
                with self._sending:
                    while self._backlog and (sent := self._write(self._backlog[0])):
                        if rest := self._backlog.popleft()[sent:]:
                            self._backlog.appendleft(rest)
                    if not self._backlog:
                        return
                with suppress(OSError):
                    selector.select(1)


def portable(error: Exception) -> Exception:
    """A copy of an error that another process can raise. Its traceback goes along as a note."""
    try:
        copy: Exception = pickle.loads(pickle.dumps(error))
    except Exception:  # many libraries' errors cannot be pickled
        copy = RuntimeError(str(error))
    copy.add_note("".join(traceback.format_exception(error)).rstrip())
    return copy
