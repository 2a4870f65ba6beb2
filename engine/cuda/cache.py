"""What is kept between runs: compiled kernels and timings. All of it can be deleted at any time."""

import atexit
import hashlib
import json
import logging
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from convserve.engine.cuda.plan import Timings, Verdict
from convserve.engine.cuda.source import source_digest

log = logging.getLogger(__name__)


def _root() -> Path:
    # pathlib's `expanduser` raises for a user without a home, as a container's may be.
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "convserve")  # noqa: PTH111


def writable_folder(name: str) -> Path:
    """In the cache if that can be written to, and otherwise a temporary one."""
    folder = _root() / name
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        folder = Path(tempfile.mkdtemp("-convserve"))
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


class TimingCache:
    """One file for each GPU, driver, compiler and version of the kernels, so an outdated one is never read."""

    def __init__(self, gpu: str) -> None:
        key = hashlib.sha256(f"{gpu} {source_digest()}".encode()).hexdigest()[:16]
        self.path = _root() / "timings" / f"{key}.json"

    def read(self) -> Timings:
        try:
            stored = json.loads(self.path.read_bytes())
            return {signature: _verdicts(verdicts) for signature, verdicts in stored.items()}
        except FileNotFoundError:
            return {}
        except (OSError, ValueError, TypeError, AttributeError) as error:
            log.warning("ignoring the timings in %s: %s", self.path, error)
            return {}

    def add(self, timings: Timings) -> None:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            # Replicas may share the folder, so the file is replaced whole.
            with tempfile.NamedTemporaryFile("w", dir=self.path.parent, delete=False) as file:
                json.dump(merged(self.read(), timings), file)
            Path(file.name).chmod(0o644)
            Path(file.name).replace(self.path)
        except OSError as error:
            log.warning("cannot keep the timings, so the next start will tune again: %s", error)


def merged(old: Timings, new: Timings) -> Timings:
    return {signature: {**old.get(signature, {}), **new.get(signature, {})} for signature in {**old, **new}}


def _verdicts(stored: dict[str, Verdict]) -> dict[str, Verdict]:
    for verdict in stored.values():
        if isinstance(verdict, str) and verdict in ("spills", "wrong"):
            continue
        if not (isinstance(verdict, float) and verdict >= 0):
            raise ValueError(f"{verdict!r} is not a time")
    return stored
