"""Reads a safetensors file: eight bytes of length, a JSON header of that length, and the tensors end to end.

The library maps the file, or at least its header, and copying over a mapped file kills the process with SIGBUS.
The library's alternative, `deserialize`, copies every byte twice. Reading straight into arrays copies them once.
"""

import json
import os
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from convserve.engine.errors import ModelError, require

DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(bool),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    **{f"F{bits}": np.dtype(f"<f{bits // 8}") for bits in (16, 32, 64)},
    **{f"I{bits}": np.dtype(f"<i{bits // 8}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": np.dtype(f"<u{bits // 8}") for bits in (8, 16, 32, 64)},
}
_MAX_HEADER_BYTES = 100_000_000
"""The format's own limit."""


@dataclass(frozen=True)
class SafetensorsFile:
    tensors: dict[str, NDArray[Any]]
    metadata: dict[str, str]


def read_safetensors(path: Path) -> SafetensorsFile:
    try:
        return _read(path)
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise ModelError(f"{path.name} is cut off or is not a safetensors file ({error})") from None


def _read(path: Path) -> SafetensorsFile:
    with path.open("rb") as file:
        header_bytes = int.from_bytes(file.read(8), "little")
        data_bytes = os.fstat(file.fileno()).st_size - 8 - header_bytes
        if header_bytes > _MAX_HEADER_BYTES or data_bytes < 0:
            raise ValueError("its header's length is wrong")
        header = json.loads(file.read(header_bytes))
        metadata = dict(header.pop("__metadata__", None) or {})
        tensors, offset = {}, 0
        for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            require(
                entry["dtype"] in DTYPES, f"the weight {name!r} is {entry['dtype']}, which is not supported"
            )
            dtype, shape = DTYPES[entry["dtype"]], entry["shape"]
            if not all(type(size) is int and size >= 0 for size in shape):
                raise ValueError(f"the shape of {name!r} is wrong")
            size = prod(shape) * dtype.itemsize
            if entry["data_offsets"] != [offset, offset + size] or offset + size > data_bytes:
                raise ValueError(f"{name!r} is not where its header says")
            if file.readinto(data := np.empty(size, np.uint8).data) < size:
                raise ValueError(f"it ends inside {name!r}")
            tensors[name] = np.frombuffer(data, dtype).reshape(shape)
            offset += size
        if offset != data_bytes:
            raise ValueError("it holds more than its header lists")
    return SafetensorsFile(dict(sorted(tensors.items())), metadata)
