"""The job that an infer request is."""

from collections.abc import Sequence
from math import prod
from typing import Self

import numpy as np
from starlette.responses import Response

from convserve.engine.ops import Array
from convserve.models.model import Model
from convserve.service.errors import Refusal
from convserve.service.job import Job
from convserve.service.v2 import wire
from convserve.service.v2.schemas import (
    VERSION,
    InferRequest,
    OutputParameters,
    RequestedOutput,
    RequestParameters,
)

Tensors = dict[str, Array]


class Inference(Job[Tensors]):
    def __init__(self, model: Model, max_rows: int, json_length: str | None) -> None:
        super().__init__(model)
        self._max_rows = max_rows
        self._json_length = json_length
        self._head = {"model_name": model.name, "model_version": VERSION}
        self._wanted: list[wire.Wanted] = []

    def split(self, body: bytes) -> list[Tensors]:
        """Into pieces of at most one batch."""
        request, binary = wire.read_request(body, self._json_length)
        parameters = request.parameters or RequestParameters()
        rows = self._check_shapes(request)
        self._wanted = self._outputs(request, parameters.binary_data_output)
        if request.id is not None:
            self._head["id"] = request.id
        if parameters.timeout:
            self.timeout = min(self.timeout, parameters.timeout / 1e6)
        tensors = wire.read_tensors(request.inputs, binary)
        step = self.model.backend.max_batch_size
        return [_slice(tensors, start, start + step) for start in range(0, rows, step)]

    def rows_in(self, prepared: Tensors) -> int:
        return len(next(iter(prepared.values())))

    def run(self, jobs: Sequence[Self], prepared: Sequence[Tensors]) -> list[Tensors]:
        outputs = self.model.run(_join(prepared))
        ends = np.cumsum([self.rows_in(piece) for piece in prepared]).tolist()
        return [_slice(outputs, start, end) for start, end in zip([0, *ends], ends, strict=False)]

    @property
    def reply_values(self) -> int:
        return sum(piece[output.name].size for piece in self.results.values() for output in self._wanted)

    def reply(self, accept_encoding: str) -> Response:
        return wire.write_reply(self._head, self._wanted, _join(self.ordered_results()), accept_encoding)

    def _check_shapes(self, request: InferRequest) -> int:
        """Goes by the declared shapes, before any tensor is built. Returns the batch size."""
        shapes = {entry.name: entry.shape for entry in request.inputs}
        if len(shapes) < len(request.inputs):
            raise Refusal(400, "an input is given twice")
        for name, shape in shapes.items():
            if shape and shape[0] > self._max_rows:
                raise Refusal(
                    413, f"input {name} has a batch of {shape[0]}, over the limit of {self._max_rows}"
                )
            if prod(max(size, 1) for size in shape) > 2**40:
                raise Refusal(400, f"input {name} has the impossible shape {shape}")
        empty = np.float32(0)
        return self.model.check_inputs(
            {name: np.broadcast_to(empty, shape) for name, shape in shapes.items()}
        )

    def _outputs(self, request: InferRequest, binary: bool) -> list[wire.Wanted]:
        names = list(self.model.checkpoint.graph.outputs)
        labels = (self.model.checkpoint.labels or ()) if self.model.classes else ()
        wanted: dict[str, wire.Wanted] = {}
        for output in request.outputs or [RequestedOutput(name=name, parameters=None) for name in names]:
            if output.name not in names:
                raise Refusal(400, f"{self.model.name} has the outputs {names}, not {output.name!r}")
            if output.name in wanted:
                raise Refusal(400, f"output {output.name} is asked for twice")
            parameters = output.parameters or OutputParameters()
            wanted[output.name] = wire.Wanted(
                output.name,
                binary if parameters.binary_data is None else parameters.binary_data,
                parameters.classification,
                labels if output.name == names[0] else (),
            )
        return list(wanted.values())


def _slice(tensors: Tensors, start: int, end: int) -> Tensors:
    return {name: tensor[start:end] for name, tensor in tensors.items()}


def _join(pieces: Sequence[Tensors]) -> Tensors:
    if len(pieces) == 1:
        return pieces[0]
    return {name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]}
