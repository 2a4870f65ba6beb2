"""Turns a batch of pictures into their crops on the GPU: one copy for each, then a few launches for all."""

from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from convserve.engine.cuda.device.runtime import Bytes, Call, Gpu, OutOfMemoryError, Stream
from convserve.engine.cuda.kernels import jpeg, resample
from convserve.engine.cuda.kernels.resample import Pass
from convserve.engine.cuda.launch import Launch
from convserve.engine.cuda.layout import round_up
from convserve.engine.cuda.source import struct_type
from convserve.engine.pictures import LARGE_SCRATCH, Header, Picture

PHOTO_SCRATCH = 2 << 20
"""Scratch memory for each row of a batch: twice what a photo of 500×375 needs."""

_JOB, _PARAMS = struct_type("resample", "Job"), struct_type("resample", "Params")
assert _JOB.names == ("picture", "scratch", "crop", "status")


class Cropper:
    """One stream's decoding and resizing. A batch that overflows the staging or scratch memory goes in rounds.

    The scratch memory grows to hold the largest single photo so far, which the intake bounds.
    """

    def __init__(self, gpu: Gpu, stream: Stream, host: Bytes, device: int, max_batch_size: int) -> None:
        """`host` is pinned, and is uploaded to the same offsets at `device`."""
        self._gpu, self._stream, self._host, self._device = gpu, stream, host, device
        self._jobs = host[: round_up(max_batch_size * _JOB.itemsize, 16)].view(np.uint64)
        self._scratch_bytes = min(max(max_batch_size * PHOTO_SCRATCH, LARGE_SCRATCH), 8 * LARGE_SCRATCH)
        self._scratch = gpu.allocate(self._scratch_bytes)
        self._statuses = gpu.allocate(4 * max_batch_size)
        self._fetched = gpu.allocate_pinned(4 * max_batch_size)
        self._jpegs: list[bool] = []

    def crop(
        self, pictures: Sequence[Picture], to: int, before: Callable[[Pass], None] | None = None
    ) -> None:
        """Queues the work that leaves the crops, of one size, at `to`. A trace is called `before` each launch."""
        first, staging = pictures[0].header, self._host.data
        crop_bytes = first.out_height * first.out_width * first.channels
        self._jpegs = [picture.is_jpeg for picture in pictures]
        if any(self._jpegs):
            self._stream.fill(self._statuses, 0, 4 * len(pictures))
        jobs: list[int] = []
        headers: list[Header] = []
        used, scratch = self._jobs.nbytes, 0
        for row, picture in enumerate(pictures):
            header = picture.header
            if used + header.nbytes > len(staging) or scratch + header.scratch > self._scratch_bytes:
                self._run(jobs, headers, used, scratch, before)
                self._stream.finish()
                jobs, headers, used, scratch = [], [], self._jobs.nbytes, 0
                if not self._make_room(header.scratch):
                    continue  # its status stays zero
            jobs += (
                self._device + used,
                self._scratch + scratch,
                to + row * crop_bytes,
                self._statuses + 4 * row,
            )
            headers.append(header)
            for part in picture.parts():
                staging[used : (used := used + len(part))] = part  # type: ignore[assignment]
            used, scratch = round_up(used, 16), round_up(scratch + header.scratch, 128)
        self._run(jobs, headers, used, scratch, before)
        if any(self._jpegs):
            self._stream.download(self._fetched[: 4 * len(pictures)], self._statuses)

    def gave_up(self) -> NDArray[np.bool_] | None:
        """Once the stream has finished a batch that had JPEGs: whether each row's file is for the host."""
        if not any(self._jpegs):
            return None
        statuses = self._fetched.view(np.int32)[: len(self._jpegs)]
        return np.array(self._jpegs & (statuses != jpeg.ENDED), np.bool_)

    def _make_room(self, size: int) -> bool:
        """Whether the scratch memory, which must be idle, now holds `size` bytes."""
        if size > self._scratch_bytes:
            try:
                with self._gpu.active():
                    larger = self._gpu.allocate(size := round_up(size, LARGE_SCRATCH))
            except OutOfMemoryError:
                self._gpu.warn_once("the GPU has no memory for a large JPEG, so the host decodes such files")
                return False
            self._gpu.free(self._scratch)
            self._scratch, self._scratch_bytes = larger, size
        return True

    def _run(
        self,
        jobs: list[int],
        headers: list[Header],
        used: int,
        scratch: int,
        before: Callable[[Pass], None] | None,
    ) -> None:
        if not headers:
            return
        self._jobs[: len(jobs)] = jobs
        self._stream.upload(self._device, self._host[:used])
        passes = resample.passes(headers)
        if files := [header for header in headers if header.scan_bytes]:
            self._stream.fill(self._scratch, 0, scratch)
            passes = jpeg.passes(files) + passes
        for each in passes:
            if before:
                before(each)
            launch = Launch(each.kernel, {}, (each.blocks, len(headers)), each.threads)
            self._stream.run(Call(launch, self._gpu.function(each.kernel), _params(self._device, each.step)))


@lru_cache(maxsize=256)
def _params(jobs: int, step: int) -> NDArray[np.void]:
    params = np.zeros(1, _PARAMS)
    params["jobs"], params["step"] = jobs, step
    return params
