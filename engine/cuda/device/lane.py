"""Uploads one batch to the GPU and downloads its results, through buffers that are allocated once."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convserve.engine.cuda import layout
from convserve.engine.cuda.device.cropper import Cropper
from convserve.engine.cuda.device.held import DeviceResult
from convserve.engine.cuda.device.picture_factory import staging_bytes
from convserve.engine.cuda.device.runtime import Allocations, Bytes, Event, Gpu, Stream
from convserve.engine.cuda.launch import Spec
from convserve.engine.graph import Graph, Value
from convserve.engine.ops import Array
from convserve.engine.pictures import Picture

Staged = Mapping[Value, int]
"""The device address at which each input has been uploaded."""

LONGEST_SPIN_SECONDS = 0.001
"""Waking a thread adds to a request's latency, so a lane spins while its waits are shorter than this."""


@dataclass(frozen=True)
class Capacity:
    """The sizes of a lane's buffers."""

    batch_size: int
    staging_bytes: int
    crop_bytes: int
    """Zero if the lane takes no pictures."""
    result_bytes: Mapping[str, int]

    @classmethod
    def of(cls, graph: Graph, spec: Spec) -> "Capacity":
        """What a batch of this size and kind of input needs."""
        count, inputs = spec.batch_size, [spec.input_bytes(value) for value in graph.inputs]
        results = {name: count * layout.image_bytes(value) for name, value in graph.results.items()}
        if spec.normalization:
            return cls(count, staging_bytes(inputs[0]), count * inputs[0], results)
        return cls(count, sum(layout.round_up(count * size, 16) for size in inputs), 0, results)

    @classmethod
    def covering(cls, capacities: Iterable["Capacity"]) -> "Capacity":
        parts = list(capacities)
        names = dict.fromkeys(name for part in parts for name in part.result_bytes)
        return cls(
            max(part.batch_size for part in parts),
            max(part.staging_bytes for part in parts),
            max(part.crop_bytes for part in parts),
            {name: max(part.result_bytes.get(name, 0) for part in parts) for name in names},
        )

    def holds(self, needed: "Capacity") -> bool:
        return self.covering([self, needed]) == self

    def grown_for(self, needed: "Capacity", headroom: float) -> "Capacity":
        """A capacity in which each buffer that is too small has `headroom` times the size needed."""

        def grown(size: int, least: int) -> int:
            return size if size >= least else int(headroom * least)

        results = {name: grown(self.result_bytes.get(name, 0), n) for name, n in needed.result_bytes.items()}
        return Capacity(
            max(self.batch_size, needed.batch_size),
            grown(self.staging_bytes, needed.staging_bytes),
            grown(self.crop_bytes, needed.crop_bytes),
            {**self.result_bytes, **results},
        )

    @property
    def nbytes(self) -> int:
        return self.staging_bytes + self.crop_bytes + sum(self.result_bytes.values())


class Lane:
    """A GPU stream with its staging buffers. Its copies, decoding and resizing overlap with another lane's kernels."""

    def __init__(self, gpu: Gpu, capacity: Capacity) -> None:
        self.stream = Stream()
        self._memory = memory = Allocations(gpu)
        self.held = defaultdict[str, DeviceResult](partial(DeviceResult, memory, self.stream))
        """The results that the current batch keeps on the GPU, by name."""
        self._sleeping, self._spinning = Event(), Event(spins=True)
        self._end = self._sleeping
        with ExitStack() as stack:
            stack.callback(memory.free_all)
            # What is uploaded lies at the same offset on the host and on the device.
            size, self._used = capacity.staging_bytes, 0
            self._host, self._device = memory.allocate_pinned(size), memory.allocate(size)
            if capacity.crop_bytes:
                self.cropper = Cropper(memory, self.stream, self._host, self._device, capacity.batch_size)
                self.crops = memory.allocate(capacity.crop_bytes)
            self._results = {name: memory.allocate_pinned(n) for name, n in capacity.result_bytes.items()}
            stack.pop_all()

    @contextmanager
    def running(self, graph: Graph) -> Iterator[None]:
        """In the block, the lane stages this graph's inputs and fetches its results."""
        self.graph = graph
        try:
            yield
        finally:
            del self.graph  # an idle lane must not keep a closed input size alive

    def stage_tensors(self, inputs: Mapping[str, Array]) -> Staged:
        self._used = 0
        staged = {
            value: self._append(np.asarray(inputs[value.name], np.float32)) for value in self.graph.inputs
        }
        self.stream.upload(self._device, self._host[: self._used])
        return staged

    def stage_pictures(self, pictures: Sequence[Picture]) -> Staged:
        (value,) = self.graph.inputs
        assert all(picture.input_size == value.shape[2:] for picture in pictures)
        self.cropper.crop(pictures, self.crops)
        if any(picture.is_large for picture in pictures):
            self.stream.finish()  # before taking the arena, or the other lane would wait for this decoding
        return {value: self.crops}

    def fetch(self, name: str, address: int, count: int) -> Bytes:
        """Queues the download of a result's first `count` samples, and returns the buffer that will hold them."""
        data = self._results[name][: count * layout.image_bytes(self.graph.results[name])]
        self.stream.download(data, address)
        return data

    def mark_end(self) -> Event:
        """Records an event after the work queued so far. The next batch reuses the event."""
        return self.stream.record(self._end)

    def wait_for_end(self) -> None:
        began = perf_counter()
        self._end.wait()
        self._end = self._spinning if perf_counter() - began < LONGEST_SPIN_SECONDS else self._sleeping

    def close(self) -> None:
        """Destroys its stream, events, graphs and buffers now, whatever still refers to the lane."""
        memory = self._memory
        vars(self).clear()
        memory.free_all()

    def _append(self, array: NDArray[Any]) -> int:
        start = self._used
        self._host[start : start + array.nbytes].view(array.dtype).reshape(array.shape)[...] = array
        self._used = layout.round_up(start + array.nbytes, 16)
        return self._device + start
