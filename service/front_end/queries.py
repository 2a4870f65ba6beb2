"""What a request can ask of a model. A query says how to decode a photo, what to run, and how to make the result."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise
from math import prod
from typing import Any, NamedTuple

from convserve.engine.errors import InputError
from convserve.engine.graph import find_layer
from convserve.engine.pictures import PictureFactory
from convserve.models.images.photos import Photo
from convserve.models.images.preprocessing import Geometry, Preprocessing
from convserve.models.images.preview import preview as make_preview
from convserve.models.tasks.explanation import ExplainOptions
from convserve.models.tasks.task import NUMBER_BYTES, Result
from convserve.service.shared.messages import (
    LAYER_PREFIX,
    Explain,
    KeepPhoto,
    Operation,
    Predict,
    PredictWithLayers,
    RunPhoto,
    RunTensors,
    Tensors,
    TracePhoto,
    slice_rows,
)
from convserve.service.shared.state import ModelInfo


class Sample(NamedTuple):
    """What postprocessing needs to know about one item of a batch."""

    rows: int
    geometry: Geometry | None
    options: Any


Postprocess = Callable[[ModelInfo, Any, Sequence[Sample]], Sequence[Any]]
"""Turns an engine's outputs for some items into a result, or an exception, for each item."""


@dataclass(frozen=True)
class Query:
    operation: Operation | None
    """None if the decoded photo is itself the result."""
    postprocess: Postprocess
    options: Any = None
    result_bytes: int = 0
    """About the most memory that one photo's result takes to make and send, apart from the next two fields'."""
    result_bytes_per_pixel: float = field(default=0, kw_only=True)
    """What a map or a layer adds for each pixel of the input, if the input's size is not known until it is decoded."""
    extra_result_bytes: Callable[[Any], int] = field(default=lambda result: 0, kw_only=True)
    """What a finished result adds, where its size cannot be known before, as with a PNG."""
    output_bytes: int = 0
    """An upper bound on one photo's raw outputs at the first input size, if they can be large."""
    preprocessing: Preprocessing | None = None
    """None if the query is for tensors."""
    picture_factory: PictureFactory = PictureFactory()  # noqa: RUF009
    """How much of the work on a photo is left to the device. By default, none."""
    decode: Callable[[Photo], Any] | None = None
    """If set, the decoder process calls this on the photo instead of preparing the model's input."""
    may_plan: bool = False
    """Whether an engine that has no plan for the input's size makes one, on a thread of its own."""
    network: int = 0
    """Which of a pipeline's networks runs it."""

    @property
    def uses_regions(self) -> bool:
        """Whether `regions.py` makes the result, from many runs. The operation then only decodes the photo."""
        return isinstance(self.operation, KeepPhoto)


@dataclass(frozen=True)
class WithActivations:
    """A task's result, and the outputs of some inner layers."""

    result: Result
    activations: Tensors

    def to_json(self) -> dict[str, Any]:
        return self.result.to_json() | {"activations": self.activations}


def prediction(model: ModelInfo, options: object) -> Query:
    """The result of the model's task, for options that the task has checked."""
    task = model.task
    if task.uses_regions(options):
        return Query(
            KeepPhoto(),
            _as_it_is,
            options,
            task.result_bytes(options),
            preprocessing=task.require_preprocessing(),
            picture_factory=model.picture_factory,
        )
    return Query(
        Predict(task.needed_outputs(options), task.cutoff(options)),
        _task_results,
        options,
        task.result_bytes(options),
        task.max_output_bytes,
        task.require_preprocessing(),
        model.picture_factory,
        extra_result_bytes=task.extra_result_bytes,
    )


def region_prediction(model: ModelInfo, network: int, options: object) -> Query:
    """One of the model's networks' results, for one of a photo's many regions."""
    task = (own := model.networks[network]).task
    return replace(
        prediction(own, options),
        network=network,
        result_bytes=task.region_bytes(options),
        extra_result_bytes=task.extra_region_bytes,
    )


