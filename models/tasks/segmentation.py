"""A class for each pixel of a photo. The device chooses them at the input's size, and the host scales the mask."""

import base64
import colorsys
import io
from collections.abc import Sequence
from dataclasses import dataclass, field
from math import ceil, floor, prod

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from convserve.engine.errors import InputError
from convserve.engine.graph import Graph
from convserve.engine.ops import Reshape, Resize
from convserve.engine.selections import LEVELS, ArgMax, Levels
from convserve.engine.tracer import Tracer
from convserve.models.checkpoint import Checkpoint
from convserve.models.images.preprocessing import Geometry
from convserve.models.tasks.task import Answer, Outputs, Task, fraction

MASK = "segmentation:mask"
UNSEEN = 255
"""In a mask, a pixel that the model's crop left out."""

# Black for class 0, then hues a golden angle apart, so that neighbouring indices differ most.
_PALETTE = bytes(3) + bytes(
    round(255 * part)
    for index in range(255)
    for part in colorsys.hsv_to_rgb(index * 0.381966 % 1, 0.75, 0.95)
)


@dataclass(frozen=True)
class MaskOptions:
    threshold: float | None = field(default=None, metadata={"ge": 0, "le": 1})


@dataclass(frozen=True)
class Segment:
    index: int
    label: str
    fraction: float
    """Its share of the photo's pixels."""


@dataclass(frozen=True)
class Segmented(Answer):
    mask: str = field(repr=False)
    """A palette PNG of the photo's size, in base64, whose values are class indices."""
    segments: list[Segment]
    """The classes that the mask has, largest first."""

    @property
    def pixels(self) -> NDArray[np.uint8]:
        """The mask as [height, width]."""
        return np.asarray(Image.open(io.BytesIO(base64.b64decode(self.mask))))


class Segmentation(Task[MaskOptions, Segmented]):
    """Takes each pixel's best channel or, of a single channel, class 1 where it exceeds a threshold."""

    name = "segmentation"
    draws = True
    options_type = MaskOptions
    result_type = Segmented

    def __init__(self, model_name: str, checkpoint: Checkpoint) -> None:
        super().__init__(model_name, checkpoint)
        shape = checkpoint.graph.outputs[self.output].shape
        channels = shape[1] if len(shape) == 4 else 1
        self._cells = prod(checkpoint.graph.inputs[0].shape[2:])
        self._threshold = checkpoint.mask_threshold if channels == 1 else None
        if channels == 1:
            self.labels = ("background", *(checkpoint.labels or ["foreground"]))[-2:]
        else:
            self.labels = checkpoint.labels or tuple(map(str, range(channels)))

    @staticmethod
    def graph_for(checkpoint: Checkpoint) -> Graph:
        graph, size = checkpoint.graph, checkpoint.graph.inputs[0].shape[2:]
        tracer, scores = Tracer.after(graph), graph.outputs[checkpoint.scored]
        if len(scores.shape) == 3:
            scores = tracer.apply("segmentation:channel", Reshape((1, *scores.shape)), scores)
        if scores.shape[2:] != size:
            scores = tracer.apply("segmentation:resize", Resize((size[0], size[1]), "linear"), scores)
        choice = (
            ArgMax() if scores.shape[1] > 1 else Levels("none" if checkpoint.scores == "none" else "sigmoid")
        )
        return tracer.graph(graph.outputs, {MASK: tracer.apply(MASK, choice, scores)})

    def check(self, options: MaskOptions) -> MaskOptions:
        self.require_preprocessing()
        if self._threshold is not None:
            return MaskOptions(fraction("threshold", options.threshold, self._threshold))
        if options.threshold is not None:
            raise InputError(
                f"{self.model_name} has no threshold: each pixel gets the best of {self.classes} classes"
            )
        return options

    def needs(self, options: MaskOptions) -> tuple[str, ...]:
        return (MASK,)

    def result_bytes(self, options: MaskOptions) -> int:
        return super().result_bytes(options) + self._cells + self.classes * self._entry_bytes

    def drawn_bytes(self, result: object) -> int:
        """A mask's size depends on its photo and on how well it compresses. It is copied twice on its way out."""
        return 3 * len(result.mask) if isinstance(result, Segmented) else 0

    def describe(self) -> dict[str, object]:
        return super().describe() | {"threshold": self._threshold}

    def gist(self, result: Segmented) -> Segmented:
        return result

    def _results(
        self, outputs: Outputs, geometries: Sequence[Geometry], options: Sequence[MaskOptions]
    ) -> list[Segmented]:
        return list(map(self._segment, outputs[MASK], geometries, options))

    def _segment(self, flat: np.ndarray, geometry: Geometry, options: MaskOptions) -> Segmented:
        seen, source = _shared_part(geometry)
        if options.threshold is not None:
            flat = (flat > floor(options.threshold * LEVELS + 1e-6)).view(np.uint8)
        size = seen[2] - seen[0], seen[3] - seen[1]
        mask = Image.fromarray(flat.reshape(geometry.crop.size)).resize(
            size, Image.Resampling.NEAREST, source
        )
        warnings = []
        if size != geometry.size:
            part, mask = mask, Image.new("L", geometry.size, UNSEEN)
            mask.paste(part, seen)
            warnings.append(f"the model's crop covers only {list(seen)}: outside it, the mask is {UNSEEN}")
        counts, pixels = mask.histogram()[: self.classes], mask.width * mask.height
        segments = [Segment(index, self.labels[index], n / pixels) for index, n in enumerate(counts) if n]
        segments.sort(key=lambda segment: -segment.fraction)
        mask.putpalette(_PALETTE if warnings else _PALETTE[: 3 * self.classes])  # fewer colours, fewer bits
        mask.save(file := io.BytesIO(), "PNG", compress_level=1)
        return Segmented(
            base64.b64encode(file.getbuffer()).decode(), segments, **self.about(geometry, *warnings)
        )


def _shared_part(geometry: Geometry) -> tuple[tuple[int, int, int, int], tuple[float, float, float, float]]:
    """What the photo and the input both show, as a box in the photo's pixels and as one in the input's."""
    (height, width), (top, left), (rows, columns) = (
        geometry.crop.resized,
        geometry.crop.corner,
        geometry.crop.size,
    )
    source = max(-left, 0), max(-top, 0), min(width - left, columns), min(height - top, rows)
    x0, y0, x1, y1 = np.multiply(np.clip(geometry.box, 0, 1), geometry.size * 2).tolist()
    return (floor(x0), floor(y0), ceil(x1), ceil(y1)), source
