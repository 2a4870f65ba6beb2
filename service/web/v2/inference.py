"""The job of an infer request: checks its tensors, cuts them into batches, and writes the reply."""

import asyncio
from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np
from starlette.responses import Response

from convserve.engine.cuda.checking.overflow import likely_cause
from convserve.engine.errors import InputError
from convserve.models.tasks.classification import Classification
from convserve.models.tensors import batch_size_of
from convserve.service.scheduling.card import Card
from convserve.service.scheduling.job import Job
from convserve.service.scheduling.work import (
    Payload,
    Tensors,
    join_rows,
    slice_rows,
    split_rows,
    tensor_payload,
)
from convserve.service.web.errors import Refusal
from convserve.service.web.v2 import schemas, wire

_SMALL_REPLY = 4096
"""The most values that a reply writes on the event loop. More would take longer than the hop to a thread."""


class Inference(Job[Tensors]):
    def __init__(self, model: Card, max_rows: int, json_length: str | None) -> None:
        super().__init__()
        self.model = model
        self._max_rows = max_rows
        self._json_length = json_length
        self._head = {"model_name": model.name, "model_version": schemas.VERSION}
        self._wanted: list[wire.Wanted] = []

    def split(self, body: bytes) -> list[Tensors]:
        """The request's tensors, in pieces of at most one batch."""
        request, binary = wire.read_request(body, self._json_length)
        parameters = request.parameters or schemas.RequestParameters()
        rows = self._check_shapes(request)
        self._wanted = self._outputs(request, parameters.binary_data_output)
        if request.id is not None:
            self._head["id"] = request.id
        if parameters.timeout:
            self.loop.call_soon_threadsafe(self.limit_time, parameters.timeout / 1e6)
        tensors = wire.read_tensors(request.inputs, binary)
        step = self.model.max_batch_size
        return [slice_rows(tensors, start, start + step) for start in range(0, rows, step)]

    def prepare(self, piece: Tensors, model: Card) -> Payload:
        return tensor_payload(piece)

    @staticmethod
    def finish(model: Card, content: Any, pieces: Sequence[tuple[int, Any]]) -> list[Tensors]:
        return split_rows(content, (rows for rows, _ in pieces))

    async def reply(self, results: Sequence[Tensors], accept_encoding: str) -> Response:
        if sum(piece[output.name].size for piece in results for output in self._wanted) <= _SMALL_REPLY:
            return self._write(results, accept_encoding)
        return await asyncio.to_thread(self._write, results, accept_encoding)

    def _write(self, results: Sequence[Tensors], accept_encoding: str) -> Response:
        tensors = join_rows(results)
        for name in (output.name for output in self._wanted):
            if not np.isfinite(tensors[name]).all():
                cause = likely_cause(self.model.device, tensors[name])
                raise Refusal(422, f"output {name} is non-finite (NaN or infinity) for these inputs{cause}")
        return wire.write_reply(self._head, self._wanted, tensors, accept_encoding)

    def _check_shapes(self, request: schemas.InferRequest) -> int:
        """Checks the declared shapes, before any tensor is built. Returns the batch size."""
        shapes = {entry.name: entry.shape for entry in request.inputs}
        if len(shapes) < len(request.inputs):
            raise InputError("an input is given twice")
        for name, shape in shapes.items():
            if shape and shape[0] > self._max_rows:
                raise Refusal(
                    413, f"input {name} has a batch of {shape[0]}, over the limit of {self._max_rows}"
                )
            if prod(max(size, 1) for size in shape) > 2**40:
                raise InputError(f"input {name} has the impossible shape {shape}")
        arrays = {name: np.broadcast_to(0, shape) for name, shape in shapes.items()}
        return batch_size_of(self.model.name, self.model.inputs, arrays)

    def _outputs(self, request: schemas.InferRequest, binary: bool) -> list[wire.Wanted]:
        names = list(self.model.outputs)
        labels = (self.model.labels or ()) if isinstance(self.model.task, Classification) else ()
        wanted: dict[str, wire.Wanted] = {}
        for output in request.outputs or [schemas.RequestedOutput(name=name) for name in names]:
            if output.name not in names:
                raise InputError(f"{self.model.name} has the outputs {names}, not {output.name!r}")
            if output.name in wanted:
                raise InputError(f"output {output.name} is asked for twice")
            parameters = output.parameters or schemas.OutputParameters()
            wanted[output.name] = wire.Wanted(
                output.name,
                binary if parameters.binary_data is None else parameters.binary_data,
                parameters.classification,
                labels if output.name == self.model.task.output else (),
            )
        return list(wanted.values())
