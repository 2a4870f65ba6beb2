"""Which items can share a batch, and how a batch of each operation runs on a model."""

from collections.abc import Sequence
from math import prod
from typing import Any, cast

import numpy as np

from convserve.engine.cut import ragged
from convserve.engine.decoded import DecodedPhoto
from convserve.engine.errors import InputError
from convserve.engine.pictures import LARGE_SCRATCH, Picture
from convserve.models.runner import Runner, RunResult
from convserve.service.shared.channel import Channel
from convserve.service.shared.errors import Unavailable
from convserve.service.shared.messages import (
    LAYER_PREFIX,
    Explain,
    KeepPhoto,
    KeptRegion,
    Predict,
    PredictWithLayers,
    Run,
    RunPhoto,
    RunTensors,
    Tensors,
    TracePhoto,
)

MAX_OUTPUT_VALUES = 2**28
"""The most values in one row of a result, as for a model whose outputs have fixed shapes."""


class KeptPhoto:
    """The place for a photo that a front end has asked the engine to keep. The items of its regions share it."""

    photo: DecodedPhoto | None = None


class Item:
    """A photo, or up to a batch of tensors, that waits in an engine. Its input is read in place, uncopied."""

    __slots__ = ("batch_key", "front_end", "kept", "picture", "run", "tensors")

    def __init__(self, front_end: Channel, run: Run, data: memoryview, kept: KeptPhoto | None = None) -> None:
        """`kept` is the photo that it decodes, or that it is a region of."""
        self.front_end, self.run, self.kept = front_end, run, kept
        self.batch_key: object
        """Items can share a batch if their keys are equal."""
        if isinstance(run.operation, RunTensors):
            self.tensors = _read_tensors(run.operation, run.rows, data)
            self.batch_key = (
                RunTensors,
                tuple((name, x.dtype, x.shape[1:]) for name, x in self.tensors.items()),
            )
            return
        if isinstance(run.data, KeptRegion):
            region, _, crop = run.data.wanted
            self.batch_key = Predict, crop.size, 3 * prod(region.size) > LARGE_SCRATCH
            return
        self.picture = picture = Picture.from_buffer(data)
        if isinstance(run.operation, Predict | RunPhoto):
            self.batch_key = type(run.operation), picture.input_size, picture.is_large
        elif isinstance(run.operation, KeepPhoto):
            self.batch_key = KeepPhoto, picture.is_large
        else:
            self.batch_key = object()

    def picture_for(self, runner: Runner) -> Picture:
        """A region's is made only now, since that may need the host's work, which must not hold up the inbox."""
        if not isinstance(self.run.data, KeptRegion):
            return self.picture
        if not (self.kept and self.kept.photo):
            raise Unavailable("the photo was lost while its regions were waiting")
        return self.kept.photo.picture(self.run.data.wanted, runner.backend.picture_factory)


def run_batch(runner: Runner, items: Sequence[Item]) -> RunResult[Any]:
    """The batch's outputs by name, with a row for each photo or tensor row. Or else one photo's trace or map."""
    match items[0].run.operation:
        case Predict():
            asked = cast(list[Predict], [item.run.operation for item in items])
            outputs = set().union(*{each.outputs for each in asked})
            pictures = [item.picture_for(runner) for item in items]
            return runner.compute(pictures, outputs, [each.cutoff for each in asked])
        case KeepPhoto():
            photos = runner.decode_photos([item.picture for item in items])
            for item, photo in zip(items, photos, strict=True):
                assert item.kept
                item.kept.photo = photo
            return RunResult({}, tuple(row for row, photo in enumerate(photos) if photo is None))
        case RunPhoto():
            own = runner.raw_outputs_for([item.picture for item in items])
            _require_sendable(own.value, len(items))
            return own
        case RunTensors(names) if runner.checkpoint.signature.batched:
            inputs = {name: _joined([item.tensors[name] for item in items]) for name in names}
            return RunResult(runner.run_tensors(inputs))
        case RunTensors():  # each item is one whole request, sent as a single row
            runs = [
                runner.run_tensors({name: _joined([x[0, ...]]) for name, x in item.tensors.items()})
                for item in items
            ]
            rows = {name: _as_rows([run[name] for run in runs]) for name in runs[0]}
            _require_sendable(rows, len(items))
            return RunResult(rows)
        case TracePhoto():
            return runner.trace(items[0].picture)
        case Explain(options):
            return RunResult(runner.explain_picture(items[0].picture, options))
        case PredictWithLayers(predict, layers):
            activations = runner.picture_activations(items[0].picture, layers)
            run = runner.compute([items[0].picture], predict.outputs, [predict.cutoff])
            return RunResult(
                {**run.value, **{LAYER_PREFIX + name: x[None] for name, x in activations.items()}}
            )


def _require_sendable(outputs: Tensors, rows: int) -> None:
    """Refuses outputs that the data has made huge, before they are copied on their way to a front end."""
    size = sum(sum(map(np.size, y)) if y.dtype == object else y.size for y in outputs.values())
    if size > rows * MAX_OUTPUT_VALUES:
        raise InputError(
            f"for these inputs the outputs have {size:,} values, over the limit of {MAX_OUTPUT_VALUES:,}"
        )


def _read_tensors(operation: RunTensors, rows: int, data: memoryview) -> Tensors:
    tensors, start = {}, 0
    for name, (dtype, shape) in operation.row_types.items():
        tensors[name] = np.ndarray((rows, *shape), dtype, data, start)
        start += tensors[name].nbytes
    return tensors


def _joined(arrays: list[Any]) -> Any:
    return np.require(arrays[0], requirements=["ALIGNED"]) if len(arrays) == 1 else np.concatenate(arrays)


def _as_rows(arrays: list[Any]) -> Any:
    return arrays[0][None] if len(arrays) == 1 else ragged(arrays)
