"""Starts the front ends and the engines, and notices when one fails. On Linux they are processes, elsewhere threads.

A fork starts in milliseconds, and shares the memory of the imported modules. It is safe because the supervisor
starts no thread and never touches a GPU.
"""

import asyncio
import logging
import multiprocessing
import os
import signal
import socket
import threading
from collections.abc import Awaitable, Callable, Collection, Iterable
from contextlib import suppress
from typing import IO, Generic, Protocol, TypeVar
from weakref import WeakSet

from convserve.service.shared.memory import inherited_memory
from convserve.service.shared.processes import Handover, bind_to_parent
from convserve.service.shared.rpc import ProcessGone, Rpc

log = logging.getLogger(__name__)

_POLL_SECONDS = 2


class ChildMain(Protocol):
    """What a child runs."""

    async def run(self, control: socket.socket, handover: Handover) -> None:
        """Answers the supervisor's calls on `control`, until that closes."""

    async def heartbeat(self) -> str | None:
        """Returns within three seconds: None if all is well, or else why the child must be replaced."""


P = TypeVar("P", bound=ChildMain)
File = TypeVar("File", socket.socket, IO[bytes])
_private_files: WeakSet[socket.socket | IO[bytes]] = WeakSet()


def private(file: File) -> File:
    """Marks a socket or file to be closed in every forked child, except the child that it is passed to."""
    _private_files.add(file)
    return file


class Child(Generic[P]):
    """A front end or an engine, as the supervisor sees it. The child may call the methods of `handler`."""

    def __init__(
        self,
        name: str,
        program: P,
        files: Collection[object],
        handler: object,
        fork: bool,
        max_silence: float,
    ) -> None:
        self.program = program
        self.max_silence = max_silence
        """The seconds for which it may leave a heartbeat unanswered."""
        ours, theirs = map(private, socket.socketpair())
        self.rpc = Rpc[P](ours, handler)
        self.remote = self.rpc.remote
        self._process = None
        if fork:
            self._sender, receiver = map(private, socket.socketpair())
            self.handover = Handover((self._sender, receiver))
            arguments = program, theirs, self.handover, {theirs, receiver, *files}
            self._process = multiprocessing.get_context("fork").Process(None, _run_forked, name, arguments)
            with theirs, receiver:
                self._process.start()
        else:
            self.handover = Handover(None)
            main = program.run(theirs, self.handover)
            threading.Thread(target=asyncio.run, name=name, args=(main,), daemon=True).start()
        self.pid = (self._process.pid if self._process else None) or os.getpid()
        self.failure = asyncio.create_task(self._watch())
        """Gives the reason, once the child has died, fallen silent or reported a fault, and has been killed."""

    async def exit_status(self) -> int:
        """Waits for the child to end. The status is negative if a signal ended it."""
        await self.rpc.closed.wait()
        while self._process and self._process.exitcode is None:
            await asyncio.sleep(0.005)
        return (self._process.exitcode or 0) if self._process else 0

    def kill(self) -> None:
        if self._process:
            self._process.kill()
            self._sender.close()
        self.rpc.channel.close()

    async def _watch(self) -> str:
        await self.rpc.listen()
        try:
            while not (reason := await self._heartbeat()):
                pass
        except ProcessGone:
            reason = f"it has ended with status {await self.exit_status()}"
        self.kill()
        return reason

    async def _heartbeat(self) -> str | None:
        beat, waited = asyncio.ensure_future(self.remote.heartbeat()), 0.0
        try:
            # Counting polls leaves out any time for which the whole server was suspended.
            while not (await asyncio.wait([beat], timeout=_POLL_SECONDS))[0]:
                waited += _POLL_SECONDS
                if waited > self.max_silence:
                    return f"it has been silent for over {self.max_silence:g} s"
            return beat.result()
        finally:
            beat.cancel()


def call_all(calls: Iterable[Awaitable[object]]) -> Awaitable[object]:
    """Makes calls to several children now. Errors are logged, except that of a child that has died."""

    def log_errors(outcomes: asyncio.Future[list[object]]) -> None:
        for outcome in () if outcomes.cancelled() or outcomes.exception() else outcomes.result():
            if isinstance(outcome, Exception) and not isinstance(outcome, ProcessGone):
                log.error("a call to one of the server's processes has failed", exc_info=outcome)

    outcomes = asyncio.gather(*calls, return_exceptions=True)
    outcomes.add_done_callback(log_errors)
    return outcomes


def call_in_fork(function: Callable[[], int]) -> int:
    """Calls a function in a child process. Use it for one that would make forking unsafe, as starting CUDA does."""
    result = inherited_memory(8).cast("q")  # not a pool, whose locks would need /dev/shm
    process = multiprocessing.get_context("fork").Process(target=lambda: result.__setitem__(0, function()))
    process.start()
    process.join()
    if process.exitcode:
        raise RuntimeError(f"{function.__name__} has ended its process with status {process.exitcode}")
    return result[0]


async def reap_orphans() -> None:
    """Runs until cancelled. As a container's process 1, the supervisor inherits a dead front end's decoders."""
    while True:
        with suppress(ChildProcessError):
            while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                multiprocessing.active_children()  # reaps it first if it is a child of ours, and keeps its status
                os.waitpid(ended.si_pid, os.WNOHANG)
        await asyncio.sleep(1)


def _run_forked(program: ChildMain, control: socket.socket, handover: Handover, kept: set[object]) -> None:
    bind_to_parent()
    for number in (signal.SIGINT, signal.SIGTERM):  # a terminal and systemd signal the whole process group
        signal.signal(number, signal.SIG_IGN)
    for file in set(_private_files) - kept:
        file.close()
    asyncio.run(program.run(control, handover))
