"""What a front end sends to an engine to have a model run, and what the engine sends back."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from convserve.engine.decoded import RegionInput
from convserve.engine.ops import Shape
from convserve.models.tasks.explanation import ExplainOptions
from convserve.models.tasks.task import Cutoff

Tensors = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class Predict:
    """Computes the outputs from which the task makes a photo's result."""

    outputs: tuple[str, ...]
    cutoff: Cutoff | None


@dataclass(frozen=True)
class RunPhoto:
    """Computes a photo's outputs as the model's file defines them."""


@dataclass(frozen=True)
class RunTensors:
    """Computes the model file's outputs for input tensors, which are concatenated in the item's data."""

    row_types: Mapping[str, tuple[str, Shape]]
    """For each input, its dtype and the shape of one row."""


@dataclass(frozen=True)
class TracePhoto:
    """Runs a photo one step at a time, and times each step."""


@dataclass(frozen=True)
class Explain:
    """Computes a photo's Grad-CAM or saliency map."""

    options: ExplainOptions


@dataclass(frozen=True)
class PredictWithLayers:
    """Computes what `predict` does, and the outputs of some inner layers."""

    predict: Predict
    layers: tuple[str, ...]


@dataclass(frozen=True)
class KeepPhoto:
    """Decodes a whole JPEG on the GPU, and keeps it there under the item's id, until that is cancelled."""


class KeptRegion(NamedTuple):
    """An item's input that the engine cuts from a photo that it keeps."""

    photo_id: int
    wanted: RegionInput


Operation = Predict | RunPhoto | RunTensors | TracePhoto | Explain | PredictWithLayers | KeepPhoto
INSPECTIONS = Explain, PredictWithLayers
"""Operations that may first compile kernels, for seconds. They have their own queue, so predictions don't wait."""
LAYER_PREFIX = "convserve.layer:"
"""Marks an inner layer's name among the outputs of `PredictWithLayers`."""


class Run(NamedTuple):
    """Asks an engine to run one item: a photo, or up to a batch of tensors."""

    id: int
    model_id: int
    operation: Operation
    rows: int
    data: tuple[int, int] | bytes | KeptRegion
    """Where the input starts and ends in the front end's shared memory or, if that was full, the input itself.

    A region of a photo that the engine keeps needs no bytes, only its description.
    """
    is_first: bool
    """Whether this is its request's first item. The request stops counting as queued when that starts."""
    deadline: float
    """The request's, by `time.monotonic`."""
    may_plan: bool
    """Whether the engine is to plan the item's input size if it has to. Otherwise it answers with NotPlanned."""
    network: int = 0
    """Which of a pipeline's networks is to run it."""


class Cancel(NamedTuple):
    """Asks an engine to drop an item, unless it has started. A photo that it keeps is freed once no item needs it."""

    id: int


class Dropped(NamedTuple):
    """Tells a front end that these items will not run. Every item gets either this or a `RunDone`."""

    ids: list[int]


class RunDone(NamedTuple):
    """One batch's results, for the items in it that came from one front end."""

    ids: list[int]
    result: Any
    """These items' rows of each output, from `pack`; or a trace, a map or an exception."""
    decode_failed: list[int]
    """Which of these rows are JPEGs that the GPU could not decode. Their outputs mean nothing."""
    started: float
    seconds: float
    batch_size: int
    """The rows in the whole batch, with those of other front ends."""


def pack(tensors: Tensors) -> list[tuple[str, str, Shape, Any]]:
    """Each array's name, type, shape and bytes, which pickle quickly. A ragged array stands in for its bytes."""
    return [
        (name, x.dtype.str, x.shape, x if x.dtype == object else x.tobytes()) for name, x in tensors.items()
    ]


def unpack(arrays: list[tuple[str, str, Shape, Any]]) -> Tensors:
    return {
        name: np.ndarray(shape, dtype, data) if isinstance(data, bytes) else data
        for name, dtype, shape, data in arrays
    }


def slice_rows(tensors: Mapping[str, NDArray[Any]], start: int, end: int) -> Tensors:
    return {name: array[start:end] for name, array in tensors.items()}
