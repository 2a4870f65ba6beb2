"""A decoder's main loop: it receives a pickled function, calls it, and replies with the outcome and its own usage."""

import io
import mmap
import multiprocessing
import os
import pickle
import signal
import socket
import struct
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

from convserve.service.decoder import decoding
from convserve.service.shared.channel import portable

HEADER = struct.Struct("<Q")
"""The length of the pickle that follows."""
SOCKET_BUFFER_BYTES = 1 << 20
HAS_PROC = Path("/proc/self/statm").exists()
_TICKS_PER_SECOND = 100


class Usage(NamedTuple):
    memory: int
    """Resident bytes, without mapped files. Zero where there is no /proc."""
    seconds: float
    """CPU time over all threads. Wall-clock time where there is no /proc."""


def usage_of(pid: int) -> Usage:
    if not HAS_PROC:
        return Usage(0, time.monotonic())
    resident, shared = map(int, _read(f"/proc/{pid}/statm").split()[1:3])
    user, system = map(int, _read(f"/proc/{pid}/stat").rpartition(b")")[2].split()[11:13])
    return Usage((resident - shared) * mmap.PAGESIZE, (user + system) / _TICKS_PER_SECOND)


def serialize(message: object) -> list[bytes]:
    """The buffers to send: one for a small message, and several for a large one, whose bytes are not copied."""
    parts: list[Any] = []
    pickle.dump(message, SimpleNamespace(write=parts.append), pickle.HIGHEST_PROTOCOL)
    parts = [pickle.PickleBuffer(part).raw() for part in parts]
    length = sum(map(len, parts))
    parts.insert(0, HEADER.pack(length))
    return parts if length > SOCKET_BUFFER_BYTES else [b"".join(parts)]


def serve(connection: socket.socket) -> None:
    """Sends one byte to say that it is ready, and then answers calls until the front end goes away."""

    def reply(outcome: object) -> None:
        for part in serialize((outcome, usage_of(os.getpid()))):
            connection.sendall(part)

    with suppress(ConnectionError, EOFError, pickle.UnpicklingError), connection.makefile("rb") as calls:
        connection.sendall(b"!")
        while calls.read(HEADER.size):
            reply(_outcome(pickle.load(calls)))  # no variable, so an idle decoder holds no file


def serve_spawned(connection: socket.socket) -> None:
    """The entry point of a decoder that has no fork server to prepare it, or to take it along when it dies."""

    def exit_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
        os._exit(0)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=exit_with_parent, daemon=True).start()
    decoding.warm_up()
    serve(connection)


def _read(path: str) -> bytes:
    with io.FileIO(path) as file:  # cheaper than pathlib, and this runs for every call
        return file.read()


def _outcome(function: Callable[[], object]) -> object:
    try:
        return function()
    except Exception as error:
        return portable(error)
