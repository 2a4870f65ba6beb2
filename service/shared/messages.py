"""The plain data that goes from a front end to an engine and comes back, and how each kind of batch runs.

It crosses as bare tuples, which pickle several times as fast as objects or arrays.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, Literal, NamedTuple

import numpy as np

from convserve.engine.ops import Array
from convserve.engine.pictures import DECODE_FAILED, Picture
from convserve.models.runner import Runner, RunResult

Kind = Literal["photos", "outputs", "tensors", "trace", "explain", "layers"]
INSPECTIONS = "explain", "layers"
"""The kinds that may first have to build a plan, and so run beside the others."""
ALONE = "trace", *INSPECTIONS
"""The kinds whose items share no batch."""
LAYER = "convserve.layer:"
"""Comes before a layer's name, among a run's outputs."""
Tensors = dict[str, Array]
Packed = list[tuple[str, str, tuple[int, ...], Any]]
"""Arrays by name, type, shape and bytes. A ragged one has its rows in place of the bytes."""


class Payload(NamedTuple):
    """One photo, or at most a batch of tensors, ready to be sent."""

    key: tuple[Any, ...]
    """Its `Kind`, and whatever else must be equal for items to share a batch."""
    rows: int
    detail: Any
    """For a photo, the results that it needs and its cutoff; for tensors, their shapes; for a trace, the geometry."""
    parts: Sequence[Any]
    """Contiguous buffers, which the engine sees end to end."""
    context: Any = None
    """It stays in the front end, for the job to read its outputs by."""


@dataclass(eq=False, slots=True)
class Item:
    """A payload in an engine's queue."""

    origin: Any
    """The front end that sent it."""
    data: memoryview
    number: int
    key: tuple[Any, ...]
    rows: int
    detail: Any
    deadline: float
    """By `time.monotonic`, which all processes share. The item does not start after it."""
    first: bool
    """Whether its request leaves the queue when it runs."""


class Answer(NamedTuple):
    """What one run gave the items of one front end. Every item gets one, which frees its slot."""

    numbers: list[int]
    content: Any = None
    """Their rows of the outputs, `Packed`; a trace; an exception; or None for items that were dropped."""
    started: float = 0
    seconds: float = 0
    rows: int = 0
    """Of the whole batch."""


def run_batch(model: Runner, items: Sequence[Item]) -> Any:
    match items[0].key[0]:
        case "photos":
            needs, cutoffs = zip(*[item.detail for item in items], strict=True)
            pictures = [Picture.from_buffer(item.data) for item in items]
            return _flagged(model.compute(pictures, set().union(*set(needs)), cutoffs), len(items))
        case "outputs":
            return _flagged(
                model.own_outputs_for([Picture.from_buffer(item.data) for item in items]), len(items)
            )
        case "tensors":
            inputs = join_rows([_tensors(item) for item in items])
            return model.own_outputs(inputs, model.backend.run(model.checkpoint.graph_inputs(inputs)))
        case "trace":
            return model.trace(Picture.from_buffer(items[0].data)).value
        case "explain":
            return model.explain_picture(Picture.from_buffer(items[0].data), items[0].detail)
        case "layers":
            picture, ((needs, cutoff), layers) = Picture.from_buffer(items[0].data), items[0].detail
            found = model.picture_activations(picture, layers)
            return {
                **model.compute([picture], needs, [cutoff]).value,
                **{LAYER + name: x[None] for name, x in found.items()},
            }


def _flagged(run: RunResult[Any], rows: int) -> Any:
    if not run.decode_failed:
        return run.value
    return {**run.value, DECODE_FAILED: np.isin(range(rows), run.decode_failed)}


def tensor_payload(tensors: Tensors) -> Payload:
    parts = [np.ascontiguousarray(tensor, np.float32).reshape(-1) for tensor in tensors.values()]
    shapes = [(name, tensor.shape) for name, tensor in tensors.items()]
    return Payload(("tensors",), shapes[0][1][0], shapes, parts)


def _tensors(item: Item) -> Tensors:
    tensors, start = {}, 0
    for name, shape in item.detail:
        tensors[name] = np.ndarray(shape, np.float32, item.data, start)
        start += tensors[name].nbytes
    return tensors


def pack_rows(tensors: Mapping[str, Array], start: int, end: int) -> Packed:
    sliced = [(name, tensor[start:end]) for name, tensor in tensors.items()]
    return [(name, x.dtype.str, x.shape, x if x.dtype == object else x.tobytes()) for name, x in sliced]


def unpack(packed: Packed) -> Tensors:
    return {
        name: np.ndarray(shape, dtype, data) if isinstance(data, bytes) else data
        for name, dtype, shape, data in packed
    }


def total_bytes(tensors: Tensors) -> int:
    """The size of the tensors, with the rows of any that is ragged."""
    return sum([sum([row.nbytes for row in x]) if x.dtype == object else x.nbytes for x in tensors.values()])


def slice_rows(tensors: Tensors, start: int, end: int) -> Tensors:
    return {name: tensor[start:end] for name, tensor in tensors.items()}


def split_rows(tensors: Tensors, counts: Iterable[int]) -> list[Tensors]:
    return [slice_rows(tensors, start, end) for start, end in pairwise(accumulate(counts, initial=0))]


def join_rows(pieces: Sequence[Tensors]) -> Tensors:
    if len(pieces) == 1:
        return pieces[0]
    return {name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]}
