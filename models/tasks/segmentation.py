"""Semantic segmentation: a class for each pixel of a photo.

The device chooses the classes at the model's own size. The host then scales that mask to the photo or, if the model's
library scales the logits first, chooses again along the mask's edges (`logit_scaling.py`).
"""

import base64
import colorsys
import io
from collections.abc import Sequence
from dataclasses import dataclass, field
from math import floor, inf, log, prod
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from convserve.engine.cut import ragged
from convserve.engine.errors import InputError
from convserve.engine.graph import Graph
from convserve.engine.ops import Reshape, Resize, Shape, Transpose
from convserve.engine.selections import LEVELS, ArgMax, Levels
from convserve.engine.tracer import Tracer
from convserve.engine.window import Pair
from convserve.models.checkpoint import Checkpoint
from convserve.models.images.preprocessing import Geometry
from convserve.models.tasks.logit_scaling import PixelBox, edge_pixels, scaled_classes
from convserve.models.tasks.task import Outputs, Result, Table, Task, fraction

MASK = "segmentation:mask"
CHANNEL = "segmentation:channel"
"""The output of a one-channel model, flattened so that a GPU stores it without padding."""
UNSEEN = 255
"""In a mask, a pixel that the model's crop left out."""
_MASK_OPACITY = 0.5

# Black for class 0, then hues a golden angle apart, so that neighbouring indices differ most.
_PALETTE = bytes(3) + bytes(
    round(255 * part)
    for index in range(255)
    for part in colorsys.hsv_to_rgb(index * 0.381966 % 1, 0.75, 0.95)
)
_COLUMNS = "index", "label", "fraction"


@dataclass(frozen=True)
class MaskOptions:
    threshold: float | None = field(default=None, metadata={"ge": 0, "le": 1})


@dataclass(frozen=True)
class Segment:
    index: int
    label: str
    fraction: float
    """The fraction of the photo's pixels that have this class."""


@dataclass(frozen=True)
class Segmented(Result):
    can_draw = True
    has_png = True

    mask: str = field(repr=False)
    """A palette PNG of the photo's size, in base64, whose values are class indices."""
    segments: list[Segment]
    """The classes that the mask has, largest first."""

    @property
    def pixels(self) -> NDArray[np.uint8]:
        """The mask as [height, width]."""
        return np.asarray(self._mask_image())

    def to_png(self) -> bytes:
        return base64.b64decode(self.mask)

    def png_fields(self) -> dict[str, object]:
        return {"classes": [segment.index for segment in self.segments]}

    def to_table(self) -> Table:
        return Table(_COLUMNS, [(s.index, s.label, s.fraction) for s in self.segments])

    def to_text(self) -> list[str]:
        return [f"{each.fraction:8.2%}  {each.label}" for each in self.segments]

    def draw(self, photo: Image.Image) -> Image.Image:
        """Tints every class but the first, which is usually the background, and dims what the model did not see."""
        mask = self._mask_image()
        colours = mask.convert("RGB")
        colours.paste("black", mask=Image.fromarray((pixels := np.asarray(mask)) == UNSEEN))
        return Image.composite(
            Image.blend(photo, colours, _MASK_OPACITY), photo, Image.fromarray(pixels != 0)
        )

    def _mask_image(self) -> Image.Image:
        return Image.open(io.BytesIO(self.to_png()))


