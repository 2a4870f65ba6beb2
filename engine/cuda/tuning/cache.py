"""Keeps the tuner's verdicts on disk, so that the next start need not time the candidates again."""

import hashlib
import json
import logging

from convserve.engine.cuda.device.cache import replace_file, root
from convserve.engine.cuda.planning.plan import Timings
from convserve.engine.cuda.source import source_digest

log = logging.getLogger(__name__)


class TimingCache:
    """One file for each GPU, driver, compiler and version of the kernels, so an outdated one is never read."""

    def __init__(self, gpu: str) -> None:
        key = hashlib.sha256(f"{gpu} {source_digest()}".encode()).hexdigest()[:16]
        self.path = root() / "timings" / f"{key}.json"

    def read(self) -> Timings:
        try:
            stored: Timings = json.loads(self.path.read_bytes())
            for verdict in stored.values():
                if not (verdict >= 0 if isinstance(verdict, float) else verdict in ("spills", "wrong")):
                    raise ValueError(f"{verdict!r} is not a time")
            return stored
        except FileNotFoundError:
            return {}
        except (OSError, ValueError, TypeError, AttributeError) as error:
            log.warning("ignoring the timings in %s: %s", self.path, error)
            return {}

    def add(self, timings: Timings) -> None:
        """Stores the verdicts, except "fails": the cause of that may be gone by the next start."""
        kept = {key: verdict for key, verdict in timings.items() if verdict != "fails"}
        try:
            replace_file(self.path, json.dumps(self.read() | kept).encode())
        except OSError as error:
            log.warning("cannot keep the timings, so the next start will tune again: %s", error)
