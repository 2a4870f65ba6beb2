"""An infer request over either protocol: checks its tensors or photos, runs them, and picks the outputs."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import product
from math import prod
from typing import Any, NamedTuple, TypeVar

import numpy as np

from convserve.engine.cuda.checking.overflow import likely_cause
from convserve.engine.errors import InputError
from convserve.engine.ops import Array
from convserve.models.tasks.classification import Classification
from convserve.models.tasks.scores import top_classes
from convserve.models.tasks.task import NUMBER_BYTES
from convserve.service.front_end import queries
from convserve.service.front_end.oip import photos
from convserve.service.front_end.oip.tensors import Input, Output
from convserve.service.front_end.prediction import ReadBody, Work, predict
from convserve.service.front_end.request import Request
from convserve.service.front_end.results import result_json
from convserve.service.front_end.served_model import ServedModel
from convserve.service.shared.errors import Refusal
from convserve.service.shared.messages import Tensors, slice_rows
from convserve.service.shared.state import ModelInfo

_RAW_BYTES = 12
"""The memory per output number in a binary reply, which is copied into the joined rows, the message and the socket."""
_CLASS_BYTES = 192
"""The same for a `value:index:label`, without the label's own letters."""
_SMALL_REPLY_BYTES = 2**18
"""The largest reply that is written on the event loop. More would take longer than the hop to a thread."""

_NO_RESULT = b'{"error":"there is no result for tensors: send photos as the only input"}'
"""Each row's `result` in a request of tensors that asks for it beside other outputs."""

Reply = TypeVar("Reply")


class Wanted(NamedTuple):
    """How the client wants one output."""

    name: str
    classes: int = 0
    """If not 0, that many of the best classes are sent as strings, in place of the tensor."""
    raw: bool = True
    """Whether it is sent as binary data."""
    parameters: Mapping[str, object] = {}


class InferRequest(NamedTuple):
    inputs: Sequence[Input]
    outputs: Sequence[Wanted]
    id: str | None = None
    timeout: float = 0
    """In seconds. Unless 0, it can shorten the server's deadline."""
    parameters: Mapping[str, object] = {}


async def infer(
    model: ServedModel,
    request: Request,
    read_body: ReadBody,
    read: Callable[[bytes], InferRequest],
    write: Callable[[InferRequest, list[Output]], Reply],
) -> Reply:
    """`read` and `write` convert from and to the protocol's own messages. Large ones are converted on a thread."""
    inference = _Inference(model)

    def reply() -> Reply:
        return write(inference.asked, inference.outputs(results))

    parse = partial(model.parse, request, lambda body: inference.work(read(body)))
    results = await predict(model, request, read_body, parse)
    return reply() if request.reply_bytes <= _SMALL_REPLY_BYTES else await asyncio.to_thread(reply)


class _Inference:
    """Turns one request into jobs, and then their results into the outputs that it asks for."""

    def __init__(self, model: ServedModel) -> None:
        self._info, self._settings = model.info, model.settings
        self._result_name = photos.output_name(model.info)
        self._rows = 0
        self._predictions = 0
        """How many of the jobs are for `result`. They come before those for the model's own outputs."""
        self._warning: str | None = None

    def work(self, asked: InferRequest) -> Work:
        self.asked = asked._replace(
            inputs=()
        )  # the inputs would keep the body in memory while the reply is made
        _check_outputs(self._info, asked.outputs)
        inputs = asked.inputs
        if {entry.name for entry in inputs} == {*self._info.inputs, photos.input_name(self._info)}:
            # A client that fills in all that the metadata lists, such as a load generator, means the tensors.
            inputs = [each for each in inputs if each.name in self._info.inputs or each.datatype != "BYTES"]
        if any(entry.datatype == "BYTES" for entry in inputs):
            return self._photo_work(inputs)
        return self._tensor_work(inputs)

    def outputs(self, results: Sequence[Any]) -> list[Output]:
        predictions, tensors = results[: self._predictions], results[self._predictions :]
        return [
            self._result(predictions)
            if each.name == self._result_name
            else _output(self._info, each, tensors)
            for each in self.asked.outputs
        ]

    def _photo_work(self, inputs: Sequence[Input]) -> Work:
        """A request for both `result` and tensors runs each photo twice, since they may need different sizes."""
        self._info.task.require_preprocessing()
        self._rows = photos.count(self._info, inputs, self._settings.max_images)
        per_photo, reply_bytes = [], self._reply_bytes()
        if result := next((each for each in self.asked.outputs if each.name == self._result_name), None):
            query, self._warning = photos.options(self._info, {**self.asked.parameters, **result.parameters})
            per_photo.append(query)
            self._predictions = self._rows
            reply_bytes += self._rows * query.result_bytes
        if self._own_outputs:
            per_photo.append(queries.photo_outputs(self._info))
        return Work(list(product(per_photo, photos.uploads(inputs[0]))), reply_bytes, self.asked.timeout)

    def _tensor_work(self, inputs: Sequence[Input]) -> Work:
        """The tensors, in pieces of at most one batch."""
        if not self._own_outputs:
            name = photos.input_name(self._info)
            raise InputError(
                f"the output {self._result_name} needs photos: send {name}, of BYTES, as the only input"
            )
        self._rows, step = _count_rows(self._info, inputs, self._settings.max_rows), self._info.max_batch_size
        reply_bytes = self._reply_bytes()
        tensors = {entry.name: entry.numbers() for entry in inputs}
        query = queries.tensor_outputs(tensors)
        jobs = [(query, slice_rows(tensors, start, start + step)) for start in range(0, self._rows, step)]
        return Work(jobs, reply_bytes, self.asked.timeout)

    @property
    def _own_outputs(self) -> list[Wanted]:
        return [each for each in self.asked.outputs if each.name != self._result_name]

    def _reply_bytes(self) -> int:
        """About the most memory that the reply takes to make and send, apart from `result`."""
        row_bytes = _row_bytes(self._info, self._own_outputs) if self._own_outputs else 0
        return self._rows * row_bytes + 3 * len((self.asked.id or "").encode())

    def _result(self, predictions: Sequence[Any]) -> Output:
        texts = [result_json(each, self._warning) for each in predictions] or [_NO_RESULT] * self._rows
        return Output(self._result_name, [self._rows], texts)


