"""Keeps a result on the GPU after its batch has left the arena, and launches anchor_columns.cu and mask_logits.cu."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from convserve.engine.cuda import layout
from convserve.engine.cuda.device.runtime import Allocations, Stream
from convserve.engine.cuda.kernels import structs
from convserve.engine.cuda.launch import Fields, Launch
from convserve.engine.cuda.source import Kernel
from convserve.engine.graph import Value
from convserve.engine.held import HeldResult, Indices, Windows, areas
from convserve.engine.ops import Array

THREADS = 256


class DeviceResult(HeldResult):
    """A lane's copy of one result. The other lane can use the arena while the host chooses what to fetch from it."""

    def __init__(self, memory: Allocations, stream: Stream) -> None:
        self._gpu, self._stream = memory.gpu, stream
        self._copy, self._picks, self._weights, self._output = (_GrowingBuffer(memory) for _ in range(4))

    def hold(self, value: Value, address: int, count: int) -> None:
        """Queues the copy of a value's first `count` samples, in place of the last batch's."""
        self._value, self.shape, size = value, value.shape, count * layout.image_bytes(value)
        self._count = count
        self._stream.copy(self._copy.reserve(size), address, size)

    def columns(self, samples: Indices, anchors: Indices) -> Array:
        count, pitch, channels = len(samples), layout.pitch(self.shape), self.shape[1]
        if not count:
            return np.zeros((0, channels), np.float32)
        _require_within(samples, self._count)
        _require_within(anchors, layout.pixels(self.shape))
        picks = (samples * layout.pixels(self.shape) + anchors).astype(np.int32)
        params = {
            "input": self._copy.address,
            "picks": self._upload(self._picks, picks),
            "pitch": structs.divisor(pitch),
            "count": count,
        }
        grid = (layout.ceil_div(count * pitch, THREADS),)
        chunks = self._run("anchor_columns", params, grid, count * pitch * layout.CHUNK)
        return chunks.reshape(count, -1)[:, :channels]

    def weighted_sums(self, samples: Indices, weights: Array, windows: Windows) -> Array:
        if not len(samples):
            return np.zeros(0, np.float32)
        (height, width), (left, top, right, _), pixels = self.shape[2:], windows.T, areas(windows)
        _require_within(samples, self._count)
        _require_within(np.stack([windows[:, :2], windows[:, 2:] - 1]), (width, height))
        assert weights.shape == (len(samples), self.shape[1])
        fields = (samples * height + top) * width + left, right - left, pixels, np.cumsum(pixels) - pixels
        table, padded = np.stack(fields, 1, dtype=np.int32), layout.to_storage(weights)
        params = {
            "prototypes": self._copy.address,
            "windows": self._upload(self._picks, table),
            "coefficients": self._upload(self._weights, padded),
            "width": width,
            "pitch": layout.pitch(self.shape),
        }
        grid = len(samples), layout.ceil_div(int(pixels.max()), THREADS)
        return self._run("mask_logits", params, grid, int(pixels.sum()))

    def _upload(self, buffer: "_GrowingBuffer", array: NDArray[Any]) -> int:
        """The caller must keep the array until the stream has finished."""
        self._stream.upload(buffer.reserve(array.nbytes), array.reshape(-1).view(np.uint8))
        return buffer.address

    def _run(self, kernel: str, params: Fields, grid: tuple[int, ...], floats: int) -> Array:
        """Launches a kernel that reads the copy, and downloads the floats that it writes."""
        params = {**params, "output": self._output.reserve(4 * floats)}
        launch = Launch(Kernel.of(kernel, Element=layout.element(self._value)), params, grid, THREADS)
        self._stream.run(self._gpu.call(launch))
        return self._stream.read(self._output.address, 4 * floats).view(np.float32)


def _require_within(indices: Indices, size: int | tuple[int, int]) -> None:
    """The kernels check no index. A stray read would give another photo's values, or end all use of the GPU."""
    if not ((indices >= 0) & (indices < size)).all():
        raise IndexError(f"an index is outside a held result, whose size is {size}")


class _GrowingBuffer:
    """Device memory whose size is a power of two, so that it is seldom allocated again."""

    def __init__(self, memory: Allocations) -> None:
        self._memory, self.address, self._size = memory, 0, 0

    def reserve(self, size: int) -> int:
        """The address of at least `size` bytes. Growing loses the contents, so nothing may be using them."""
        if size > self._size:
            size = 1 << (size - 1).bit_length()
            previous, self.address, self._size = self.address, self._memory.allocate(size), size
            if previous:
                self._memory.free(previous)
        return self.address
