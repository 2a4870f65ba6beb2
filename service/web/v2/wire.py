"""Tensors as the protocol carries them: as JSON numbers, or as raw bytes that follow the JSON."""

import re
import struct
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
import orjson
from starlette.responses import Response

from convserve.engine.errors import InputError
from convserve.engine.ops import Array
from convserve.models.tasks.scores import top_classes
from convserve.service.web.v2.schemas import InferRequest, Input, parse

JSON_LENGTH = "Inference-Header-Content-Length"
_DTYPES: dict[str, np.dtype[Any]] = {"FP32": np.dtype("<f4"), "FP16": np.dtype("<f2")}
_WINDOW_BITS = {"gzip": zlib.MAX_WBITS | 16, "deflate": zlib.MAX_WBITS}


@dataclass(frozen=True)
class Wanted:
    """How the client wants one output."""

    name: str
    binary: bool
    classes: int = 0
    """If not 0, that many of the best classes are sent as strings, in place of the tensor."""
    labels: Sequence[str] = ()


def read_request(body: bytes, json_length: str | None) -> tuple[InferRequest, memoryview]:
    """An infer request's JSON, and the bytes after it."""
    if json_length is None:
        json_length = str(len(body))
    if not re.fullmatch("[0-9]{1,18}", json_length) or int(json_length) > len(body):
        raise InputError(f"{JSON_LENGTH} must be the JSON's length, within the body's {len(body)} bytes")
    return parse(InferRequest, body[: int(json_length)]), memoryview(body)[int(json_length) :]


def read_tensors(inputs: Sequence[Input], binary: memoryview) -> dict[str, Array]:
    """Builds the input tensors. Their declared shapes must have been checked."""
    tensors = {}
    for entry in inputs:
        size = entry.parameters.binary_data_size if entry.parameters else None
        if (size is None) == (entry.data is None):
            raise InputError(f"input {entry.name} must have either data or parameters.binary_data_size")
        if size is None:
            values = _from_json(entry)
        else:
            values, binary = _from_bytes(entry, size, binary), binary[size:]
        if not np.isfinite(values).all():
            raise InputError(f"input {entry.name} holds a value that is not a finite {entry.datatype} number")
        tensors[entry.name] = values.astype(np.float32, copy=not values.flags.aligned).reshape(entry.shape)
    if binary:
        raise InputError(f"the body has {len(binary)} bytes after the last binary input")
    return tensors


def _from_json(entry: Input) -> np.ndarray[Any, Any]:
    try:
        with np.errstate(over="ignore"):
            values = np.array(entry.data, _DTYPES[entry.datatype])
    except (TypeError, ValueError):
        raise InputError(f"the data of input {entry.name} is not a regular array of numbers") from None
    if values.size != prod(entry.shape) or (values.ndim > 1 and list(values.shape) != entry.shape):
        raise InputError(
            f"input {entry.name} has shape {entry.shape}, which takes {prod(entry.shape)} values, "
            f"but its data has shape {list(values.shape)}",
        )
    return values


def _from_bytes(entry: Input, size: int, binary: memoryview) -> np.ndarray[Any, Any]:
    needed = prod(entry.shape) * _DTYPES[entry.datatype].itemsize
    if size != needed:
        raise InputError(f"input {entry.name} takes {needed} bytes, but its binary_data_size is {size}")
    if size > len(binary):
        raise InputError(f"input {entry.name} takes {size} bytes, but only {len(binary)} follow the JSON")
    return np.frombuffer(binary[:size], _DTYPES[entry.datatype])


def write_reply(
    head: Mapping[str, str], wanted: Sequence[Wanted], tensors: Mapping[str, Array], accept_encoding: str
) -> Response:
    entries, blobs = [], []
    for output in wanted:
        entry, blob = _write_output(output, tensors[output.name])
        entries.append(entry)
        blobs += [blob] if output.binary else []
    body = orjson.dumps({**head, "outputs": entries}, option=orjson.OPT_SERIALIZE_NUMPY)
    headers = {"Content-Type": "application/json", "Vary": "Accept-Encoding"}
    if blobs:
        headers |= {"Content-Type": "application/octet-stream", JSON_LENGTH: str(len(body))}
        body = b"".join([body, *blobs])
    if encoding := _preferred_encoding(accept_encoding):
        headers["Content-Encoding"] = encoding
        body = zlib.compress(body, level=1, wbits=_WINDOW_BITS[encoding])
    return Response(body, headers=headers)


def _write_output(output: Wanted, tensor: Array) -> tuple[dict[str, Any], bytes]:
    data: Any
    if output.classes:
        data = _classify(tensor.reshape(len(tensor), -1), output)
        entry = {"name": output.name, "datatype": "BYTES", "shape": [len(tensor), len(data) // len(tensor)]}
        blob = b"".join(struct.pack("<I", len(text)) + text for text in map(str.encode, data))
    else:
        data = tensor.ravel()
        entry = {"name": output.name, "datatype": "FP32", "shape": list(tensor.shape)}
        blob = data.tobytes() if output.binary else b""
    carried = {"parameters": {"binary_data_size": len(blob)}} if output.binary else {"data": data}
    return entry | carried, blob


def _classify(rows: Array, output: Wanted) -> list[str]:
    """`value:index:label`, or `value:index` without labels. The values are raw, as Triton's are."""
    best = top_classes(rows, min(output.classes, rows.shape[1]))
    values = np.take_along_axis(rows, best, axis=1)
    return [
        f"{value:f}:{index}:{output.labels[index]}" if output.labels else f"{value:f}:{index}"
        for value, index in zip(values.ravel().tolist(), best.ravel().tolist(), strict=True)
    ]


def _preferred_encoding(accept_encoding: str) -> str | None:
    offers = re.findall(r"\b(gzip|deflate)\b(?:\s*;\s*q=([01](?:\.[0-9]*)?))?", accept_encoding.lower())
    name, quality = max(offers, key=lambda offer: float(offer[1] or 1), default=(None, "0"))
    return name if float(quality or 1) else None
