"""Decodes, resizes and crops a batch of pictures on the GPU, with one upload and one CUDA graph."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convserve.engine.cuda.device.runtime import Allocations, BoundLaunch, Bytes, OutOfMemoryError, Stream
from convserve.engine.cuda.kernels import jpeg, region, resample
from convserve.engine.cuda.kernels.resample import Extent, Pass
from convserve.engine.cuda.launch import Launch
from convserve.engine.cuda.layout import round_up
from convserve.engine.cuda.source import struct_type
from convserve.engine.pictures import LARGE_SCRATCH, Header, Picture

PHOTO_SCRATCH = 2 << 20
"""Scratch memory for each row of a batch: twice what a photo of 500×375 needs."""
MAX_GRAPHS = 128
"""The most CUDA graphs that a cropper keeps. The least recently used is dropped first."""

_PHOTO = struct_type("resample", "Photo")
assert _PHOTO.names == ("picture", "scratch", "crop", "status")


class Cropper:
    """Decodes and resizes on one stream. A batch that exceeds the staging or scratch memory runs in several rounds.

    The scratch memory grows to fit the largest photo so far, up to `picture_factory.MAX_SCRATCH`.
    """

    def __init__(
        self, memory: Allocations, stream: Stream, host: Bytes, device: int, max_batch_size: int
    ) -> None:
        """`host` is pinned, and is uploaded to the same offsets at `device`."""
        self._memory, self._gpu = memory, memory.gpu
        self._stream, self._host, self._device = stream, host, device
        self._max_batch_size = max_batch_size
        self._photos = host[: round_up(max_batch_size * _PHOTO.itemsize, 16)].view(np.uint64)
        self._scratch_bytes = min(max(max_batch_size * PHOTO_SCRATCH, LARGE_SCRATCH), 8 * LARGE_SCRATCH)
        self._scratch = memory.allocate(self._scratch_bytes)
        self._statuses = memory.allocate(4 * max_batch_size)
        self._fetched = memory.allocate_pinned(4 * max_batch_size)
        self._jpegs: list[bool] = []
        self._skipped: list[int] = []
        self._graphs: dict[Extent, Any] = {}

    def crop(
        self, pictures: Sequence[Picture], to: int, before: Callable[[Pass], None] | None = None
    ) -> None:
        """Queues the work that writes the crops, all of one size, to `to`. `before` is called ahead of each launch."""
        first = pictures[0].header
        crop_bytes = first.out_height * first.out_width * first.channels
        self._crop(pictures, range(to, to + len(pictures) * crop_bytes, crop_bytes), Extent.of, before)

    def crop_each(self, pictures: Sequence[Picture], addresses: Sequence[int]) -> None:
        """Like `crop`, for crops that each have a size and an address of their own."""
        self._crop(pictures, addresses, lambda headers: Extent.of(headers).for_any_crops(), None)

    def _crop(
        self,
        pictures: Sequence[Picture],
        addresses: Sequence[int],
        extent_of: Callable[[Sequence[Header]], Extent],
        before: Callable[[Pass], None] | None,
    ) -> None:
        def run() -> None:
            if headers:
                self._run(photos, extent_of(headers), used, before)

        staging = self._host.data
        self._jpegs, self._skipped = [picture.is_jpeg for picture in pictures], []
        photos: list[int] = []
        headers: list[Header] = []
        used, scratch = self._photos.nbytes, 0
        for row, picture in enumerate(pictures):
            header = picture.header
            if used + header.nbytes > len(staging) or scratch + header.scratch > self._scratch_bytes:
                run()
                self._stream.finish()
                photos, headers, used, scratch = [], [], self._photos.nbytes, 0
                if not self._grow_scratch(picture):
                    if picture.is_jpeg:
                        self._skipped.append(row)
                        continue
                    header = (picture := picture.cut_on_host()).header
                    self._grow_scratch(picture)
            photos += (
                self._device + used,
                self._scratch + scratch,
                addresses[row],
                self._statuses + 4 * row,
            )
            headers.append(header)
            for part in picture.parts():
                staging[used : (used := used + len(part))] = part  # type: ignore[assignment]
            used, scratch = round_up(used, 16), round_up(scratch + header.scratch, 128)
        run()

    def decode_failed(self) -> NDArray[np.bool_] | None:
        """Once the stream has finished a batch that had JPEGs: for each row, whether the GPU failed to decode it."""
        if not any(self._jpegs):
            return None
        statuses = self._fetched.view(np.int32)[: len(self._jpegs)]
        failed = np.array(self._jpegs & (statuses != jpeg.ENDED), np.bool_)
        failed[self._skipped] = True
        return failed

    def _grow_scratch(self, picture: Picture) -> bool:
        """Grows the scratch memory, which must be idle, if needed. False if there is none for a JPEG or a region."""
        if (size := picture.header.scratch) > self._scratch_bytes:
            try:
                with self._gpu.active():
                    larger = self._memory.allocate(size := round_up(size, LARGE_SCRATCH))
            except OutOfMemoryError:
                if not (picture.is_jpeg or picture.header.is_region):
                    raise
                self._gpu.warn_once(
                    "the GPU has no memory for a large JPEG, so the host decodes or cuts such files"
                )
                return False
            self._memory.free(self._scratch)
            self._scratch, self._scratch_bytes = larger, size
        return True

    def _run(
        self, photos: list[int], extent: Extent, used: int, before: Callable[[Pass], None] | None
    ) -> None:
        self._photos[: len(photos)] = photos
        self._photos[len(photos) :] = 0
        self._stream.upload(self._device, self._host[:used])
        if before:
            self._queue(self._calls(extent), before)
            return
        if (graph := self._graphs.pop(extent, None)) is None:
            graph = self._stream.capture_work(partial(self._queue, self._calls(extent)))
            if len(self._graphs) == MAX_GRAPHS:
                del self._graphs[next(iter(self._graphs))]
        self._graphs[extent] = graph
        self._stream.replay(graph)

    def _calls(self, extent: Extent) -> dict[Pass, BoundLaunch]:
        def call(each: Pass) -> BoundLaunch:
            params = {"photos": self._device, "step": each.step}
            grid = each.blocks, min(extent.photos, self._max_batch_size)
            return self._gpu.call(Launch(each.kernel, params, grid, each.threads))

        passes = jpeg.passes(extent) if extent.scan_bytes else []
        passes += region.passes(extent) if extent.has_regions else []
        passes += resample.passes(extent)
        return {each: call(each) for each in passes}

    def _queue(self, calls: dict[Pass, BoundLaunch], before: Callable[[Pass], None] = lambda _: None) -> None:
        for each, call in calls.items():
            before(each)
            self._stream.run(call)
        if any(each.kernel == jpeg.HUFFMAN for each in calls):
            self._stream.download(self._fetched, self._statuses)
