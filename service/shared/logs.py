"""The log, on stderr: lines for people, or one JSON object a line."""

import json
import logging
import sys
from datetime import UTC, datetime
from functools import lru_cache
from time import time

from convserve.service.shared.text import printable


class RequestRecord(logging.LogRecord):
    """A request's line. It leaves out where it was made, which no format shows and which is most of a record's cost."""

    _BLANK = vars(logging.makeLogRecord({}))

    def __init__(self, name: str, level: int, line: str, fields: dict[str, object]) -> None:
        self.__dict__ = self._BLANK.copy()
        self.name, self.levelno, self.levelname = name, level, logging.getLevelName(level)
        self.msg, self.fields, self.created = line, fields, time()
        self.msecs = self.created % 1 * 1000


@lru_cache(1)
def _local_time(second: int) -> str:
    return str(datetime.fromtimestamp(second))


class TextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        when = f"{_local_time(int(record.created))},{int(record.msecs):03}"
        line = f"{when} {record.levelname} {printable(record.getMessage())}"
        if not record.exc_info:
            return line
        # Indented, so that no line of an error's message can pass for a record.
        return "\n  ".join([line, *map(printable, self.formatException(record.exc_info).split("\n"))])


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            entry["traceback"] = self.formatException(record.exc_info)
        return json.dumps(entry)


def configure_logs(format: str, level: str) -> None:
    """Logs convserve's records from `level` up, and other libraries' warnings."""
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(JsonFormatter() if format == "json" else TextFormatter())
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.captureWarnings(True)
    for name in ("convserve", "huggingface_hub"):  # the command line and the hub's client bring handlers
        logging.getLogger(name).handlers.clear()
    logging.getLogger("convserve").setLevel(level.upper())
