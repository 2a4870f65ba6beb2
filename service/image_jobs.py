"""The jobs that start from image files: classifying and tracing."""

from abc import ABC
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Self

from PIL import Image

from convserve.models.images import ImageError, open_image
from convserve.models.model import Model, Prepared
from convserve.models.model import Result as Classified
from convserve.models.trace import Trace
from convserve.service.errors import Refusal
from convserve.service.job import Job, Result
from convserve.service.limits import PixelBudget
from convserve.service.settings import Settings
from convserve.service.uploads import read_uploads

Opened = tuple[str, Image.Image]


class ImageJob(Job[Result], ABC):
    def __init__(self, model: Model, settings: Settings, pixels: PixelBudget) -> None:
        super().__init__(model)
        self._preprocessing = model.require_preprocessing()
        self._settings = settings
        self._pixels = pixels

    def split(self, body: bytes) -> list[Opened]:
        opened = []
        for upload in read_uploads(body, self._settings.max_images):
            with _blaming(upload.label):
                opened.append((upload.label, open_image(upload.data, self._settings.max_pixels)))
        return opened

    def prepare(self, piece: Opened) -> Prepared:
        label, image = piece
        height, width = self._preprocessing.crop(image.height, image.width).resized
        pixels = max(image.height * image.width, height * width)
        # One that resizing takes over the limit is refused undecoded, and need not wait for room first.
        with self._pixels.hold(pixels if pixels <= self._settings.max_pixels else 0), _blaming(label):
            try:
                return self.model.prepare(image, self._settings.max_pixels)
            finally:
                image.close()


class Classification(ImageJob[Classified]):
    def __init__(
        self,
        model: Model,
        settings: Settings,
        pixels: PixelBudget,
        top_k: int,
        embedding: bool,
        heatmap: bool,
    ) -> None:
        super().__init__(model, settings, pixels)
        model.require(top_k=top_k, embedding=embedding, heatmap=heatmap)
        self.top_k, self.embedding, self.heatmap = top_k, embedding, heatmap

    def run(self, jobs: Sequence[Self], prepared: Sequence[Prepared]) -> list[Classified]:
        """Computes the most that any job asks for. Each reply takes its own share of that."""
        return self.model.classify(
            prepared,
            max(job.top_k for job in jobs),
            embedding=any(job.embedding for job in jobs),
            heatmap=any(job.heatmap for job in jobs),
        )


class Tracing(ImageJob[Trace]):
    batches = False

    def split(self, body: bytes) -> list[Opened]:
        opened = super().split(body)
        if len(opened) > 1:
            raise Refusal(400, f"a trace takes one image, not {len(opened)}")
        return opened

    def run(self, jobs: Sequence[Self], prepared: Sequence[Prepared]) -> list[Trace]:
        return [self.model.trace(prepared[0])]


@contextmanager
def _blaming(label: str) -> Iterator[None]:
    try:
        yield
    except ImageError as error:
        raise type(error)(f"{label}: {error}") from None
