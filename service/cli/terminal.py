"""Results go to stdout and notices to stderr. File names and labels in either stay text."""

import io
import logging
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from tqdm import tqdm

# Control characters, line separators, bidirectional overrides, and the bytes of a name that is not UTF-8.
_UNSAFE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """One line that cannot move the cursor or send the terminal a command."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text)


def show(report: object) -> None:
    """A result of several lines."""
    print(*map(printable, str(report).split("\n")), sep="\n")


def notice(message: str) -> None:
    tqdm.write(f"convserve: {printable(message)}", sys.stderr)


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        notice(record.getMessage())


@contextmanager
def attached() -> Iterator[None]:
    """Shows the library's log as notices."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for labels that the locale cannot spell
    log, handler = logging.getLogger("convserve"), _Notices()
    level = log.level
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
