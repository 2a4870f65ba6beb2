"""A model's own outputs in a reply: the memory that they take, and their form as tensors or as classes."""

from collections.abc import Mapping, Sequence
from math import ceil, prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from convserve.engine.cuda.checking.overflow import likely_cause
from convserve.models.tasks.classification import Classification
from convserve.models.tasks.scores import top_classes
from convserve.models.tasks.task import NUMBER_BYTES
from convserve.service.front_end.oip.tensors import Output
from convserve.service.shared.errors import Refusal
from convserve.service.shared.messages import Tensors
from convserve.service.shared.state import ModelInfo

_RAW_COPIES = 3
"""A binary reply's numbers are copied into the joined rows, the message and the socket."""
_CLASS_BYTES = 192
"""The memory that a `value:index:label` takes, without the label's own letters."""
_STRING_BYTES, _STRING_COPIES = 128, 5
"""The memory that a string takes as Python objects, and how often its text is held on its way out."""


class Wanted(NamedTuple):
    """How the client wants one output."""

    name: str
    classes: int = 0
    """If not 0, that many of the best classes are sent as strings, in place of the tensor."""
    raw: bool = True
    """Whether it is sent as binary data."""
    parameters: Mapping[str, object] = {}


def expected_sizes(model: ModelInfo, growth: float = 1) -> dict[str, int]:
    """The numbers in one row of each output, for an input `growth` times as large as the model's usual one.

    It is 0 for an output whose shape depends on the data.
    """
    sizes = {name: prod(shape[1:]) for name, shape in model.outputs.items()}
    for name, tensor in model.signature.outputs.items():
        if None in tensor.shape[1:]:
            sizes[name] = ceil(sizes[name] * growth)
    return sizes


def row_bytes(model: ModelInfo, asked: Sequence[Wanted], sizes: Mapping[str, int]) -> int:
    """About the most memory that it takes to make and send one row, which has `sizes` numbers in each output."""
    types = model.signature.outputs
    # The engine returns every output, asked for or not.
    total = sum(size * types[name].dtype.itemsize for name, size in sizes.items())
    for name, classes, raw, _ in asked:
        if classes:
            letters = max(map(len, _labels(model, name)), default=0)
            total += min(classes, sizes[name]) * (_CLASS_BYTES + 4 * letters) + 12 * sizes[name]
        else:
            total += sizes[name] * (_RAW_COPIES * types[name].dtype.itemsize if raw else NUMBER_BYTES)
    return total


def result_bytes(model: ModelInfo, asked: Sequence[Wanted], result: Tensors) -> int:
    """Like `row_bytes`, for all the rows that an engine has returned, by their real sizes and with their text."""
    rows = len(next(iter(result.values())))
    tensors = result if model.signature.batched else whole_outputs(model, result)
    total = rows * row_bytes(model, asked, {name: tensors[name].size // rows for name in model.outputs})
    for name, declared in model.signature.outputs.items():
        if declared.dtype == object:
            total += sum(_STRING_BYTES + _STRING_COPIES * len(text.encode()) for text in tensors[name].flat)
    return total


def whole_outputs(model: ModelInfo, result: Tensors) -> Tensors:
    """The outputs of a model without a batch axis, in the file's own shapes. An engine returns them as one row."""
    tensors = {}
    for name, declared in model.signature.outputs.items():
        row = np.asarray(result[name][0])
        # A photo's row lacks the file's first axis, if that has the size 1.
        tensors[name] = row[None] if declared.has_rank and row.ndim < len(declared.shape) else row
    return tensors


def output(model: ModelInfo, wanted: Wanted, results: Sequence[Tensors]) -> Output:
    """One output, from the results of the request's pieces."""
    name = wanted.name
    tensor = results[0][name] if len(results) == 1 else np.concatenate([piece[name] for piece in results])
    if model.signature.outputs[name].dtype == object:
        return Output(name, tensor.shape, [str(text).encode() for text in tensor.flat])
    if not np.isfinite(tensor).all():
        cause = likely_cause(model.precision, tensor)
        raise Refusal(422, f"output {name} is non-finite (NaN or infinity) for these inputs{cause}")
    if not wanted.classes:
        return Output(name, tensor.shape, tensor.ravel())
    batch = tensor.shape[:1] if model.signature.batched else ()
    rows = tensor.reshape(prod(batch), tensor.size // prod(batch))
    count = min(wanted.classes, rows.shape[1])
    return Output(name, (*batch, count), _classify(rows, count, _labels(model, name)) if count else [])


def _labels(model: ModelInfo, output: str) -> Sequence[str]:
    has_labels = isinstance(model.task, Classification) and output == model.task.output
    return (model.labels or ()) if has_labels else ()


def _classify(rows: NDArray[Any], count: int, labels: Sequence[str]) -> list[bytes]:
    """`value:index:label`, or `value:index` without labels. The values are raw, as Triton's are."""
    best = top_classes(rows if rows.dtype.kind == "f" else rows.astype(np.float64), count)
    values = np.take_along_axis(rows, best, axis=1)
    return [
        (f"{value:f}:{index}:{labels[index]}" if labels else f"{value:f}:{index}").encode()
        for value, index in zip(values.ravel().tolist(), best.ravel().tolist(), strict=True)
    ]
