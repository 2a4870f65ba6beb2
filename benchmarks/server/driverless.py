"""`convserve`, but after its first few pictures the calls into the CUDA driver do nothing, and the last results repeat.

That leaves the host's work alone to be measured, on an emulated GPU as on a real one. Each batch waits as if a device
were busy with it, which takes no CPU time, for about as long as the next batch needs to fill.
"""

import sys
import time
from collections.abc import Callable
from unittest.mock import patch

import numpy as np

from convserve.engine.cuda.device.lane import Lane
from convserve.engine.cuda.device.runtime import Event, Stream
from convserve.engine.cuda.kernels.jpeg import ENDED
from convserve.models.runner import Runner
from convserve.service.cli import main

REAL_PICTURES = 2
"""Send them one at a time."""
DRIVER_CALLS = ("upload", "download", "copy", "fill", "run", "replay", "wait_for", "finish")


class Replay:
    def __init__(self) -> None:
        self._compute, self._fetch = Runner.compute, Lane.fetch
        self._runs = 0
        self._seconds = 0.1
        self._rows: dict[str, np.ndarray] = {}  # what the last real run downloaded, by the result's name
        self._filled: set[tuple[int, int]] = set()

    def compute(self, model: Runner, *arguments: object) -> object:
        self._runs += 1
        if self._runs > REAL_PICTURES:
            is_full = len(arguments[0]) == model.backend.max_batch_size
            self._seconds = min(self._seconds * (0.98 if is_full else 1.2), 1)
            time.sleep(self._seconds)
        outputs = self._compute(model, *arguments)
        if self._runs == REAL_PICTURES:
            self._rows = {name: row.copy() for name, row in self._rows.items()}
            remove_the_driver()
        return outputs

    def fetch(self, lane: Lane, name: str, address: int, count: int) -> np.ndarray:
        data = self._fetch(lane, name, address, count)
        if self._runs <= REAL_PICTURES:
            self._rows[name] = data
        elif (place := (data.ctypes.data, data.size)) not in self._filled:
            self._filled.add(place)
            data.reshape(count, -1)[:] = self._rows[name]
        return data


def remove_the_driver() -> None:
    for name in DRIVER_CALLS:
        setattr(Stream, name, lambda *arguments: None)
    Stream.record = lambda stream, event: event
    Stream.capture_work = pretend_to_capture
    Event.wait = lambda event: None


def pretend_to_capture(stream: Stream, queue: Callable[[], object]) -> object:
    """The one download in a CUDA graph is of the JPEGs' statuses. From now on each says that all went well."""
    with patch.object(stream, "download", lambda statuses, address: statuses.view(np.int32).fill(ENDED)):
        queue()
    return object()


if __name__ == "__main__":
    replay = Replay()
    Runner.compute = lambda model, *arguments: replay.compute(model, *arguments)
    Lane.fetch = lambda lane, *arguments: replay.fetch(lane, *arguments)
    sys.exit(main())