def prediction_with_layers(model: ModelInfo, options: object, layers: Sequence[str]) -> Query:
    query, sizes, layers = prediction(model, options), model.task.layer_sizes, tuple(dict.fromkeys(layers))
    if not isinstance(query.operation, Predict):
        raise InputError("layers gives the outputs of one run, but tiles and pipelines take many")
    layer_bytes = NUMBER_BYTES * sum(sizes[find_layer(sizes, name)] for name in layers)
    return replace(
        _with_spatial_result(query, layer_bytes),
        operation=PredictWithLayers(query.operation, layers),
        postprocess=_results_with_activations,
        extra_result_bytes=lambda both: query.extra_result_bytes(both.result),
        picture_factory=PictureFactory(),  # the graphs for inspections take tensors, so the host decodes and crops
    )


def explanation(model: ModelInfo, options: ExplainOptions) -> Query:
    if options.layer is not None:
        find_layer(model.task.layer_sizes, options.layer)
    preprocessing = model.task.require_preprocessing()
    query = Query(Explain(options), _explanations, options, preprocessing=preprocessing)
    return _with_spatial_result(query, NUMBER_BYTES * prod(preprocessing.size))  # the finest map


def _with_spatial_result(query: Query, size: int) -> Query:
    """Counts a part of the result that takes `size` bytes at the first input size, and grows with the input."""
    recipe = query.preprocessing
    if recipe and (recipe.keep_shape or recipe.sizes):
        return replace(query, result_bytes_per_pixel=size / prod(recipe.size))
    return replace(query, result_bytes=query.result_bytes + size)


def traces(model: ModelInfo) -> list[Query]:
    """One for each of the model's networks."""
    return [
        Query(
            TracePhoto(),
            _as_it_is,
            preprocessing=each.task.require_preprocessing(),
            picture_factory=each.picture_factory,
            network=network,
        )
        for network, each in enumerate(model.networks)
    ]


def preview(model: ModelInfo) -> Query:
    """The photo as a small, upright JPEG."""
    return Query(None, _as_it_is, preprocessing=model.task.require_preprocessing(), decode=make_preview)


def photo_outputs(model: ModelInfo) -> Query:
    """A photo's raw output tensors. It is resized to the model's first input size, to match the declared shapes."""
    preprocessing = model.task.require_preprocessing()
    preprocessing = preprocessing.at(preprocessing.size)
    return Query(
        RunPhoto(), split_outputs, preprocessing=preprocessing, picture_factory=model.picture_factory
    )


def tensor_outputs(inputs: Tensors) -> Query:
    """The raw output tensors for any rows of these inputs."""
    row_types = {name: (array.dtype.str, array.shape[1:]) for name, array in inputs.items()}
    return Query(RunTensors(row_types), split_outputs)


def split_outputs(model: ModelInfo, outputs: Tensors, samples: Sequence[Sample]) -> list[Tensors]:
    """Each item's own rows of the outputs."""
    bounds = accumulate([sample.rows for sample in samples], initial=0)
    return [slice_rows(outputs, start, end) for start, end in pairwise(bounds)]


def _task_results(model: ModelInfo, outputs: Tensors, samples: Sequence[Sample]) -> Sequence[Any]:
    _, geometries, options = zip(*samples, strict=True)
    results = model.task.postprocess(outputs, geometries, options, model.precision)
    return [each if isinstance(each, Exception) else each.compressed() for each in results]


def _results_with_activations(model: ModelInfo, outputs: Tensors, samples: Sequence[Sample]) -> list[Any]:
    layers = {name: array for name, array in outputs.items() if name.startswith(LAYER_PREFIX)}
    (result,) = _task_results(model, {name: x for name, x in outputs.items() if name not in layers}, samples)
    activations = {name.removeprefix(LAYER_PREFIX): array[0] for name, array in layers.items()}
    return [result if isinstance(result, Exception) else WithActivations(result, activations)]


def _explanations(model: ModelInfo, raw_map: Any, samples: Sequence[Sample]) -> list[Any]:
    ((_, geometry, options),) = samples
    return [raw_map.explanation(model.task, options.method, geometry)]


def _as_it_is(model: ModelInfo, result: Any, samples: Sequence[Sample]) -> list[Any]:
    return [result]
