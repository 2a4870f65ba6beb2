"""`Checkpoint`: a model as read from its files, in one form for every file format."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import prod
from pathlib import Path
from typing import Literal, Protocol

import numpy as np

from convserve.engine.backend import Precision
from convserve.engine.cut import OPEN, host_nodes, host_part
from convserve.engine.errors import ModelError, require
from convserve.engine.graph import Graph
from convserve.engine.ops import Array, Shape
from convserve.engine.window import Pair
from convserve.models.detector import Detector
from convserve.models.images.interpolation import Method
from convserve.models.images.preprocessing import Channels, Preprocessing
from convserve.models.sources.model_files import ModelFiles
from convserve.models.tensors import ANY_FLOATS, Signature, Tensors

InputSize = tuple[int, int, int]
"""Channels, height, width."""
Scores = Literal["softmax", "sigmoid", "none"]
TaskName = Literal["classification", "regression", "detection", "segmentation", "embedding", "image", "text"]
MaskScaling = Literal["classes", "classes-floor", "logits"]
MAX_CLASSES = 2**22


class Tail(Protocol):
    """Post-processing at the end of an exported file, such as NMS or argmax, which is cut off the graph.

    It runs on the host, and only for callers who want the file's own outputs. Tasks do their own post-processing.
    """

    chooses_boxes: bool
    reads_values: bool
    """Whether it reads the values of the model's inputs, and not only their shapes."""
    threshold: float | None
    iou: float | None

    def is_batched(self, inputs: Mapping[str, Shape], outputs: Mapping[str, Shape]) -> bool:
        """Whether each sample has its own row of the file's outputs, given the shapes of the inputs and the graph's."""

    def __call__(
        self, inputs: Mapping[str, Array], outputs: Mapping[str, Array], whole: bool = False
    ) -> Tensors:
        """The file's own outputs for a batch, from the graph's: a row for each sample, or else of one `whole` run."""


@dataclass(frozen=True)
class ImageOutput:
    """How to read an output that is an image."""

    channels: Channels
    channels_last: bool
    scale: int
    """How many times the input's size it has. 1 unless that is a whole number."""
    interpolation: Method
    """How it is resized to the photo."""
    ranges: tuple[tuple[float, float], ...]
    """Each channel's values for black and white. If empty, a grey image is stretched to its own extremes."""


