"""Parses an ONNX file into a program."""

import os
from pathlib import Path
from typing import Any

import onnx
import onnx.inliner
from google.protobuf.message import DecodeError
from onnx import AttributeProto, TensorProto, helper, numpy_helper

from convserve.engine.errors import ModelError
from convserve.engine.ops import require
from convserve.models.importer.program import Call, Constant, Input, Program
from convserve.models.importer.translate import MALFORMED

OLDEST_OPSET = 11
FLOAT_TYPES = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE)
_STANDARD_DOMAINS = ("", "ai.onnx")


def parse(path: Path) -> tuple[Program, int]:
    """The program, and the version of the standard operators that it uses."""
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
        versions = [each.version for each in model.opset_import if each.domain in _STANDARD_DOMAINS]
        require(bool(versions) and model.HasField("graph"), f"{path.name} is cut off or is not an ONNX model")
        require(
            versions[0] >= OLDEST_OPSET,
            f"{path.name} uses opset {versions[0]}: export it with opset {OLDEST_OPSET} or later",
        )
        if model.functions:
            model = onnx.inliner.inline_local_functions(model)
        return _program(model.graph, path), versions[0]
    except (DecodeError, RuntimeError, onnx.checker.ValidationError, *MALFORMED) as error:
        raise ModelError(f"{path.name} is cut off or is not an ONNX model ({error})") from None


def _program(graph: onnx.GraphProto, path: Path) -> Program:
    require(not graph.sparse_initializer, "sparse weights are not supported")
    constants = {_text(tensor.name): _array(tensor, path) for tensor in graph.initializer}
    return Program(
        inputs=[_input(declared) for declared in graph.input if declared.name not in constants],
        constants=constants,
        calls=[_call(node, path) for node in graph.node],
        outputs={_text(output.name): output.name for output in graph.output},
    )


def _text(name: str | bytes) -> str:
    """Protobuf hands over bytes where a string is not UTF-8."""
    return name if isinstance(name, str) else name.decode()


def _input(declared: onnx.ValueInfoProto) -> Input:
    name, tensor = _text(declared.name), declared.type.tensor_type
    kind = TensorProto.DataType.Name(tensor.elem_type).lower() if tensor.elem_type else "no tensor"
    require(tensor.elem_type in FLOAT_TYPES, f"input {name} is {kind}, and only float inputs are supported")
    if not tensor.HasField("shape"):
        return Input(name, name, [None] * 4)
    empty = any(size.HasField("dim_value") and size.dim_value == 0 for size in tensor.shape.dim)
    require(not empty, f"input {name} has an axis of size 0")
    return Input(name, name, [size.dim_value if size.dim_value > 0 else None for size in tensor.shape.dim])


def _call(node: onnx.NodeProto, path: Path) -> Call:
    kind = _text(node.op_type) if node.domain in _STANDARD_DOMAINS else f"{node.domain}.{node.op_type}"
    attributes = {_text(attribute.name): _attribute(attribute, path) for attribute in node.attribute}
    if kind == "Split" and len(node.input) == 1 and "split" not in attributes:
        attributes.setdefault("num_outputs", len(node.output))  # which it left unsaid before opset 18
    return Call(_text(node.name or node.output[0]), kind, list(node.input), list(node.output), attributes)


def _attribute(attribute: AttributeProto, path: Path) -> Any:
    match attribute.type:
        case AttributeProto.STRING:
            return attribute.s.decode()
        case AttributeProto.TENSOR:
            return _array(attribute.t, path)
        case AttributeProto.GRAPH:
            return _program(attribute.g, path)
    return helper.get_attribute_value(attribute)


def _array(tensor: TensorProto, path: Path) -> Constant:
    if tensor.data_location == TensorProto.EXTERNAL:
        data = _external_data({entry.key: entry.value for entry in tensor.external_data}, path)
        tensor = TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=data)
    return numpy_helper.to_array(tensor)


def _external_data(where: dict[str, str], model: Path) -> bytes:
    location = where["location"]
    file = Path(os.path.realpath(model.parent / location))
    # Caches and mounted volumes make links of the model and its data alike.
    beside = file.is_relative_to(model.parent.resolve()) or file.parent == model.resolve().parent
    require(
        beside and not Path(location).is_absolute() and ".." not in Path(location).parts,
        f"its weights are in {location!r}, but external data is read only from beside the model",
    )
    require(file.is_file(), f"its weights are in {location!r}, which is not beside it")
    size, offset = file.stat().st_size, int(where.get("offset", 0))
    length = int(where.get("length", size - offset))
    require(0 <= offset <= offset + length <= size, f"{location!r}, which holds its weights, is cut off")
    with file.open("rb") as stream:
        stream.seek(offset)
        return stream.read(length)