def _check_outputs(model: ModelInfo, outputs: Sequence[Wanted]) -> None:
    result, seen = photos.output_name(model), set()
    for name, classes, *_ in outputs:
        if name not in model.outputs and name != result:
            offered = [*model.outputs, result] if photos.gives_results(model) else list(model.outputs)
            raise InputError(f"{model.name} has the outputs {offered}, not {name!r}")
        if name in seen:
            raise InputError(f"output {name} is asked for twice")
        if name == result and classes:
            raise InputError(
                f"output {name} is JSON, and takes the parameter top_k in place of classification"
            )
        seen.add(name)


def _count_rows(model: ModelInfo, inputs: Sequence[Input], limit: int) -> int:
    """Checks the declared shapes, before any tensor is built."""
    shapes = {entry.name: list(entry.shape) for entry in inputs}
    if len(shapes) < len(inputs):
        raise InputError("an input is given twice")
    for name, shape in shapes.items():
        if shape and shape[0] > limit:
            raise Refusal(413, f"input {name} has a batch of {shape[0]}, over the limit of {limit}")
        if len(shape) > 16 or min(shape, default=0) < 0 or prod(max(size, 1) for size in shape) > 2**40:
            raise InputError(f"input {name} has the impossible shape {shape[:16]}")
    return model.signature.batch_size(model.name, shapes)


def _row_bytes(model: ModelInfo, outputs: Sequence[Wanted]) -> int:
    """About the most memory that one row of these outputs takes to make and send."""
    sizes = {name: prod(shape[1:]) for name, shape in model.outputs.items()}
    row_bytes = 4 * sum(sizes.values())  # the engine returns them all
    for name, classes, raw, _ in outputs:
        if classes:
            letters = max(map(len, _labels(model, name)), default=0)
            row_bytes += min(classes, sizes[name]) * (_CLASS_BYTES + 4 * letters) + 12 * sizes[name]
        else:
            row_bytes += sizes[name] * (_RAW_BYTES if raw else NUMBER_BYTES)
    return row_bytes


def _labels(model: ModelInfo, output: str) -> Sequence[str]:
    has_labels = isinstance(model.task, Classification) and output == model.task.output
    return (model.labels or ()) if has_labels else ()


def _output(model: ModelInfo, wanted: Wanted, results: Sequence[Tensors]) -> Output:
    name = wanted.name
    tensor = results[0][name] if len(results) == 1 else np.concatenate([piece[name] for piece in results])
    if not np.isfinite(tensor).all():
        cause = likely_cause(model.precision, tensor)
        raise Refusal(422, f"output {name} is non-finite (NaN or infinity) for these inputs{cause}")
    if not wanted.classes:
        return Output(name, tensor.shape, tensor.ravel())
    texts = _classify(tensor.reshape(len(tensor), -1), wanted.classes, _labels(model, name))
    return Output(name, (len(tensor), len(texts) // len(tensor)), texts)


def _classify(rows: Array, count: int, labels: Sequence[str]) -> list[bytes]:
    """`value:index:label`, or `value:index` without labels. The values are raw, as Triton's are."""
    best = top_classes(rows, min(count, rows.shape[1]))
    values = np.take_along_axis(rows, best, axis=1)
    return [
        (f"{value:f}:{index}:{labels[index]}" if labels else f"{value:f}:{index}").encode()
        for value, index in zip(values.ravel().tolist(), best.ravel().tolist(), strict=True)
    ]
