"""Paddle's binary files: the protobuf messages of a .pdmodel, and the weights in a .pdiparams."""

import struct
from collections.abc import Mapping
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from convserve.engine.errors import ModelError, require
from convserve.engine.ops import Shape
from convserve.models.formats.importer.program import Constant

DENSE_TENSOR = 7
DTYPES = {0: "bool", 1: "int16", 2: "int32", 3: "int64", 4: "float16", 5: "float32", 6: "float64"}

# Message -> field -> (number, type); [] marks a repeated field. Parsers skip the fields left out here.
_MESSAGES = {
    "Program": {"blocks": (1, "Block[]")},
    "Block": {"variables": (3, "Variable[]"), "ops": (4, "Op[]")},
    "Variable": {"name": (1, "string"), "type": (2, "VariableType"), "persistable": (3, "bool")},
    "VariableType": {"kind": (1, "int32"), "dense": (3, "Dense")},
    "Dense": {"tensor": (1, "Tensor")},
    "Tensor": {"dtype": (1, "int32"), "shape": (2, "int64[]")},
    "Op": {
        "inputs": (1, "Slot[]"),
        "outputs": (2, "Slot[]"),
        "type": (3, "string"),
        "attributes": (4, "Attribute[]"),
    },
    "Slot": {"name": (1, "string"), "tensors": (2, "string[]")},
    "Attribute": {
        "name": (1, "string"),
        "int": (3, "int32"),
        "float": (4, "float"),
        "string": (5, "string"),
        "ints": (6, "int32[]"),
        "floats": (7, "float[]"),
        "bool": (10, "bool"),
        "long": (13, "int64"),
        "longs": (15, "int64[]"),
        "doubles": (16, "double[]"),
        "tensor": (17, "string"),
        "tensors": (18, "string[]"),
        "double": (19, "double"),
        "scalar": (20, "Scalar"),
        "scalars": (21, "Scalar[]"),
    },
    "Scalar": {"bool": (2, "bool"), "int": (3, "int64"), "double": (4, "double")},
}


def _message_classes() -> dict[str, Any]:
    field_type = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="paddle.proto", syntax="proto2")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for field_name, (number, declared) in fields.items():
            kind = declared.removesuffix("[]")
            label = field_type.LABEL_OPTIONAL if kind == declared else field_type.LABEL_REPEATED
            field = message.field.add(name=field_name, number=number, label=label)
            if kind in _MESSAGES:
                field.type, field.type_name = field_type.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = field_type.Type.Value(f"TYPE_{kind.upper()}")
    return message_factory.GetMessages([file], descriptor_pool.DescriptorPool())


_CLASSES = _message_classes()
ProgramMessage = _CLASSES["Program"]
_HEADER = struct.Struct("<IQII")  # version, levels of sequence offsets, version, length of the descriptor


def read_parameters(path: Path, shapes: Mapping[str, Shape]) -> dict[str, Constant]:
    require(path.is_file() or not shapes, f"its weights, {path.name}, are not beside it")
    views = parameter_views(path.read_bytes() if shapes else b"", path, shapes)
    return {name: view.copy() for name, view in views.items()}  # the copies are aligned


def parameter_views(data: bytes | bytearray, path: Path, shapes: Mapping[str, Shape]) -> dict[str, Constant]:
    """The contents of a .pdiparams file: nameless tensors, one after another, in the order of their sorted names.

    `shapes` are those that the program declares: with no names in the file, they are the only check.
    """
    offset, parameters = 0, {}
    for name in sorted(shapes):
        damaged = f"{path.name} is cut off or damaged at {name}"
        try:
            *zeros, length = _HEADER.unpack_from(data, offset)
            offset += _HEADER.size + length
            require(not any(zeros) and offset <= len(data), damaged)
            tensor = _CLASSES["Tensor"].FromString(bytes(data[offset - length : offset]))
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
        parameters[name] = np.frombuffer(data, dtype, prod(shape), offset).reshape(shape)
        offset += parameters[name].nbytes
    require(offset == len(data), f"{path.name} holds more than this model's weights: it belongs to another")
    return parameters
