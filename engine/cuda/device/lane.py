"""Uploads one batch to the GPU and downloads its results, through buffers that are allocated once."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from math import prod
from time import perf_counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convserve.engine.cuda import layout
from convserve.engine.cuda.device.cropper import Cropper
from convserve.engine.cuda.device.held import DeviceResult
from convserve.engine.cuda.device.picture_factory import STAGING_BYTES
from convserve.engine.cuda.device.runtime import Bytes, Event, Gpu, Stream
from convserve.engine.graph import Graph, Value
from convserve.engine.ops import Array
from convserve.engine.pictures import Picture

Staged = Mapping[Value, int]
"""The device address at which each input has been uploaded."""

LONGEST_SPIN_SECONDS = 0.001
"""Waking a thread adds to a request's latency, so a lane spins while its waits are shorter than this."""


class Lane:
    """A GPU stream with its staging buffers. Its copies, decoding and resizing overlap with another lane's kernels."""

    def __init__(self, gpu: Gpu, graphs: Sequence[Graph], max_batch_size: int, pictures: bool) -> None:
        """`graphs` are one network at each of its input sizes. Only the first takes tensors."""
        self._gpu = gpu
        self.graph = graph = graphs[0]
        """The graph that the current batch runs."""
        self.stream = Stream()
        self.held = defaultdict[str, DeviceResult](partial(DeviceResult, gpu, self.stream))
        """The results that the current batch keeps on the GPU, by name."""
        self._sleeping, self._spinning = Event(), Event(spins=True)
        self._end = self._sleeping
        # What is uploaded lies at the same offset on the host and on the device.
        size = sum(layout.round_up(4 * max_batch_size * prod(value.shape), 16) for value in graph.inputs)
        size = max(size, STAGING_BYTES) if pictures else size
        self._host, self._device, self._used = gpu.allocate_pinned(size), gpu.allocate(size), 0
        if pictures:
            self.cropper = Cropper(gpu, self.stream, self._host, self._device, max_batch_size)
            self.crops = gpu.allocate(max_batch_size * max(prod(each.inputs[0].shape) for each in graphs))
        self._results = {
            name: gpu.allocate_pinned(
                max_batch_size * max(layout.image_bytes(each.results[name]) for each in graphs)
            )
            for name in graph.results
        }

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
        """Destroys its stream, events and graphs now, whatever still refers to the lane."""
        vars(self).clear()

    def _append(self, array: NDArray[Any]) -> int:
        start = self._used
        self._host[start : start + array.nbytes].view(array.dtype).reshape(array.shape)[...] = array
        self._used = layout.round_up(start + array.nbytes, 16)
        return self._device + start
