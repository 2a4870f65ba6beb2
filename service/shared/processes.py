"""What ties a child process to its parent."""

import ctypes
import os
import signal
import socket
import sys
from collections import deque

CAN_FORK = sys.platform == "linux"  # macOS has the call, but its system libraries crash after it
_PR_SET_PDEATHSIG = 1


def bind_to_parent() -> None:
    """Has Linux kill this process when the thread that forked it ends. A hung one would not see a socket close."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


class Handover:
    """Carries file descriptors from the supervisor to one child, in order. A child that is a thread needs no socket."""

    def __init__(self, sockets: tuple[socket.socket, socket.socket] | None) -> None:
        self._sockets = sockets
        self._waiting: deque[list[int]] = deque()

    def send(self, end: socket.socket, *files: int) -> None:
        """Gives away `end`, with copies of the descriptors in `files`. Raises OSError if the child has died."""
        with end:
            if self._sockets:
                socket.send_fds(self._sockets[0], [b"\0"], [end.fileno(), *files])
            else:
                self._waiting.append([end.detach(), *map(os.dup, files)])

    def receive(self) -> tuple[socket.socket, list[int]]:
        """In the child: the oldest socket that was sent, and the descriptors that came with it."""
        end, *files = socket.recv_fds(self._sockets[1], 1, 2)[1] if self._sockets else self._waiting.popleft()
        return socket.socket(fileno=end), files
