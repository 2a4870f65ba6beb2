"""Calls functions in other processes, which are killed when a call takes too much or is no longer wanted.

The caller's thread watches what the process really uses. A limit set in the kernel would count memory that is reserved
and never touched, and libraries report a refused allocation as a damaged file. This bounds cost, not privilege.
"""

import mmap
import pickle
import socket
import struct
from collections.abc import Callable
from contextlib import suppress
from math import inf
from pathlib import Path
from time import monotonic
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeVar

from convserve.service.decoder.nursery import ANSWER_SECONDS, Nursery
from convserve.service.shared.channel import portable

Result = TypeVar("Result")

_WATCH_SECONDS = 0.005
MOST_KEPT_BYTES = 48 << 20
"""A process that holds more than this between calls is replaced. What it holds counts against its next call."""
_BUFFER_BYTES = 1 << 20
_LENGTH = struct.Struct("<Q")
_HAS_PROC = Path("/proc/self/statm").exists()
_TICKS_A_SECOND = 100
"""The unit of times in /proc."""


class Usage(NamedTuple):
    memory: int
    """In bytes, resident and not a file's. Known only on Linux."""
    seconds: float
    """Of processor time over all threads; where that is unknown, of the clock."""


class Stopped(Exception):
    """A call was cut short, and its process is gone. The message completes "the call ..."."""


class OverLimit(Stopped):
    """The call took more memory or time than it was allowed."""


class OverMemory(OverLimit):
    """The call took more memory than it was allowed."""


class Lost(Stopped):
    """The call is not to blame: its process was killed from outside, or could not be watched."""


class _Garbled(ConnectionError):
    """What a process sent is no message."""


class NoProcess(Exception):
    """The system could not start a process for the call."""


class Sandbox:
    """Thread-safe. It keeps as many processes as there have been calls at once. Each begins with `warm_up` done."""

    def __init__(self, warm_up: Callable[[], object]) -> None:
        self._nursery = Nursery(warm_up, _answer_calls)
        self._idle: list[_Process] = []

    def warm_up(self) -> None:
        """Blocks until a process is ready, so that the first call need not wait for one."""
        with suppress(NoProcess):  # the first call tries again
            self._idle.append(self._take())

    def call(
        self,
        function: Callable[[], Result],
        limit: Usage,
        wanted: Callable[[], bool],
        on_spent: Callable[[float], object],
    ) -> Result:
        """The result of a function that pickles. Raises what it raises, Stopped or NoProcess.

        `wanted` is asked all along whether to go on, and `on_spent` is told the seconds that the call took.
        """
        process = self._take()
        try:
            outcome: Result | Exception = process.call(function, limit, wanted)
        except BaseException:
            process.end()
            raise
        finally:
            on_spent(process.used.seconds)
        if process.used.memory > MOST_KEPT_BYTES:
            process.end()
        else:
            self._idle.append(process)
        if not isinstance(outcome, Exception):
            return outcome
        try:
            raise outcome
        finally:
            del outcome  # its traceback leads back here: a cycle that would keep the arguments in memory

    def _take(self) -> "_Process":
        with suppress(IndexError):
            while not (process := self._idle.pop()).is_alive():
                process.end()
            return process
        try:
            return _Process(self._nursery)
        except OSError as error:
            raise NoProcess(str(error)) from None


