"""The job of an infer request: checks its tensors or photos, cuts them into batches, and picks the outputs."""

import asyncio
from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NamedTuple, TypeVar

import numpy as np

from convserve.engine.cuda.checking.overflow import likely_cause
from convserve.engine.errors import InputError
from convserve.engine.ops import Array
from convserve.engine.pictures import GAVE_UP
from convserve.models.images.photos import Prepared
from convserve.models.images.preprocessing import Preprocessing
from convserve.models.tasks.classification import Classification
from convserve.models.tasks.scores import top_classes
from convserve.models.tasks.task import NUMBER_BYTES
from convserve.models.tensors import batch_size_of
from convserve.service.front_end.oip.tensors import Input, Output
from convserve.service.front_end.served_model import ServedModel
from convserve.service.scheduling.job import Again, Finished
from convserve.service.scheduling.photos import PhotoJob, Upload
from convserve.service.shared.errors import NotFinite, RequestTooLarge
from convserve.service.shared.messages import (
    Payload,
    Tensors,
    join_rows,
    slice_rows,
    split_rows,
    tensor_payload,
)
from convserve.service.shared.model_info import ModelInfo

PHOTOS = "image"
"""The input of `BYTES` that a model with preprocessing takes in place of its tensor."""

_RAW_BYTES = 12
"""What a number takes on its way out as binary data: joined with the other rows, in the message, and in a socket."""
_CLASS_BYTES = 192
"""The same for a `value:index:label`, without the label's own letters."""
_SMALL_REPLY_BYTES = 2**18
"""The largest reply that is written on the event loop. More would take longer than the hop to a thread."""

Reply = TypeVar("Reply")


class Wanted(NamedTuple):
    """How the client wants one output."""

    name: str
    classes: int = 0
    """If not 0, that many of the best classes are sent as strings, in place of the tensor."""
    raw: bool = True
    """Whether it is sent as binary data."""


class Request(NamedTuple):
    inputs: Sequence[Input]
    outputs: Sequence[Wanted]
    id: str | None = None
    timeout: float = 0
    """In seconds. Unless 0, it can shorten the server's deadline."""


