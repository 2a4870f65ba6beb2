"""An infer request over either protocol: checks its tensors or photos, runs them, and picks the outputs."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from math import prod
from typing import Any, NamedTuple, TypeVar

from numpy.typing import NDArray

from convserve.engine.errors import InputError
from convserve.models.tasks.task import Result
from convserve.models.tensors import Signature
from convserve.service.front_end import queries
from convserve.service.front_end.oip import photos
from convserve.service.front_end.oip.outputs import (
    Wanted,
    expected_sizes,
    output,
    result_bytes,
    row_bytes,
    whole_outputs,
)
from convserve.service.front_end.oip.tensors import Input, Output
from convserve.service.front_end.prediction import ReadBody, Work, predict
from convserve.service.front_end.queries import Query
from convserve.service.front_end.request import Request
from convserve.service.front_end.results import result_json
from convserve.service.front_end.served_model import ServedModel
from convserve.service.shared.errors import Refusal
from convserve.service.shared.messages import Tensors, slice_rows
from convserve.service.shared.state import ModelInfo

_SMALL_REPLY_BYTES = 2**18
"""The largest reply that is written on the event loop. More would take longer than the hop to a thread."""

_NO_RESULT = b'{"error":"there is no result for tensors: send photos as the only input"}'
"""Each row's `result` in a request of tensors that asks for it beside other outputs."""

Reply = TypeVar("Reply")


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
        return write(inference.asked, inference.outputs())

    parse = partial(model.parse, request, lambda body: inference.work(read(body)))
    inference.finish(await predict(model, request, read_body, parse))
    return reply() if request.reply_bytes <= _SMALL_REPLY_BYTES else await asyncio.to_thread(reply)


class _Inference:
    """Turns one request into jobs, and then their results into the outputs that it asks for."""

    def __init__(self, model: ServedModel) -> None:
        self._info, self._settings = model.info, model.settings
        self._result_name = photos.output_name(model.info)
        self._rows = self._row_bytes = self._prediction_count = 0
        self._warning: str | None = None
        self._predictions: Sequence[Result] = ()
        self._tensors: Sequence[Tensors] = ()

    def work(self, asked: InferRequest) -> Work:
        # The inputs would keep the body in memory while the reply is made.
        self.asked = asked._replace(inputs=())
        _check_outputs(self._info, asked.outputs)
        inputs = asked.inputs
        listed = {*self._info.inputs, photos.input_name(self._info)}
        if self._info.inputs and {entry.name for entry in inputs} == listed:
            # A client that fills in all that the metadata lists, such as a load generator, means the tensors.
            inputs = [entry for entry in inputs if entry.name in self._info.inputs]
        if any(entry.datatype == "BYTES" and not takes_text(self._info, entry.name) for entry in inputs):
            return self._photo_work(inputs)
        return self._tensor_work(inputs)

    def finish(self, results: Sequence[Any]) -> None:
        """Takes the jobs' results."""
        self._predictions = results[: self._prediction_count]
        self._tensors = results[self._prediction_count :]
        if self._tensors and not self._info.signature.batched:
            self._tensors = [whole_outputs(self._info, self._tensors[0])]

    def outputs(self) -> list[Output]:
        return [
            self._result() if each.name == self._result_name else output(self._info, each, self._tensors)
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
            self._prediction_count = self._rows  # these jobs come first
            reply_bytes += self._rows * query.result_bytes
        if self._own_outputs:
            if self._rows > 1 and not self._info.signature.batched:
                raise InputError(
                    f"the outputs of {self._info.name} have no batch axis: "
                    f"send one photo, or ask only for the output {self._result_name}"
                )
            per_photo.append(self._counted(queries.photo_outputs(self._info)))
        return Work(list(product(per_photo, photos.uploads(inputs[0]))), reply_bytes, self.asked.timeout)

    def _tensor_work(self, inputs: Sequence[Input]) -> Work:
        """The tensors, in pieces of at most one batch."""
        if not self._own_outputs:
            name = photos.input_name(self._info)
            raise InputError(
                f"the output {self._result_name} needs photos: send {name}, of BYTES, as the only input"
            )
        info = self._info
        self._rows = _count_rows(info, inputs, self._settings.max_rows)
        sent = sum(prod(entry.shape) for entry in inputs) / self._rows
        reply_bytes = self._reply_bytes(growth=sent / max(sum(map(prod, info.inputs.values())), 1))
        limit = 4 * self._settings.max_body_bytes
        tensors = {entry.name: _tensor(entry, info.signature, limit) for entry in inputs}
        if not info.signature.batched:
            tensors = {name: array[None] for name, array in tensors.items()}
        query, step = self._counted(queries.tensor_outputs(tensors)), info.max_batch_size
        jobs = [(query, slice_rows(tensors, start, start + step)) for start in range(0, self._rows, step)]
        return Work(jobs, reply_bytes, self.asked.timeout)

    @property
    def _own_outputs(self) -> list[Wanted]:
        return [each for each in self.asked.outputs if each.name != self._result_name]

    def _reply_bytes(self, growth: float = 1) -> int:
        """About the most memory that the reply takes to make and send, apart from `result`."""
        if self._own_outputs:
            self._row_bytes = row_bytes(self._info, self._own_outputs, expected_sizes(self._info, growth))
        return self._rows * self._row_bytes + 3 * len((self.asked.id or "").encode())

    def _counted(self, query: Query) -> Query:
        """The query, with outputs that are larger than `_reply_bytes` foresaw counted as each piece arrives."""
        info, asked, foreseen = self._info, self._own_outputs, self._row_bytes

        def excess(result: Tensors) -> int:
            return max(result_bytes(info, asked, result) - foreseen * len(next(iter(result.values()))), 0)

        return replace(query, extra_result_bytes=excess)

    def _result(self) -> Output:
        texts = [result_json(each, self._warning) for each in self._predictions] or [_NO_RESULT] * self._rows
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
        if classes and model.signature.outputs[name].dtype == object:
            raise InputError(f"output {name} holds strings, so it has no classification")
        seen.add(name)


def takes_text(model: ModelInfo, name: str) -> bool:
    """Whether the model's file has an input of strings by this name. Any other input of `BYTES` means photos."""
    return name in model.signature.inputs and model.signature.inputs[name].dtype == object


def _count_rows(model: ModelInfo, inputs: Sequence[Input], limit: int) -> int:
    """Checks the declared shapes, before any tensor is built. A model without a batch axis has one row."""
    signature, shapes = model.signature, {entry.name: list(entry.shape) for entry in inputs}
    if len(shapes) < len(inputs):
        raise InputError("an input is given twice")
    for name, shape in shapes.items():
        if signature.batched and shape and shape[0] > limit:
            raise Refusal(413, f"input {name} has a batch of {shape[0]}, over the limit of {limit}")
        if len(shape) > 16 or min(shape, default=0) < 0 or prod(max(size, 1) for size in shape) > 2**40:
            raise InputError(f"input {name} has the impossible shape {shape[:16]}")
    return signature.batch_size(model.name, shapes)


def _tensor(entry: Input, signature: Signature, max_bytes: int) -> NDArray[Any]:
    """The array for an input. The engine widens it to floats, so UINT8 travels as bytes."""
    kind = signature.inputs[entry.name].dtype.kind
    if kind == "O":
        return entry.texts(max_bytes)
    return entry.numbers() if kind == "f" else signature.typed(entry.name, entry.numbers())