class _Process:
    def __init__(self, nursery: Nursery) -> None:
        self._socket, theirs = socket.socketpair()
        try:
            with theirs:
                for end in (self._socket, theirs):  # so that a photo crosses in one piece
                    end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)
                self._started = nursery.start(theirs)
        except OSError:
            self._socket.close()
            raise
        try:
            self._socket.settimeout(ANSWER_SECONDS)
            self._idle_usage = Usage(*_receive(self._socket))
        except OSError:
            self.end()
            raise
        self._socket.setblocking(False)
        self.used = Usage(0, 0)
        """The memory gained since the process began, and the seconds of its latest call."""

    def is_alive(self) -> bool:
        """Only between calls, when nothing but its end can be read."""
        try:
            self._socket.recv(1)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def call(self, function: Callable[[], object], limit: Usage, wanted: Callable[[], bool]) -> Any:
        """The function's result or exception."""
        if not _HAS_PROC:
            self._idle_usage = _usage(self._started.pid)  # the clock has run on meanwhile
        self.used = Usage(0, 0)

        def watch() -> None:
            self._note(_usage(self._started.pid))
            if self.used.memory > limit.memory:
                raise OverMemory(f"takes over {limit.memory >> 20:,} MB of memory")
            if self.used.seconds > limit.seconds:
                raise OverLimit(f"takes over {limit.seconds:g} s")
            if not wanted():
                raise Stopped("is no longer wanted")

        self._socket.settimeout(_WATCH_SECONDS)
        try:
            _send(self._socket, function, watch)
            outcome, usage = _receive(self._socket, watch, limit.memory if _HAS_PROC else inf)
        except OSError as error:
            if self.end() or isinstance(error, _Garbled):
                raise Stopped("crashes its process") from None
            raise Lost("has lost its process") from None
        if isinstance(outcome, MemoryError):
            raise OverMemory("takes more memory than there is")
        self._socket.setblocking(False)
        self._note(Usage(*usage))
        self._idle_usage = Usage(self._idle_usage.memory, usage[1])
        return outcome

    def end(self) -> bool:
        """Whether it had crashed. Only the first call acts, since the pid may then be another's."""
        if self._socket.fileno() < 0:
            return False
        with self._socket:
            return self._started.end()

    def _note(self, now: Usage) -> None:
        self.used = Usage(now.memory - self._idle_usage.memory, now.seconds - self._idle_usage.seconds)


def _usage(pid: int | str) -> Usage:
    if not _HAS_PROC:
        return Usage(0, monotonic())
    _, resident, shared, *_ = map(int, Path(f"/proc/{pid}/statm").read_bytes().split())
    user, system = map(int, Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[11:13])
    return Usage((resident - shared) * mmap.PAGESIZE, (user + system) / _TICKS_A_SECOND)


def _answer_calls(end: socket.socket) -> None:
    end.setblocking(True)
    with suppress(ConnectionError):
        _send(end, tuple(_usage("self")))
        while True:
            _send(end, (_outcome(_receive(end)), tuple(_usage("self"))))


def _outcome(function: Callable[[], object]) -> object:
    try:
        return function()
    except Exception as error:
        return portable(error)


def _send(end: socket.socket, message: object, watch: Callable[[], object] | None = None) -> None:
    parts: list[bytes] = []
    pickle.dump(
        message, SimpleNamespace(write=parts.append), pickle.HIGHEST_PROTOCOL
    )  # long bytes go uncopied
    length = sum(memoryview(part).nbytes for part in parts)
    parts.insert(0, _LENGTH.pack(length))
    for part in parts if length > _BUFFER_BYTES else [b"".join(parts)]:
        _move(end.send, memoryview(part).cast("B"), watch)


def _receive(end: socket.socket, watch: Callable[[], object] | None = None, most_bytes: float = inf) -> Any:
    _move(end.recv_into, memoryview(header := bytearray(_LENGTH.size)), watch)
    (length,) = _LENGTH.unpack(header)
    if length > most_bytes:
        raise OverMemory(f"takes over {int(most_bytes) >> 20:,} MB of memory")
    _move(end.recv_into, memoryview(data := bytearray(length)), watch)
    try:
        return pickle.loads(data)
    except (pickle.UnpicklingError, EOFError) as error:
        raise _Garbled from error


def _move(step: Callable[[memoryview], int], rest: memoryview, watch: Callable[[], object] | None) -> None:
    """Sends or fills a whole buffer, and calls `watch` whenever the socket's timeout passes."""
    while rest:
        try:
            moved = step(rest)
        except TimeoutError:
            if watch is None:
                raise
        else:
            if not moved:
                raise ConnectionResetError("the other process has ended")
            rest = rest[moved:]
            continue
        watch()
