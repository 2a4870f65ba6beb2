"""Photos that a GPU has decoded and keeps, so that it can cut their regions without any copy to or from the host."""

import weakref
from collections import deque
from functools import partial
from math import prod

from convserve.engine.cuda.device.picture_factory import MAX_JPEG_SIDE, MAX_SCRATCH
from convserve.engine.cuda.device.runtime import Gpu, OutOfMemoryError, Stream
from convserve.engine.cuda.kernels.region import describe
from convserve.engine.decoded import DecodedPhoto, RegionInput
from convserve.engine.forking import ForkSafeLock
from convserve.engine.pictures import Picture, PictureFactory
from convserve.engine.regions import Quadrilateral, Rectangle
from convserve.engine.resizing.crop import Pixels
from convserve.engine.resizing.filters import reproduces
from convserve.engine.window import Pair

MAX_IDLE_BYTES = 256 << 20
"""A new photo frees the idle buffers beyond this. The rest are kept, since freeing one makes the whole GPU wait."""


class DevicePhoto(DecodedPhoto):
    """Its memory is reused once nothing refers to it. The pictures of its regions do."""

    def __init__(self, gpu: Gpu, address: int, size: Pair) -> None:
        self._gpu, self.address, self.size = gpu, address, size

    def picture(self, wanted: RegionInput, factory: PictureFactory) -> Picture:
        """The host cuts a region that the kernels cannot, or that they cannot resize exactly as it would."""
        (region, channels, crop), cut_on_host = wanted, partial(wanted.cut_on_host, self, factory)
        can_resize = factory.cuts_regions and reproduces(crop, *region.size, MAX_JPEG_SIDE)
        if can_resize and isinstance(region, Rectangle | Quadrilateral):
            picture = describe(self.address, self.size, region, channels, crop)
            if picture.header.scratch <= MAX_SCRATCH:
                picture.cut_on_host = cut_on_host
                return picture
        return cut_on_host()

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.size, 3

    def __getitem__(self, lines_and_columns: tuple[slice, slice]) -> Pixels:
        """Downloads a rectangle."""
        lines, columns = (range(side)[part] for side, part in zip(self.size, lines_and_columns, strict=True))
        pitch = 3 * self.size[1]
        first = self.address + lines.start * pitch + 3 * columns.start
        with self._gpu.active():
            return Stream().read_rows(first, pitch, len(lines), 3 * len(columns)).reshape(len(lines), -1, 3)


class PhotoMemory:
    """Lends buffers to `DevicePhoto`s. Their sizes are powers of two, so that most photos find one that is idle."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self._lock = gpu, ForkSafeLock()
        self._returned: deque[tuple[int, int]] = deque()  # a finalizer may run anywhere, so it takes no lock
        self._idle: list[tuple[int, int]] = []  # sizes and addresses, the longest idle first

    def new_photo(self, size: Pair) -> DevicePhoto:
        """A photo whose pixels are yet to be written. Raises OutOfMemoryError."""
        nbytes = 1 << (3 * prod(size) - 1).bit_length()
        with self._lock:
            while self._returned:
                self._idle.append(self._returned.popleft())
            if buffer := next((each for each in reversed(self._idle) if each[0] == nbytes), None):
                self._idle.remove(buffer)
            try:
                buffer = self._trim_and_allocate(MAX_IDLE_BYTES, nbytes, buffer)
            except OutOfMemoryError:
                buffer = self._trim_and_allocate(0, nbytes, buffer)
        photo = DevicePhoto(self._gpu, buffer[1], size)
        weakref.finalize(photo, self._returned.append, buffer)
        return photo

    def _trim_and_allocate(
        self, idle_bytes: int, nbytes: int, reused: tuple[int, int] | None
    ) -> tuple[int, int]:
        with self._gpu.active():
            while sum(size for size, _ in self._idle) > idle_bytes:
                self._gpu.free(self._idle.pop(0)[1])
            return reused or (nbytes, self._gpu.allocate(nbytes))
