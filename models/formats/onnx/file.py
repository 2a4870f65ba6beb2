"""Parses an ONNX file into a program."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx
import onnx.inliner
import onnx.version_converter
from google.protobuf.message import DecodeError
from onnx import AttributeProto, TensorProto, helper, numpy_helper

from convserve.engine.errors import ModelError, require
from convserve.models.formats.importer.program import Call, Constant, Input, Program
from convserve.models.formats.importer.translate import MALFORMED, Dialect
from convserve.models.formats.onnx.guards import without_nan_guards
from convserve.models.formats.onnx.operators import dialect
from convserve.models.formats.onnx.tail import cut_tail

OLDEST_OPSET = 11
"""Of those that our converters read. ONNX's own converter brings older files up to it."""
FLOAT_TYPES = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE)
_MOVES = ("Gather", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze")
_STANDARD_DOMAINS = ("", "ai.onnx")


def parse_onnx(path: Path) -> tuple[Program, Dialect]:
    try:
        model, opset = load_onnx(path)
        metadata = {entry.key: entry.value for entry in model.metadata_props}
        return cut_tail(model, replace(_program(model.graph, path), metadata=metadata)), dialect(opset)
    except (DecodeError, RuntimeError, onnx.checker.ValidationError, *MALFORMED) as error:
        raise ModelError(f"{path.name} is cut off or is not an ONNX model ({error})") from None


def load_onnx(path: Path) -> tuple[onnx.ModelProto, int]:
    """The model, with its functions inlined and without external data, at an opset that we read; and that opset."""
    model = onnx.load(path, format="protobuf", load_external_data=False)
    versions = [each.version for each in model.opset_import if each.domain in _STANDARD_DOMAINS]
    require(bool(versions) and model.HasField("graph"), f"{path.name} is cut off or is not an ONNX model")
    if versions[0] < OLDEST_OPSET:
        model = _upgraded(model, versions[0])
    if model.functions:
        model = onnx.inliner.inline_local_functions(model)
    return model, max(versions[0], OLDEST_OPSET)


def _upgraded(model: onnx.ModelProto, opset: int) -> onnx.ModelProto:
    try:
        return onnx.version_converter.convert_version(model, OLDEST_OPSET)
    except Exception as error:  # of several kinds, with the place in its source before the reason
        reason = str(error).rpartition("failed: ")[2][:200]
        raise ModelError(
            f"ONNX cannot bring its opset {opset} up to {OLDEST_OPSET} ({reason}): export it with a later one"
        ) from None


def _program(graph: onnx.GraphProto, path: Path) -> Program:
    require(not graph.sparse_initializer, "sparse weights are not supported")
    constants = {_text(tensor.name): _array(tensor, path) for tensor in graph.initializer}
    return Program(
        inputs=[_input(declared, graph) for declared in graph.input if declared.name not in constants],
        constants=constants,
        calls=without_nan_guards([_call(node, path) for node in graph.node]),
        outputs={_text(output.name): output.name for output in graph.output},
    )


def _text(name: str | bytes) -> str:
    """A name as text. Protobuf hands over bytes where it is not UTF-8, and decoding those raises."""
    return name if isinstance(name, str) else name.decode()


def _input(declared: onnx.ValueInfoProto, graph: onnx.GraphProto) -> Input:
    name, tensor = _text(declared.name), declared.type.tensor_type
    require(
        bool(tensor.elem_type), f"input {name} is no tensor, and only float inputs and images of uint8 load"
    )
    kind = TensorProto.DataType.Name(tensor.elem_type).lower()
    if tensor.elem_type in FLOAT_TYPES:
        kind = "float"
    elif kind == "uint8" and not _only_moved(name, graph):
        kind = "uint8 with no Cast to float before it is used"
    if not tensor.HasField("shape"):
        return Input(name, name, [None] * 4, kind)
    empty = any(size.HasField("dim_value") and size.dim_value == 0 for size in tensor.shape.dim)
    require(not empty, f"input {name} has an axis of size 0")
    return Input(
        name, name, [size.dim_value if size.dim_value > 0 else None for size in tensor.shape.dim], kind
    )


def _only_moved(name: str, graph: onnx.GraphProto) -> bool:
    """Whether nothing computes with an integer input as it is, where floats would give another result."""
    integers = {name}
    for node in graph.node:
        if integers.intersection(node.input) and node.op_type not in ("Cast", "Shape"):
            if node.op_type not in _MOVES:
                return False
            integers.update(node.output)
    return not any(output.name in integers for output in graph.output)


def channels_first(program: Program) -> Program | None:
    """A program whose one input is an image with its channels last, behind a transpose. None for any other."""
    match program.inputs:
        case [Input(sizes=[batch, height, width, 1 | 3 as channels]) as image] if height not in (1, 3):
            tensor = f"{image.tensor}/channels_first"
            turn = Call(tensor, "Transpose", [tensor], [image.tensor], {"perm": [0, 2, 3, 1]})
            image = replace(image, tensor=tensor, sizes=[batch, channels, height, width])
            return replace(program, inputs=[image], calls=[turn, *program.calls])
    return None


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