@dataclass(frozen=True)
class Checkpoint:
    graph: Graph
    format: Literal["timm", "transformers", "onnx", "paddle"]
    architecture: str | None = None
    preprocessing: Preprocessing | None = None
    """If None, the model takes tensors but no images."""
    labels: tuple[str, ...] | None = None
    scores: Scores = "softmax"
    """The function that turns the main output into probabilities: `none` if the graph has applied it already."""
    why_no_images: str = "it comes with no preprocessing"
    """For a model without preprocessing: what is missing, and where to put it."""
    why_no_predictions: str = ""
    """If the output's meaning is ambiguous: what is unclear, and which setting would resolve it."""
    read_at: "Callable[[Pair], Checkpoint] | None" = field(default=None, compare=False)
    """If the model can take other input sizes: gives it at one, without reading its files again. See `at`."""
    own_size: Pair | None = None
    """The input height and width that the model's files state, even if the caller chose another size."""
    task: TaskName = "classification"
    output: str | None = None
    """The name of the main output, if it is not the first."""
    detector: Detector | None = None
    image_output: ImageOutput | None = None
    tail: Tail | None = None
    declared: Signature | None = None
    """What an ONNX file says of its inputs and outputs. For what a caller sees, use `signature`."""
    channels_last: bool = False
    """Whether the model's own input is [batch, height, width, channels]. The graph's is channels first, for photos."""
    mask_threshold: float = 0.5
    text_threshold: float = 0.5
    """The least score of a recognised line that a pipeline keeps."""
    classes_last: bool = False
    """Whether a segmenter's output is [batch, height, width, classes]."""
    mask_scaling: MaskScaling = "classes"
    """What is scaled to the photo: the `logits`, bilinearly, or the chosen `classes`, by nearest neighbours.

    `classes-floor` samples at a pixel's top left corner, as torch's "nearest" does, and not at its centre.
    """
    class_ids: tuple[str, ...] = ()
    """What the data set calls each class, such as WordNet's ids, where the labels give that beside the names."""
    warnings: tuple[str, ...] = ()
    """What was assumed while reading the files, and what results will leave out."""
    metadata: Mapping[str, str] = field(default_factory=dict, compare=False)
    """The keys and values that the exporter wrote into an ONNX file."""
    origin: ModelFiles | Path | None = field(default=None, compare=False)
    """The files of a timm or transformers model, or the path of an ONNX or Paddle program."""

    def __post_init__(self) -> None:
        if self.labels:
            object.__setattr__(self, "labels", tuple(map(encodable, self.labels)))
        object.__setattr__(self, "warnings", tuple(map(encodable, self.warnings)))
        object.__setattr__(self, "why_no_images", encodable(self.why_no_images))
        object.__setattr__(self, "why_no_predictions", encodable(self.why_no_predictions))
        object.__setattr__(self, "architecture", self.architecture and encodable(self.architecture))

    @property
    def main_output(self) -> str:
        """The name of the output from which results are made."""
        return self.output or next(iter(self.graph.outputs))

    @property
    def main_output_shape(self) -> Shape:
        return self.graph.outputs[self.main_output].shape

    @property
    def mask_shape(self) -> Shape:
        """A segmenter's output as [1, classes, height, width], whichever way the model gives it."""
        shape = self.main_output_shape
        if len(shape) == 3:
            return 1, *shape
        return (1, shape[3], *shape[1:3]) if self.classes_last else shape

    @property
    def box_tail(self) -> Tail | None:
        return self.tail if self.tail and self.tail.chooses_boxes else None

    @property
    def input_shapes(self) -> Mapping[str, Shape]:
        """The shapes of the model's own inputs."""
        order = (0, 2, 3, 1)
        return {
            x.name: tuple(x.shape[i] for i in order) if self.channels_last else x.shape
            for x in self.graph.inputs
        }

    def gpu_precision(self, asked: Precision) -> Precision:
        """The precision that a GPU runs it in: `auto` means fp32 for a detector that needs it, unless it is int8."""
        needs_fp32 = self.detector and self.detector.needs_fp32 and not self.graph.rounds_activations
        return "fp32" if asked == "auto" and needs_fp32 else asked

    def graph_inputs(self, inputs: Mapping[str, Array]) -> Mapping[str, Array]:
        """The inputs in the graph's layout (a batch axis, then channels), from inputs in the model's own layout."""
        if self.channels_last:
            return {name: np.ascontiguousarray(x.transpose(0, 3, 1, 2)) for name, x in inputs.items()}
        first = self.graph.inputs[0].shape
        lacks_batch = [x.ndim for x in inputs.values()] == [3] and len(first) == 4 and first[1] == 3
        return {name: x[None] for name, x in inputs.items()} if lacks_batch else inputs

    def own_outputs(self, inputs: Mapping[str, Array], outputs: Tensors, whole: bool = False) -> Tensors:
        """The outputs as the model's file defines them: the graph's, after any tail, and in the file's types."""
        outputs = self.tail(inputs, outputs, whole) if self.tail else outputs
        floats = {name: kind.dtype for name, kind in self.signature.outputs.items() if kind.dtype.kind == "f"}
        with np.errstate(over="ignore"):  # our own graph computes in float32
            narrowed = {
                name: y.astype(floats[name], copy=False)
                for name, y in outputs.items()
                if name in floats and y.dtype == np.float32
            }
        return outputs | narrowed

    @cached_property
    def output_shapes(self) -> Mapping[str, Shape]:
        """The shapes of the model's own outputs: the graph's, unless a tail follows it. An axis may be `OPEN`."""
        shapes = {name: value.shape for name, value in self.graph.outputs.items()}
        if self.tail is None:
            return shapes
        inputs = {name: np.zeros(shape, np.float32) for name, shape in self.input_shapes.items()}
        nothing, noise = (
            self.tail(inputs, {name: fill(shape, np.float32) for name, shape in shapes.items()})
            for fill in (np.zeros, np.random.default_rng(0).random)
        )
        return {
            name: tuple(m if m == n else OPEN for m, n in zip(y.shape, noise[name].shape, strict=False))
            for name, y in nothing.items()
        }

    @property
    def size(self) -> Shape:
        """The height and width of the graph's first input."""
        return self.graph.inputs[0].shape[2:]

    def at(self, size: Pair) -> "Checkpoint":
        """This model for one input size, with the same weights. Raises ModelError if it cannot take that size."""
        if size == self.size:
            sized = self
        elif self.read_at:
            sized = self.read_at(size)
        else:
            raise ModelError(f"its input is fixed at {list(self.size)}")
        recipe = self.preprocessing and self.preprocessing.at(size)
        return replace(self, graph=sized.graph, tail=sized.tail, preprocessing=recipe)

    @cached_property
    def signature(self) -> Signature:
        """The model's own inputs and outputs. If it can be read at other sizes, what those change is open."""
        part, declared = host_part(self.graph), self.declared or Signature({}, {})
        is_ragged = any(OPEN in shape for shape in self.output_shapes.values())
        batched = (not part or part.batched) and not is_ragged
        if batched and self.tail:
            heads = {name: value.shape for name, value in self.graph.outputs.items()}
            batched = self.tail.is_batched(self.input_shapes, heads)
        sides = () if not self.read_at else (1, 2) if self.channels_last else (2, 3)
        inputs, outputs = {}, {}
        for name, shape in self.input_shapes.items():
            kind = declared.inputs.get(name, ANY_FLOATS)
            lacks_batch_axis = kind.has_rank and len(kind.shape) != len(shape)
            is_as_declared = not batched and (lacks_batch_axis or OPEN in shape)
            inputs[name] = kind if is_as_declared else kind.narrowed(shape, sides, batched)
        for name, shape in self.output_shapes.items():
            kind = declared.outputs.get(name, ANY_FLOATS)
            follows_size = range(len(shape)) if sides and len(shape) > 2 else ()
            outputs[name] = kind.narrowed(shape, follows_size, batched) if batched else kind
        on_host = {value.name for value in host_nodes(self.graph)[0].inputs} if part else set()
        of_bytes = frozenset(name for name, kind in inputs.items() if kind.dtype == np.uint8)
        return Signature(inputs, outputs, batched, of_bytes - on_host)

    def at_each_size(self) -> list["Checkpoint"]:
        """One single-size checkpoint for each input size that is known in advance."""
        if not (recipe := self.preprocessing) or not (recipe.sizes or recipe.keep_shape):
            return [self]
        return [self.at(size) for size in recipe.sizes or [recipe.size]]


def vector_length(shape: Shape) -> int:
    """The length of a shape that is a vector of at most MAX_CLASSES numbers, ignoring axes of size 1. Otherwise 0."""
    return prod(shape) if prod(shape) == max(shape) <= MAX_CLASSES else 0


def require_channels(size: InputSize | None, channels: int) -> None:
    if size:
        require(size[0] == channels, f"it takes {channels} channels, not the input size's {size[0]}")


def encodable(text: str) -> str:
    """Escapes what UTF-8 cannot encode: lone surrogates, which come from JSON files and from non-UTF-8 file names."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()
