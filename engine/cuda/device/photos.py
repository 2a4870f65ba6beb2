"""Photos that a GPU has decoded and keeps, so that it can cut their regions without any copy to or from the host."""

import weakref
from collections import deque
from functools import cached_property
from math import prod

from convserve.engine.cuda.device.picture_factory import MAX_JPEG_SIDE, MAX_SCRATCH
from convserve.engine.cuda.device.runtime import Gpu, Stream
from convserve.engine.cuda.kernels.region import describe
from convserve.engine.decoded import DecodedPhoto, HostPhoto, RegionInput
from convserve.engine.forking import ForkSafeLock
from convserve.engine.pictures import Picture, PictureFactory
from convserve.engine.regions import Quadrilateral, Rectangle
from convserve.engine.resizing.filters import reproduces
from convserve.engine.window import Pair

MAX_IDLE_BYTES = 256 << 20
"""Buffers that no photo uses are kept for the next, up to this much, since freeing one makes the whole GPU wait."""


class DevicePhoto(DecodedPhoto):
    """Its memory is reused once nothing refers to it. The pictures of its regions do."""

    def __init__(self, gpu: Gpu, address: int, size: Pair) -> None:
        self._gpu, self.address, self.size = gpu, address, size

    def picture(self, wanted: RegionInput, factory: PictureFactory) -> Picture:
        region, channels, crop = wanted
        can_resize = factory.cuts_regions and reproduces(crop, *region.size, MAX_JPEG_SIDE)
        if can_resize and isinstance(region, Rectangle | Quadrilateral):
            picture = describe(self.address, self.size, region, channels, crop)
            if picture.header.scratch <= MAX_SCRATCH:
                picture.source = self
                return picture
        return self.on_host.picture(wanted, factory)

    @cached_property
    def on_host(self) -> HostPhoto:
        """A copy, for the regions that the kernels cannot cut, or cannot resize exactly as the host would."""
        with self._gpu.active():
            return HostPhoto(Stream().read(self.address, 3 * prod(self.size)).reshape(*self.size, 3))


class PhotoMemory:
    """Lends buffers to `DevicePhoto`s. Their sizes are powers of two, so that most photos find one that is idle."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self._lock = gpu, ForkSafeLock()
        self._returned: deque[tuple[int, int]] = deque()  # a finalizer may run anywhere, so it takes no lock
        self._idle: list[tuple[int, int]] = []  # sizes and addresses, the longest idle first

    def new_photo(self, size: Pair) -> DevicePhoto:
        """A photo whose pixels are yet to be written. Raises OutOfMemoryError."""
        nbytes = 1 << (3 * prod(size) - 1).bit_length()
        with self._lock, self._gpu.active():
            while self._returned:
                self._idle.append(self._returned.popleft())
            if buffer := next((each for each in reversed(self._idle) if each[0] == nbytes), None):
                self._idle.remove(buffer)
            while sum(idle_bytes for idle_bytes, _ in self._idle) > MAX_IDLE_BYTES:
                self._gpu.free(self._idle.pop(0)[1])
            buffer = buffer or (nbytes, self._gpu.allocate(nbytes))
        photo = DevicePhoto(self._gpu, buffer[1], size)
        weakref.finalize(photo, self._returned.append, buffer)
        return photo