class Segmentation(Task[MaskOptions, Segmented]):
    """Gives each pixel its best channel. With one channel, a pixel is class 1 if it exceeds a threshold."""

    name = "segmentation"
    produces = "masks"
    postprocess_is_slow = True
    options_type = MaskOptions
    result_type = Segmented
    columns = _COLUMNS

    def __init__(self, model_name: str, checkpoint: Checkpoint) -> None:
        super().__init__(model_name, checkpoint)
        channels = checkpoint.mask_shape[1]
        self._classes_last, self._scores = checkpoint.classes_last, checkpoint.scores
        self._scales_logits = checkpoint.mask_scaling == "logits"
        self._samples_corners = checkpoint.mask_scaling == "classes-floor"
        self.reduces_in_place = self._scales_logits and channels > 1
        if self._scales_logits:  # every pixel may be at an edge
            self.max_output_bytes = prod(checkpoint.mask_shape[2:]) * (1 + 4 * channels)
        else:
            self.max_output_bytes = prod(checkpoint.size)
        self._threshold = checkpoint.mask_threshold if channels == 1 else None
        if channels == 1:
            self.labels = ("background", *(checkpoint.labels or ["foreground"]))[-2:]
        else:
            self.labels = checkpoint.labels or tuple(map(str, range(channels)))

    @staticmethod
    def graph_for(checkpoint: Checkpoint) -> Graph:
        graph, size = checkpoint.graph, checkpoint.graph.inputs[0].shape[2:]
        tracer, scores = Tracer.after(graph), graph.outputs[checkpoint.main_output]
        shape = checkpoint.mask_shape
        if shape[1] == 1 and checkpoint.mask_scaling == "logits":
            channel = tracer.apply(CHANNEL, Reshape((1, *shape[2:])), scores)
            return tracer.graph(graph.outputs, {CHANNEL: channel})
        if shape[1] > 1 and checkpoint.classes_last:
            node = graph.producers.get(scores)
            if node and node.op == Transpose((0, 2, 3, 1)):  # the network's own last step
                scores = node.inputs[0]
            else:
                scores = tracer.apply("segmentation:classes", Transpose((0, 3, 1, 2)), scores)
        elif scores.shape != shape:
            scores = tracer.apply(CHANNEL, Reshape(shape), scores)
        if shape[2:] != size and checkpoint.mask_scaling != "logits":
            scores = tracer.apply("segmentation:resize", Resize((size[0], size[1]), "linear"), scores)
        choice = (
            ArgMax() if scores.shape[1] > 1 else Levels("none" if checkpoint.scores == "none" else "sigmoid")
        )
        return tracer.graph(graph.outputs, {MASK: tracer.apply(MASK, choice, scores)})

    def check_options(self, options: MaskOptions) -> MaskOptions:
        self.require_preprocessing()
        if self._threshold is not None:
            return MaskOptions(fraction("threshold", options.threshold, self._threshold))
        if options.threshold is not None:
            raise InputError(
                f"{self.model_name} has no threshold: each pixel gets the best of {self.classes} classes"
            )
        return options

    def needed_outputs(self, options: MaskOptions) -> tuple[str, ...]:
        if not self._scales_logits:
            return (MASK,)
        return (MASK, self.output) if self._threshold is None else (CHANNEL,)

    def reduce(self, graph: Graph, outputs: Outputs) -> Outputs:
        """Keeps only the logits along each mask's edges, as [pixels, classes]. The others cannot change the mask."""
        if not self.reduces_in_place:
            return outputs
        kept = {name: array.copy() for name, array in outputs.items() if name != self.output}
        if self.output in outputs:
            logits = outputs[self.output] if self._classes_last else np.moveaxis(outputs[self.output], 1, -1)
            masks = kept[MASK] = kept[MASK].reshape(logits.shape[:3])
            at_edges = [each[edge_pixels(mask)] for each, mask in zip(logits, masks, strict=True)]
            kept[self.output] = ragged(at_edges)
        return kept

    def result_bytes(self, options: MaskOptions) -> int:
        return super().result_bytes(options) + self.classes * self._entry_bytes

    def extra_result_bytes(self, result: object) -> int:
        """A mask's size depends on its photo and on how well it compresses. It is copied twice on its way out."""
        return 3 * len(result.mask) if isinstance(result, Segmented) else 0

    def result_pixels(self, geometry: Geometry) -> int:
        """A mask takes up to 3 bytes a pixel to make, so four of its pixels count as one."""
        return prod(geometry.size) // 4

    def describe(self) -> dict[str, object]:
        return super().describe() | {"threshold": self._threshold}

    def _results(
        self, outputs: Outputs, geometries: Sequence[Geometry], options: Sequence[MaskOptions]
    ) -> list[Segmented]:
        return [
            self._segment({name: array[row] for name, array in outputs.items()}, geometry, asked.threshold)
            for row, (geometry, asked) in enumerate(zip(geometries, options, strict=True))
        ]

    def _segment(self, outputs: Outputs, geometry: Geometry, threshold: float | None) -> Segmented:
        """One photo's result, from its own row of each output."""
        seen, source = geometry.visible_region
        size = seen[2] - seen[0], seen[3] - seen[1]
        scale = self._scale_logits if self._scales_logits else self._scale_classes
        mask = scale(outputs, threshold, geometry.crop.size, source, size)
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
            base64.b64encode(file.getbuffer()).decode(), segments, **self.common_fields(geometry, *warnings)
        )

    def _scale_classes(
        self, outputs: Outputs, threshold: float | None, input_size: Shape, source: PixelBox, size: Pair
    ) -> Image.Image:
        """Resizes the part `source` of the input's mask to `size` (width, height), by nearest neighbours."""
        classes: NDArray[Any] = outputs[MASK].reshape(input_size)
        if threshold is not None:
            classes = (classes > floor(threshold * LEVELS + 1e-6)).view(np.uint8)
        if self._samples_corners:
            columns, lines = (_under_corners(source[axis], source[axis + 2], size[axis]) for axis in (0, 1))
            return Image.fromarray(classes.take(columns, 1).take(lines, 0))
        return Image.fromarray(classes).resize(size, Image.Resampling.NEAREST, source)

    def _scale_logits(
        self, outputs: Outputs, threshold: float | None, input_size: Shape, source: PixelBox, size: Pair
    ) -> Image.Image:
        """Like `_scale_classes`, but resizes the logits bilinearly and then picks the classes."""
        height, width = outputs[MASK if threshold is None else CHANNEL].shape
        if threshold is None:
            classes, at_edges = np.asarray(outputs[MASK], np.uint8), outputs[self.output]
        else:  # as two classes: 0 for the background, and the channel minus its threshold
            least = threshold if self._scores == "none" else _logit(threshold)
            margins = outputs[CHANNEL] - np.float32(least)
            classes = (margins > 0).view(np.uint8)
            at_edges = np.pad(margins[edge_pixels(classes), None], [(0, 0), (1, 0)])
        window = np.multiply(source, (width, height) * 2) / (input_size[::-1] * 2)
        return Image.fromarray(scaled_classes(classes, at_edges, tuple(window.tolist()), size))


def _under_corners(start: float, stop: float, count: int) -> NDArray[np.intp]:
    """Which of the pixels from `start` to `stop` each of `count` begins in. It rounds in fp32, as torch does."""
    step = np.float32(stop - start) / np.float32(count)
    offsets = np.minimum(np.floor(np.arange(count, dtype=np.float32) * step), stop - start - 1)
    return np.asarray(start + offsets, np.intp)


def _logit(probability: float) -> float:
    if probability in (0, 1):
        return inf if probability else -inf
    return log(probability / (1 - probability))