class Inference(PhotoJob):
    """`read` gives the request in a protocol's body, and is called on a decoder thread."""

    request: Request
    """Set once the body has been read."""

    def __init__(self, served: ServedModel, read: Callable[[Any], Request]) -> None:
        super().__init__(served, _uploads, None)
        self._model, self._read = served.model, read

    def prepare_at_once(self, body: object, model: ModelInfo) -> None:
        return None

    def split(self, body: object) -> list[Any]:
        """The request's photos, or its tensors in pieces of at most one batch."""
        request = self._read(body)
        self.request = request._replace(inputs=())  # which would keep the body
        if request.timeout:
            self.loop.call_soon_threadsafe(self.limit_time, request.timeout)
        photos = any(entry.datatype == "BYTES" for entry in request.inputs)
        rows = self._count_photos(request.inputs) if photos else self._count_rows(request.inputs)
        self.expect_reply(self._reply_bytes(rows))
        if photos:
            return super().split(request.inputs[0])
        tensors, step = {entry.name: entry.numbers() for entry in request.inputs}, self._model.max_batch_size
        return [slice_rows(tensors, start, start + step) for start in range(0, rows, step)]

    def prepare(self, piece: Any, model: ModelInfo) -> Payload | Again | Finished:
        return tensor_payload(piece) if isinstance(piece, dict) else super().prepare(piece, model)

    @staticmethod
    def finish(model: ModelInfo, content: Any, pieces: Sequence[tuple[int, Any]]) -> list[Tensors | Again]:
        parts = split_rows(content, (rows for rows, _ in pieces))
        return [
            Again((upload, None)) if np.any(part.pop(GAVE_UP, False)) else part
            for part, (_, upload) in zip(parts, pieces, strict=True)
        ]

    @staticmethod
    def finishes_slowly(model: ModelInfo, outputs: Tensors) -> bool:
        return False

    async def reply(self, results: Sequence[Tensors], write: Callable[[list[Output]], Reply]) -> Reply:
        """What `write` makes of the outputs that were asked for. It is called on a thread if they are large."""

        def written() -> Reply:
            return write([self._output(wanted, results) for wanted in self.request.outputs])

        return written() if self.reply_bytes <= _SMALL_REPLY_BYTES else await asyncio.to_thread(written)

    def _recipe(self) -> Preprocessing:
        recipe = super()._recipe()
        return recipe.at(recipe.size) if recipe.sizes else recipe  # the size that the outputs' shapes are for

    def _payload(self, upload: Upload, prepared: Prepared, model: ModelInfo) -> Payload:
        return Payload(("outputs", prepared.picture.is_large), 1, None, prepared.picture.parts(), upload)

    def _count_photos(self, inputs: Sequence[Input]) -> int:
        self._recipe()
        shape = list(inputs[0].shape)
        if [entry.name for entry in inputs] != [PHOTOS] or shape[1:] not in ([], [1]) or not any(shape[:1]):
            raise InputError(f"photos must be the only input: {PHOTOS}, of BYTES, with the shape [batch]")
        if shape[0] > (limit := self._settings.max_images):
            raise RequestTooLarge(f"the request has more images than the limit of {limit}")
        return shape[0]

    def _count_rows(self, inputs: Sequence[Input]) -> int:
        """Checks the declared shapes, before any tensor is built."""
        shapes, limit = {entry.name: list(entry.shape) for entry in inputs}, self._settings.max_rows
        if len(shapes) < len(inputs):
            raise InputError("an input is given twice")
        for name, shape in shapes.items():
            if shape and shape[0] > limit:
                raise RequestTooLarge(f"input {name} has a batch of {shape[0]}, over the limit of {limit}")
            if len(shape) > 16 or min(shape, default=0) < 0 or prod(max(size, 1) for size in shape) > 2**40:
                raise InputError(f"input {name} has the impossible shape {shape[:16]}")
        arrays = {name: np.broadcast_to(0, shape) for name, shape in shapes.items()}
        return batch_size_of(self._model.name, self._model.inputs, arrays)

    def _reply_bytes(self, rows: int) -> int:
        """About the most memory that the reply takes to make and send. Raises InputError for a wrong output."""
        sizes, seen = {name: prod(shape[1:]) for name, shape in self._model.outputs.items()}, set()
        row_bytes = 4 * sum(sizes.values())  # the engine returns them all
        for name, classes, raw in self.request.outputs:
            if name not in sizes:
                raise InputError(f"{self._model.name} has the outputs {list(sizes)}, not {name!r}")
            if name in seen:
                raise InputError(f"output {name} is asked for twice")
            seen.add(name)
            if classes:
                letters = max(map(len, self._labels(name)), default=0)
                row_bytes += min(classes, sizes[name]) * (_CLASS_BYTES + 4 * letters) + 12 * sizes[name]
            else:
                row_bytes += sizes[name] * (_RAW_BYTES if raw else NUMBER_BYTES)
        return rows * row_bytes + 3 * len((self.request.id or "").encode())

    def _labels(self, output: str) -> Sequence[str]:
        task = self._model.task
        return (
            (self._model.labels or ()) if isinstance(task, Classification) and output == task.output else ()
        )

    def _output(self, wanted: Wanted, results: Sequence[Tensors]) -> Output:
        name = wanted.name
        tensor = join_rows([{name: piece[name]} for piece in results])[name]
        if not np.isfinite(tensor).all():
            cause = likely_cause(self._model.precision, tensor)
            raise NotFinite(f"output {name} is non-finite (NaN or infinity) for these inputs{cause}")
        if not wanted.classes:
            return Output(name, tensor.shape, tensor.ravel())
        texts = _classify(tensor.reshape(len(tensor), -1), wanted.classes, self._labels(name))
        return Output(name, (len(tensor), len(texts) // len(tensor)), texts)


def _uploads(photos: Input, limit: int) -> list[Upload]:
    files = photos.strings()
    return [Upload(f"image {index + 1} of {len(files)}", file) for index, file in enumerate(files)]


def _classify(rows: Array, count: int, labels: Sequence[str]) -> list[str]:
    """`value:index:label`, or `value:index` without labels. The values are raw, as Triton's are."""
    best = top_classes(rows, min(count, rows.shape[1]))
    values = np.take_along_axis(rows, best, axis=1)
    return [
        f"{value:f}:{index}:{labels[index]}" if labels else f"{value:f}:{index}"
        for value, index in zip(values.ravel().tolist(), best.ravel().tolist(), strict=True)
    ]
