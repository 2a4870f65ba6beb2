"""An infer request over either protocol: checks its tensors or photos, runs them, and picks the outputs."""

import asyncio
from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import NamedTuple, TypeVar

import numpy as np

from convserve.engine.cuda.checking.overflow import likely_cause
from convserve.engine.errors import InputError
from convserve.engine.ops import Array
from convserve.models.tasks.classification import Classification
from convserve.models.tasks.scores import top_classes
from convserve.models.tasks.task import NUMBER_BYTES
from convserve.models.tensors import batch_size_of
from convserve.service.front_end import queries
from convserve.service.front_end.decoders import Upload
from convserve.service.front_end.oip.tensors import Input, Output
from convserve.service.front_end.prediction import ReadBody, Work, predict
from convserve.service.front_end.request import Request
from convserve.service.front_end.served_model import ServedModel
from convserve.service.shared.errors import Refusal
from convserve.service.shared.messages import Tensors, slice_rows
from convserve.service.shared.state import ModelInfo

PHOTOS = "image"
"""The input of `BYTES` that a model with preprocessing takes in place of its tensor."""

_RAW_BYTES = 12
"""The memory per output number in a binary reply, which is copied into the joined rows, the message and the socket."""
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


class InferRequest(NamedTuple):
    inputs: Sequence[Input]
    outputs: Sequence[Wanted]
    id: str | None = None
    timeout: float = 0
    """In seconds. Unless 0, it can shorten the server's deadline."""


async def infer(
    model: ServedModel,
    request: Request,
    read_body: ReadBody,
    read: Callable[[bytes], InferRequest],
    write: Callable[[InferRequest, list[Output]], Reply],
) -> Reply:
    """`read` and `write` convert from and to the protocol's own messages. Large ones are converted on a thread."""
    asked = InferRequest((), ())

    def parse(body: bytes) -> Work:
        nonlocal asked
        whole = read(body)
        asked = whole._replace(inputs=())  # the inputs would keep the body in memory while the reply is made
        return _work(model, whole)

    def reply() -> Reply:
        return write(asked, [_output(model.info, wanted, results) for wanted in asked.outputs])

    results = await predict(model, request, read_body, partial(model.parse, request, parse))
    return reply() if request.reply_bytes <= _SMALL_REPLY_BYTES else await asyncio.to_thread(reply)


def _work(model: ServedModel, asked: InferRequest) -> Work:
    """The request's photos, or its tensors in pieces of at most one batch."""
    info, settings = model.info, model.settings
    if any(entry.datatype == "BYTES" for entry in asked.inputs):
        query, count = queries.photo_outputs(info), _count_photos(asked.inputs, settings.max_images)
        reply_bytes, files = _reply_bytes(info, asked, count), asked.inputs[0].strings()
        uploads = [Upload(f"image {index + 1} of {count}", file) for index, file in enumerate(files)]
        return Work(query, uploads, reply_bytes, asked.timeout)
    rows, step = _count_rows(info, asked.inputs, settings.max_rows), info.max_batch_size
    reply_bytes = _reply_bytes(info, asked, rows)
    tensors = {entry.name: entry.numbers() for entry in asked.inputs}
    pieces = [slice_rows(tensors, start, start + step) for start in range(0, rows, step)]
    return Work(queries.tensor_outputs(tensors), pieces, reply_bytes, asked.timeout)


def _count_photos(inputs: Sequence[Input], limit: int) -> int:
    shape = list(inputs[0].shape)
    if [entry.name for entry in inputs] != [PHOTOS] or shape[1:] not in ([], [1]) or not any(shape[:1]):
        raise InputError(f"photos must be the only input: {PHOTOS}, of BYTES, with the shape [batch]")
    if shape[0] > limit:
        raise Refusal(413, f"the request has more images than the limit of {limit}")
    return shape[0]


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
    arrays = {name: np.broadcast_to(0, shape) for name, shape in shapes.items()}
    return batch_size_of(model.name, model.inputs, arrays)


def _reply_bytes(model: ModelInfo, asked: InferRequest, rows: int) -> int:
    """About the most memory that the reply takes to make and send. Raises InputError for a wrong output."""
    sizes, seen = {name: prod(shape[1:]) for name, shape in model.outputs.items()}, set()
    row_bytes = 4 * sum(sizes.values())  # the engine returns them all
    for name, classes, raw in asked.outputs:
        if name not in sizes:
            raise InputError(f"{model.name} has the outputs {list(sizes)}, not {name!r}")
        if name in seen:
            raise InputError(f"output {name} is asked for twice")
        seen.add(name)
        if classes:
            letters = max(map(len, _labels(model, name)), default=0)
            row_bytes += min(classes, sizes[name]) * (_CLASS_BYTES + 4 * letters) + 12 * sizes[name]
        else:
            row_bytes += sizes[name] * (_RAW_BYTES if raw else NUMBER_BYTES)
    return rows * row_bytes + 3 * len((asked.id or "").encode())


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


def _classify(rows: Array, count: int, labels: Sequence[str]) -> list[str]:
    """`value:index:label`, or `value:index` without labels. The values are raw, as Triton's are."""
    best = top_classes(rows, min(count, rows.shape[1]))
    values = np.take_along_axis(rows, best, axis=1)
    return [
        f"{value:f}:{index}:{labels[index]}" if labels else f"{value:f}:{index}"
        for value, index in zip(values.ravel().tolist(), best.ravel().tolist(), strict=True)
    ]
