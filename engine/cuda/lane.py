"""Carries one batch to the GPU and its results back, through buffers that are allocated once."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convserve.engine.cuda import layout
from convserve.engine.cuda.kernels import resample
from convserve.engine.cuda.runtime import Bytes, Gpu, Stream
from convserve.engine.graph import Graph, Value
from convserve.engine.ops import Array
from convserve.engine.pictures import Crop, Picture

MAX_PHOTO_BYTES = 8 << 20
"""A photo that is larger, before or between its two resizing passes, is left to Pillow."""
PHOTO_BYTES = 32 << 20
"""A batch with more is uploaded in several rounds."""

Staged = Mapping[Value, int]
"""The address of each input's samples."""


def can_stage(crop: Crop, height: int, width: int, channels: int) -> bool:
    largest = height * max(width, crop.size[1]) * channels
    return largest <= MAX_PHOTO_BYTES and resample.reproduces(crop, height, width)


class Lane:
    """Has its own stream, so its copies and resizing overlap with another lane's network."""

    def __init__(self, gpu: Gpu, graph: Graph, max_batch_size: int, pictures: bool) -> None:
        self._gpu, self._graph = gpu, graph
        self.stream = Stream()
        # What is uploaded lies at the same offset on the host and on the device.
        size = sum(layout.round_up(4 * max_batch_size * prod(value.shape), 16) for value in graph.inputs)
        size = max(size, PHOTO_BYTES) if pictures else size
        self._host, self._device, self._used = gpu.allocate_pinned(size), gpu.allocate(size), 0
        if pictures:
            self._halfway = gpu.allocate(size)
            self._crops = gpu.allocate(max_batch_size * prod(graph.inputs[0].shape))
        self._results = {
            name: gpu.allocate_pinned(max_batch_size * layout.image_bytes(value.shape))
            for name, value in graph.results.items()
        }

    def stage_tensors(self, inputs: Mapping[str, Array]) -> Staged:
        self._used = 0
        staged = {
            value: self._append(np.asarray(inputs[value.name], np.float32)) for value in self._graph.inputs
        }
        self.stream.upload(self._device, self._host[: self._used])
        return staged

    def stage_pictures(self, pictures: Sequence[Picture]) -> Staged:
        (value,) = self._graph.inputs
        _, channels, out_height, out_width = value.shape
        # A picture that Pillow has cropped takes the same path, with filters that copy.
        unchanged = Crop((out_height, out_width), (0, 0), (out_height, out_width))
        passes: list[tuple[Any, ...]] = []
        self._used = halfway = 0
        for index, picture in enumerate(pictures):
            down, across = resample.filters_for(picture.crop or unchanged, *picture.pixels.shape[:2])
            pixels = picture.pixels[down.start : down.stop, across.start : across.stop]
            lines, columns, _ = pixels.shape
            between = lines * out_width * channels
            upload = pixels.size + down.table.nbytes + across.table.nbytes
            spare = (len(passes) + 2) * resample.PASS.itemsize + 4 * 16  # the passes, and alignment
            if max(self._used + upload + spare, halfway + between) > self._host.size:
                self._resize(passes, channels)
                self.stream.finish()
                passes, self._used, halfway = [], 0, 0

            middle, end = self._halfway + halfway, self._crops + index * prod(value.shape)
            passes += [
                across.as_pass(
                    self._append(across.table), self._append(pixels), columns, middle, (lines, out_width)
                ),
                down.as_pass(self._append(down.table), middle, out_width, end, (out_height, out_width)),
            ]
            halfway += between
        self._resize(passes, channels)
        return {value: self._crops}

    def fetch(self, name: str, address: int, count: int) -> Bytes:
        """Where a result's first `count` samples will be, once the stream has got this far."""
        data = self._results[name][: count * layout.image_bytes(self._graph.results[name].shape)]
        self.stream.download(data, address)
        return data

    def _append(self, array: NDArray[Any]) -> int:
        start = self._used
        self._host[start : start + array.nbytes].view(array.dtype).reshape(array.shape)[...] = array
        self._used = layout.round_up(start + array.nbytes, 16)
        return self._device + start

    def _resize(self, passes: Sequence[tuple[Any, ...]], channels: int) -> None:
        """`passes` alternate: each picture's horizontal one, then its vertical one."""
        by_direction = np.array(passes, resample.PASS).reshape(-1, 2).T
        address = self._append(by_direction)
        self.stream.upload(self._device, self._host[: self._used])
        for vertical, batch in enumerate(by_direction):
            most_pixels = int((batch["out_height"] * batch["out_width"]["value"]).max())
            launch = resample.launch(
                channels, address + vertical * batch.nbytes, len(batch), most_pixels, vertical > 0
            )
            self.stream.run(self._gpu.call(launch))
