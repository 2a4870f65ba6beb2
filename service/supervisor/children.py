"""Starts the server's parts: as forked processes on Linux, and elsewhere as threads.

A fork starts in milliseconds and shares the imported modules' memory. It is safe because the supervisor starts no
thread and never touches a GPU. A child leaves as soon as its socket to the supervisor closes, however that comes about.
"""

import asyncio
import ctypes
import multiprocessing
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Protocol, TypeVar
from weakref import WeakSet

from convserve.service.shared.rpc import Peer

CAN_FORK = sys.platform == "linux"  # macOS has the call, but its system libraries crash after it
_PR_SET_PDEATHSIG = 1
Result = TypeVar("Result")
_sockets: WeakSet[socket.socket] = WeakSet()


class Part(Protocol):
    @property
    def sockets(self) -> Collection[socket.socket]:
        """Those that are the part's to use."""

    async def run(self, control: socket.socket, orphaned: Callable[[], object]) -> None:
        """Works until told to stop. Calls `orphaned` at once if `control`, its socket to the supervisor, closes."""


def private(end: socket.socket) -> socket.socket:
    """Keeps a socket from every child but the one that it is for, so that closing it is noticed."""
    _sockets.add(end)
    return end


def socket_pair() -> tuple[socket.socket, socket.socket]:
    one, other = socket.socketpair()
    return private(one), private(other)


def aside(function: Callable[[], Result]) -> Result:
    """Calls a function in a process of its own, for one after which this process could no longer fork."""
    context = multiprocessing.get_context("fork")  # not a pool, whose locks would need /dev/shm
    results, sender = context.Pipe(duplex=False)
    process = context.Process(target=lambda: sender.send(function()))
    with results:
        with sender:
            process.start()
        process.join()
        if process.exitcode:
            raise RuntimeError(f"{function.__name__} has ended its process with status {process.exitcode}")
        result: Result = results.recv()
        return result


class Child:
    """A running part, as the supervisor sees it. `handler` has the methods that the part may call."""

    def __init__(self, name: str, part: Part, handler: object, fork: bool) -> None:
        self.part = part
        ours, theirs = socket_pair()
        self.peer = Peer(ours, handler)
        self._process = None
        if fork:
            self._process = multiprocessing.get_context("fork").Process(None, _forked, name, (part, theirs))
            self._process.start()
            theirs.close()
        else:
            main = part.run(theirs, lambda: None)
            threading.Thread(target=asyncio.run, name=name, args=(main,), daemon=True).start()
        self.pid = (self._process.pid if self._process else None) or os.getpid()

    async def ended(self) -> int:
        """Waits for the part to end, and returns its exit status: negative for a signal."""
        await self.peer.gone.wait()
        while self._process and self._process.exitcode is None:
            await asyncio.sleep(0.005)
        return (self._process.exitcode or 0) if self._process else 0

    def kill(self) -> None:
        if self._process:
            self._process.kill()
        self.peer.close()


async def reap_orphans() -> None:
    """Runs until cancelled. As a container's process 1, the supervisor inherits a dead front end's decoders."""
    while True:
        with suppress(ChildProcessError):
            while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                multiprocessing.active_children()  # reaps it first if it is a part, and keeps its status
                os.waitpid(ended.si_pid, os.WNOHANG)
        await asyncio.sleep(1)


def bind_to_parent() -> None:
    """Has Linux kill this process when the thread that forked it ends. A hung one would not see a socket close."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _forked(part: Part, control: socket.socket) -> None:
    bind_to_parent()
    for number in (signal.SIGINT, signal.SIGTERM):  # a terminal and systemd signal the whole group
        signal.signal(number, signal.SIG_IGN)
    for end in set(_sockets) - {control, *part.sockets}:
        end.close()
    asyncio.run(part.run(control, lambda: os._exit(0)))
