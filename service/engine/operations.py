"""Which items can share a batch, and how a batch of each operation runs on a model."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from convserve.engine.cut import ragged
from convserve.engine.errors import InputError
from convserve.engine.pictures import Picture
from convserve.models.runner import Runner, RunResult
from convserve.service.shared.channel import Channel
from convserve.service.shared.messages import (
    LAYER_PREFIX,
    Explain,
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


class Item:
    """A photo, or up to a batch of tensors, that waits in an engine. Its input is read in place, uncopied."""

    __slots__ = ("batch_key", "front_end", "picture", "run", "tensors")

    def __init__(self, front_end: Channel, run: Run, data: memoryview) -> None:
        self.front_end, self.run = front_end, run
        self.batch_key: object
        """Items can share a batch if their keys are equal."""
        if isinstance(run.operation, RunTensors):
            self.tensors = _read_tensors(run.operation, run.rows, data)
            self.batch_key = (
                RunTensors,
                tuple((name, x.dtype, x.shape[1:]) for name, x in self.tensors.items()),
            )
            return
        self.picture = picture = Picture.from_buffer(data)
        if isinstance(run.operation, Predict | RunPhoto):
            self.batch_key = type(run.operation), picture.input_size, picture.is_large
        else:
            self.batch_key = object()


def run_batch(runner: Runner, items: Sequence[Item]) -> RunResult[Any]:
    """The batch's outputs by name, with a row for each photo or tensor row. Or else one photo's trace or map."""
    match items[0].run.operation:
        case Predict():
            asked = cast(list[Predict], [item.run.operation for item in items])
            outputs = set().union(*{each.outputs for each in asked})
            return runner.compute([item.picture for item in items], outputs, [each.cutoff for each in asked])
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
