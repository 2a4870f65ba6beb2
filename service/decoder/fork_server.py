"""Forks decoders for a front end, which has threads and so cannot safely fork them itself.

The fork server is a fresh interpreter that has imported the image libraries, so a decoder starts in milliseconds and
holds none of the server's sockets or memory. It exits when its socket closes, and Linux then kills its decoders.
"""

import gc
import os
import signal
import socket
import struct
import sys
import traceback
from contextlib import suppress
from pathlib import Path

from convserve.service.decoder import decoding
from convserve.service.decoder.process import serve
from convserve.service.shared.processes import bind_to_parent

MESSAGE = struct.Struct("q")
"""A request is `FORK` with the new decoder's socket attached, or the pid of a decoder to kill.

The reply to the first is a pid, or 0 if the fork failed. The reply to the second is whether the decoder had crashed.
"""
FORK = 0


def main(front_end: socket.socket) -> None:
    import resource  # Windows has none

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # each crash could otherwise write a gigabyte
    for number in (signal.SIGINT, signal.SIGTERM):  # sent to every process, but a drain needs decoders
        signal.signal(number, signal.SIG_IGN)
    decoding.warm_up()
    gc.freeze()  # so that a decoder's garbage collector does not copy the shared pages
    while True:
        request, descriptors, _, _ = socket.recv_fds(front_end, MESSAGE.size, 1)
        if not request:
            return
        (pid,) = MESSAGE.unpack(request)
        reply = 0 if pid == FORK else _kill(pid)
        for descriptor in descriptors:
            with socket.socket(fileno=descriptor) as connection, suppress(OSError):
                reply = _fork(connection, front_end)
        front_end.send(MESSAGE.pack(reply))


def _kill(pid: int) -> bool:
    os.kill(pid, signal.SIGKILL)  # decoders are reaped only here, so the pid cannot have been reused
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) != -signal.SIGKILL


def _fork(connection: socket.socket, front_end: socket.socket) -> int:
    fork_server = os.getpid()
    if pid := os.fork():
        return pid
    try:
        bind_to_parent()
        front_end.close()
        with suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text("1000")  # the first to go if memory runs out
        if os.getppid() == fork_server:  # if it died before the binding, nothing could kill this decoder
            serve(connection)
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(0)


if __name__ == "__main__":
    with suppress(ConnectionError):
        main(socket.socket(fileno=sys.stdin.fileno()))
