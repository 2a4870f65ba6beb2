"""Maps which parts of a photo support a class: Grad-CAM at a layer, or each pixel's saliency."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, Literal

import numpy as np
from PIL import Image, ImageOps

from convserve.engine.errors import InputError
from convserve.engine.graph import Graph, Node, Value
from convserve.engine.ops import Activation, Array, Quantize, Reshape, Softmax
from convserve.models.images.preprocessing import Box, Geometry
from convserve.models.tasks.classification import Classification
from convserve.models.tasks.head import find_head, stretched
from convserve.models.tasks.task import Result, Table, Task

Method = Literal["gradcam", "saliency"]

_SHADES = " ░▒▓█"
_SKETCH_COLUMNS = 28
_OPACITY = 0.6


@dataclass(frozen=True)
class ExplainOptions:
    """What to explain. Use `explain_options` to get checked ones."""

    index: int | None
    """The class's index, or None for each photo's top class."""
    layer: str | None
    method: Method


@dataclass(frozen=True)
class Explanation(Result):
    can_draw = True

    index: int
    label: str
    method: Method
    layer: str
    """The layer whose output is mapped or, for saliency, the input."""
    values: Array
    """[height, width]: the map over `box`, rescaled from `range` to [0, 1]."""
    range: tuple[float, float]
    """The map's minimum and maximum before rescaling. Both are 0 if no part of the image supports the class."""
    box: Box

    def to_table(self) -> Table:
        """The map itself, row by row."""
        return Table(list(map(str, range(self.values.shape[1]))), self.values.tolist())

    def to_text(self) -> list[str]:
        """A title, and a sketch of the map in shaded blocks."""
        height, width = self.values.shape
        lines = round(_SKETCH_COLUMNS * height / width / 2)  # a terminal's cells are twice as tall as wide
        size = _SKETCH_COLUMNS, min(max(lines, 1), _SKETCH_COLUMNS)
        cells = np.asarray(self._grey().resize(size, Image.Resampling.BILINEAR), int)
        rows = ("".join(_SHADES[cell] for cell in row) for row in cells * len(_SHADES) // (cells.max() + 1))
        method = "Saliency" if self.method == "saliency" else f"Grad-CAM at {self.layer}"
        title = f"{method} for {self.label} (class {self.index}), {width}×{height}"
        if self.method == "gradcam" and self.range[1] == 0:
            title += ", and no part of the image supports this class"
        return [title, *(f"│{row}│" for row in rows)]

    def draw(self, photo: Image.Image) -> Image.Image:
        """The photo is coloured by the map inside the model's crop, and darkened outside it."""
        (height, width), (left, top, right, bottom) = self.values.shape, self.box
        across, down = width / (right - left), height / (bottom - top)
        whole_photo = -left * across, -top * down, (1 - left) * across, (1 - top) * down
        heat = self._grey().transform(
            photo.size, Image.Transform.EXTENT, whole_photo, Image.Resampling.BILINEAR
        )
        return Image.blend(photo, ImageOps.colorize(heat, "#000004", "#fcffa4", "#bc3754"), _OPACITY)

    def _grey(self) -> Image.Image:
        return Image.fromarray(np.round(255 * self.values).astype(np.uint8))


def explain_options(
    task: Task[Any, Any], target: int | str | None, layer: str | None, method: Method
) -> ExplainOptions:
    """Checks a request as far as is possible without the graph. `target` is a class's index or its label."""
    task.require_preprocessing()
    if not isinstance(task, Classification) or not task.classes:
        raise InputError(f"{task.model_name} is not a classifier, so it has no Grad-CAM or saliency map")
    if method not in ("gradcam", "saliency"):
        raise InputError(f"the method must be gradcam or saliency, not {method!r}")
    if method == "saliency" and layer is not None:
        raise InputError("saliency is for the input's pixels, so it takes no layer")
    return ExplainOptions(None if target is None else _class_index(task.labels, target), layer, method)


def _class_index(labels: Sequence[str], target: int | str) -> int:
    """The index of the class that `target` names. Digits are tried as an index first, so every class can be named."""
    text = str(target)
    found = [index for index in range(len(labels)) if str(index) == text]
    found = found or [index for index, label in enumerate(labels) if label == target]
    if not found:
        raise InputError(f"there is no class {text[:200]!r}: give a label, or an index below {len(labels)}")
    if len(found) > 1:
        raise InputError(f"the classes {found[:10]} share the label {text[:200]!r}: give an index")
    return found[0]


def logits_of(graph: Graph, output: str) -> Value:
    """The output before any softmax or sigmoid of its own, which would flatten a confident class's gradient."""
    value = graph.outputs[output]
    while True:
        match graph.producers.get(value):
            case Node(Reshape() | Quantize(), (before,)):
                value = before
            case Node(Softmax() | Activation("Sigmoid"), (logits,)):
                return logits
            case _:
                return value


def mapped_layer(graph: Graph, output: str, question: ExplainOptions) -> Value:
    """The layer to map. By default it is the input of the head's pool, or else the last layer with spatial axes."""
    if question.method == "saliency":
        return graph.inputs[0]
    if question.layer is not None:
        if len((value := graph.find(question.layer)).shape) != 4:
            raise InputError(f"{value.name} has no height and width to map: its shape is {list(value.shape)}")
        return value
    if head := find_head(graph, output):
        return head.pool.inputs[0]
    values = [*graph.inputs, *graph.ending_at({output: graph.outputs[output]}).producers]
    return next((x for x in reversed(values) if len(x.shape) == 4 and prod(x.shape[2:]) > 1), values[0])


@dataclass(frozen=True)
class RawMap:
    """One photo's map, before it is rescaled to [0, 1]."""

    index: int
    layer: str
    values: Array

    @classmethod
    def of(cls, method: Method, index: int, layer: str, activation: Array, gradient: Array) -> "RawMap":
        """Computes the map from the layer's output and the logit's gradient for it, both [channels, height, width].

        Grad-CAM (Selvaraju et al., 2017) weights each channel by its mean gradient, then applies a ReLU to drop the
        evidence against the class. Saliency (Simonyan et al., 2014) is each pixel's largest absolute gradient.
        """
        if method == "saliency":
            return cls(index, layer, np.abs(gradient).max(0))
        return cls(index, layer, np.einsum("chw,c->hw", activation, gradient.mean((1, 2))).clip(min=0))

    def explanation(self, task: Task[Any, Any], method: Method, geometry: Geometry) -> Explanation:
        limits = float(self.values.min()), float(self.values.max())
        named = self.index, task.labels[self.index], method, self.layer
        return Explanation(
            *named, stretched(self.values), limits, geometry.box, **task.common_fields(geometry)
        )
