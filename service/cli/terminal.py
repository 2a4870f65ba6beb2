"""Prints results to stdout and notices to stderr, escaping any control characters in file names and labels."""

import io
import json
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

from tqdm import tqdm

from convserve.service.shared.text import printable


def show(report: object) -> None:
    """Prints a result, which may have several lines."""
    print(*map(printable, str(report).split("\n")), sep="\n")


def json_line(document: object) -> str:
    """One line of JSON, for a document that may hold dataclasses and NumPy arrays."""

    def plain(value: Any) -> object:
        return value.tolist() if hasattr(value, "tolist") else asdict(value)

    return json.dumps(document, default=plain)


def notice(message: str) -> None:
    tqdm.write(f"convserve: {printable(message)}", sys.stderr)


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        notice(record.getMessage())


@contextmanager
def attached() -> Iterator[None]:
    """Within the block, shows the library's log messages as notices."""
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
