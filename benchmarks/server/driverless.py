"""`convserve`, but after its first few pictures the calls into the CUDA driver do nothing, and the last results repeat.

That leaves the host's work alone to be measured, on an emulated GPU as on a real one. Each batch waits as if a device
were busy with it, which takes no CPU time, for about as long as the next batch needs to fill.
"""

import sys
import time
from collections import defaultdict

import numpy as np

from convserve.engine.cuda.device.runtime import Stream
from convserve.models.model import Model
from convserve.service.cli import main

REAL_PICTURES = 2
"""Send them one at a time."""
DRIVER_CALLS = ("upload", "copy", "fill", "run", "replay", "mark", "wait_for", "finish")


class Replay:
    def __init__(self) -> None:
        self._compute, self._download = Model.compute, Stream.download
        self._runs = 0
        self._seconds = 0.1
        self._rows: list[np.ndarray] = []  # what the last real run downloaded, in order
        self._downloads: defaultdict[Stream, int] = defaultdict(int)
        self._filled: set[tuple[int, int]] = set()

    def compute(self, model: Model, *arguments: object) -> object:
        self._runs += 1
        if self._runs > REAL_PICTURES:
            is_full = len(arguments[0]) == model.backend.max_batch_size
            self._seconds = min(self._seconds * (0.98 if is_full else 1.2), 1)
            time.sleep(self._seconds)
            return self._compute(model, *arguments)
        rows = []
        Stream.download = lambda stream, data, address: (
            rows.append(data) or self._download(stream, data, address)
        )
        outputs = self._compute(model, *arguments)
        if self._runs == REAL_PICTURES:
            self._rows = [row.copy() for row in rows]
            Stream.download = lambda stream, data, address: self._repeat(stream, data)
            for name in DRIVER_CALLS:
                setattr(Stream, name, lambda *arguments, **options: None)
        return outputs

    def _repeat(self, stream: Stream, data: np.ndarray) -> None:
        row = self._rows[self._downloads[stream] % len(self._rows)]
        self._downloads[stream] += 1
        if (place := (data.ctypes.data, data.size)) not in self._filled:
            self._filled.add(place)
            data.reshape(-1, row.size)[:] = row


if __name__ == "__main__":
    replay = Replay()
    Model.compute = lambda model, *arguments: replay.compute(model, *arguments)
    sys.exit(main())
