"""How many connections a front end can take without running out of file descriptors."""

import sys
from contextlib import suppress

BACKLOG = 2048
ACCEPTED_AT_ONCE = 16
"""Connections accepted per iteration of the event loop. One that is evicted for them takes four iterations to close."""
_OTHER_FILES = 256
"""The descriptors that a front end sets aside for everything but the connections that it counts."""


def connection_limit(wanted: int) -> int:
    """Raises this process's limit on open files as far as it may, and returns how many connections fit under it."""
    if sys.platform == "win32":
        return wanted
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for limit in (hard, wanted + _OTHER_FILES):  # macOS refuses its own hard limit, which is infinite
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, limit), hard))
            soft = max(soft, limit)
            break
    return min(wanted, max(soft - _OTHER_FILES, soft // 2))
