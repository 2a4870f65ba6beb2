"""The numbers that make many processes one server, in shared memory.

Each number has one writer and every process may read it, so there is no lock for a dying process to keep.
Processes are numbered: the front ends first, then the engines, then the supervisor.
"""

import json
import threading
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from convserve.service.front_end.slots import SLOT_BYTES, shared_memory

MOST_MODELS = 4096
"""How many names can be loaded in a server's life."""
_PAGE_BYTES = 16 << 20

Row = Any
"""A memoryview of floats."""
Key = tuple[str | int, ...]


class ModelLevels(NamedTuple):
    """One name's levels, each with a cell for every process."""

    queued: Row
    """Front ends add the requests that they admit, and engines subtract those that they are running."""
    oldest: Row
    """When the front end's longest-waiting request was admitted, or 0."""
    held_bytes: Row
    """Bodies and replies."""
    spare_bytes: Row
    """The part of `held_bytes` that is beyond the model's share."""
    short_at: Row
    """When a request last did not fit in that share, or 0."""
    device_bytes: Row


class SharedCounters:
    """Levels, which rise and fall with what a process holds, and counts, which outlive it."""

    def __init__(self, front_ends: int, engines: int) -> None:
        self.front_ends, self.supervisor = front_ends, front_ends + engines
        self._width = self.supervisor + 1
        self._first_model = 2 + engines
        rows = self._first_model + MOST_MODELS * len(ModelLevels._fields)
        self._levels: Row = shared_memory(8 * rows * self._width).cast("d")
        self.pixels, self.wants_pixels_since, *self.rows_sent = map(self._row, range(self._first_model))
        """`rows_sent` has a row for each engine: the images and tensor rows that it has yet to answer."""
        self.pages = [Page() for _ in range(self._width)]
        self.slots = [shared_memory(SLOT_BYTES) for _ in range(front_ends)]

    def model(self, number: int) -> ModelLevels:
        first = self._first_model + number * len(ModelLevels._fields)
        return ModelLevels(*map(self._row, range(first, first + len(ModelLevels._fields))))

    def release(self, process: int) -> None:
        """Gives back all that a dead process held."""
        np.asarray(self._levels)[process :: self._width] = 0

    def counts(self) -> dict[Key, NDArray[np.float64]]:
        """Every key's counts, with a row for each process that has any."""
        found = defaultdict(list)
        for page in self.pages:
            for key, cells in page.read().items():
                found[key].append(cells)
        return {key: np.array(rows) for key, rows in found.items()}

    def _row(self, number: int) -> Row:
        return self._levels[number * self._width : (number + 1) * self._width]


class Page:
    """One process's counts by key, which its replacement carries on.

    It is a list of records in 8-byte words: a key's length, a number of cells, the key as JSON, the cells. The first
    word is where the list ends, and moves only once a record is whole.
    """

    def __init__(self) -> None:
        self._bytes = shared_memory(_PAGE_BYTES)
        self._words: Row = self._bytes.cast("d")
        self._words[0] = self._read_to = 1
        self._cells: dict[Key, Row] = {}
        self._lock = threading.RLock()

    def cells(self, key: Key, count: int = 1) -> Row:
        """The key's cells, made if need be. Only the page's own process may call it."""
        if key not in self._cells:
            with self._lock:
                if key not in self.read():
                    text, at = json.dumps(key).encode(), self._read_to
                    length = len(text) // 8 + 1
                    self._words[at], self._words[at + 1] = length, count
                    self._bytes[8 * (at + 2) : 8 * (at + 2 + length + count)] = text.ljust(
                        8 * length
                    ) + bytes(8 * count)
                    self._words[0] = at + 2 + length + count
                    self.read()
        return self._cells[key]

    def read(self) -> dict[Key, Row]:
        with self._lock:
            while (at := self._read_to) < self._words[0]:
                cells = at + 2 + int(self._words[at])
                self._read_to = cells + int(self._words[at + 1])
                key = tuple(json.loads(bytes(self._bytes[8 * (at + 2) : 8 * cells])))
                self._cells[key] = self._words[cells : self._read_to]
            return self._cells.copy()
