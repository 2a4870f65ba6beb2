"""Helpers for forking child processes."""

import ctypes
import signal
import sys

CAN_FORK = sys.platform == "linux"  # macOS has the call, but its system libraries crash after it
_PR_SET_PDEATHSIG = 1


def bind_to_parent() -> None:
    """Has Linux kill this process when the thread that forked it ends. A hung one would not see a socket close."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
