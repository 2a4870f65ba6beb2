"""Reads a .pdiparams file: nameless tensors, one after another, in the order of their sorted names."""

import struct
from collections.abc import Mapping
from math import prod
from pathlib import Path

import numpy as np
from google.protobuf.message import DecodeError

from convserve.engine.errors import ModelError
from convserve.engine.ops import Shape, require
from convserve.models.importer.program import Constant
from convserve.models.paddle.schema import DTYPES, TensorMessage

_HEADER = struct.Struct("<IQII")  # version, levels of sequence offsets, version, length of the descriptor


def read_parameters(path: Path, shapes: Mapping[str, Shape]) -> dict[str, Constant]:
    """`shapes` are those that the program declares: with no names in the file, they are the only check."""
    require(path.is_file() or not shapes, f"its weights, {path.name}, are not beside it")
    data, offset = path.read_bytes() if shapes else b"", 0
    parameters = {}
    for name in sorted(shapes):
        damaged = f"{path.name} is cut off or damaged at {name}"
        try:
            *zeros, length = _HEADER.unpack_from(data, offset)
            offset += _HEADER.size + length
            require(not any(zeros) and offset <= len(data), damaged)
            tensor = TensorMessage.FromString(data[offset - length : offset])
        except (struct.error, DecodeError):
            raise ModelError(damaged) from None
        shape = tuple(tensor.shape)
        require(
            shape == shapes[name] and min(shape, default=0) >= 0,
            f"{path.name} holds a tensor of shape {list(shape)} for {name}, which has {list(shapes[name])}: "
            "it is damaged, or belongs to another model",
        )
        require(tensor.dtype in DTYPES, f"{name} in {path.name} has an unsupported data type")
        dtype = np.dtype(DTYPES[tensor.dtype]).newbyteorder("<")
        require(offset + prod(shape) * dtype.itemsize <= len(data), damaged)
        parameters[name] = np.frombuffer(data, dtype, prod(shape), offset).reshape(shape).copy()  # aligned
        offset += parameters[name].nbytes
    require(offset == len(data), f"{path.name} holds more than this model's weights: it belongs to another")
    return parameters
