"""A photo that is decoded once and then kept, on the host or on a GPU, so that many regions can be cut from it."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

from convserve.engine.pictures import Crop, Picture, PictureFactory
from convserve.engine.regions import PixelSource, Region, Turn, as_stored
from convserve.engine.resizing.crop import Pixels, with_channels
from convserve.engine.window import Pair


class RegionInput(NamedTuple):
    """How a region becomes one network's input."""

    region: Region
    channels: str
    """RGB, BGR or L."""
    crop: Crop

    def cut_on_host(self, photo: PixelSource, factory: PictureFactory) -> Picture:
        return factory.pixels(with_channels(self.region.cut(photo), self.channels), self.crop)


class DecodedPhoto(ABC):
    """An upright RGB photo. Any thread may cut regions from it."""

    size: Pair
    """Its height and width."""

    @abstractmethod
    def picture(self, wanted: RegionInput, factory: PictureFactory) -> Picture:
        """One region, ready for the backend whose `factory` this is."""


class HostPhoto(DecodedPhoto):
    def __init__(self, pixels: Pixels) -> None:
        self._pixels, self.size = pixels, (pixels.shape[0], pixels.shape[1])

    def picture(self, wanted: RegionInput, factory: PictureFactory) -> Picture:
        return wanted.cut_on_host(self._pixels, factory)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles the pixels as they lie in memory. Those of a photo on its side would otherwise be copied, slowly."""
        return _turned_photo, as_stored(self._pixels)


def _turned_photo(stored: Pixels, turn: Turn) -> HostPhoto:
    return HostPhoto(turn.apply(stored))
