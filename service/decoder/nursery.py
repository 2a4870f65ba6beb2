"""Starts and ends the processes of a sandbox, for a process that has threads and so must not fork.

On Linux they are forked, in milliseconds, by a nursery: a fresh interpreter that has imported what they need and holds
none of the server's sockets or memory. It ends when its socket closes, however that comes about, and they end with it.
Elsewhere each is an interpreter of its own.
"""

import gc
import multiprocessing
import os
import pickle
import signal
import socket
import struct
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from convserve.service.supervisor.children import CAN_FORK, bind_to_parent

Work = Callable[[socket.socket], object]
ANSWER_SECONDS = 60
"""How long a nursery or a new process may keep silent. The first answer waits for the imports."""
_NUMBER = struct.Struct("q")
"""A message on a nursery's socket. Zero, with a socket attached, asks for a process, and gets its pid or zero. A pid
asks for that process's end, and gets whether it had crashed."""


class Started(NamedTuple):
    pid: int
    end: Callable[[], bool]
    """Kills the process, and returns once its memory is free: whether it had crashed, rather than been killed."""


class Nursery:
    """Thread-safe. Each process calls `work` with its socket, and inherits or repeats what `warm_up` did."""

    _socket: socket.socket

    def __init__(self, warm_up: Callable[[], object], work: Work) -> None:
        self._warm_up, self._work = warm_up, work
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    def start(self, end: socket.socket) -> Started:
        """Raises OSError if the system has no room for another process."""
        if not CAN_FORK:
            return self._spawn(end)
        with self._lock:
            if self._process is None or self._process.poll() is not None:
                self._open()
            if not (pid := self._ask(0, end.fileno())):
                raise OSError("no process could be forked")
            return Started(pid, partial(self._end, self._process, pid))

    def _end(self, nursery: object, pid: int) -> bool:
        with self._lock:  # a nursery that has died took its processes along
            return nursery is self._process and bool(self._ask(pid))

    def _ask(self, number: int, *descriptors: int) -> int:
        """The nursery's answer. Without one it is zero, and the nursery is ended: a late one would mislead the next."""
        with suppress(OSError):
            socket.send_fds(self._socket, [_NUMBER.pack(number)], descriptors)
            if answer := self._socket.recv(_NUMBER.size):
                return int(_NUMBER.unpack(answer)[0])
        self._close()
        return 0

    def _close(self) -> None:
        if self._process:
            self._socket.close()
            self._process.kill()
            self._process.wait()
            self._process = None

    def _open(self) -> None:
        self._close()
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._socket.settimeout(ANSWER_SECONDS)
        self._socket.send(pickle.dumps((self._warm_up, self._work)))
        # OpenBLAS would start a thread for each core.
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"}
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                env=environment,
                process_group=0,  # so that, if it is stopped when its parent dies, the system hangs it up
            )

    def _spawn(self, end: socket.socket) -> Started:
        context = multiprocessing.get_context("spawn")
        process = context.Process(target=_spawned, args=(self._warm_up, self._work, end), daemon=True)
        process.start()

        def kill() -> bool:
            process.kill()
            process.join()
            return True  # not every system tells a crash from a kill

        return Started(process.pid or 0, kill)


def _spawned(warm_up: Callable[[], object], work: Work, end: socket.socket) -> None:
    def follow_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
        os._exit(0)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=follow_parent, daemon=True).start()
    warm_up()
    work(end)


def _nurse(parent: socket.socket) -> None:
    import resource  # Windows has none

    resource.setrlimit(
        resource.RLIMIT_CORE, (0, 0)
    )  # or each call that crashes could write a gigabyte to disk
    for number in (signal.SIGINT, signal.SIGTERM):  # systemd signals every process of a service
        signal.signal(number, signal.SIG_IGN)
    warm_up, work = pickle.loads(parent.recv(2**16))
    warm_up()
    gc.freeze()
    while True:
        request, descriptors, _, _ = socket.recv_fds(parent, _NUMBER.size, 1)
        if not request:
            return
        answer = 0
        if pid := _NUMBER.unpack(request)[0]:  # no child is reaped before this, so the pid is still its own
            os.kill(pid, signal.SIGKILL)
            answer = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) != -signal.SIGKILL
        for descriptor in descriptors:
            with socket.socket(fileno=descriptor) as end, suppress(OSError):
                answer = _fork(work, end, parent)
        parent.send(_NUMBER.pack(answer))


def _fork(work: Work, end: socket.socket, parent: socket.socket) -> int:
    nursery = os.getpid()
    if pid := os.fork():
        return pid
    try:
        bind_to_parent()
        parent.close()
        with suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text("1000")  # the first to go if memory runs out
        if (
            os.getppid() == nursery
        ):  # otherwise it died before the binding, and nothing could kill this process
            work(end)
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(0)


if __name__ == "__main__":
    with suppress(ConnectionError):
        _nurse(socket.socket(fileno=sys.stdin.fileno()))
