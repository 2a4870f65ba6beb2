"""Parses an ONNX file into a program."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx
import onnx.inliner
import onnx.version_converter
from google.protobuf.message import DecodeError
from onnx import AttributeProto, TensorProto, helper

from convserve.engine.errors import ModelError, require
from convserve.models.formats.importer.program import Input, OpCall, Program
from convserve.models.formats.importer.translate import MALFORMED, Dialect
from convserve.models.formats.onnx.dynamic import lower_dynamic
from convserve.models.formats.onnx.external_data import ExternalData
from convserve.models.formats.onnx.guards import without_nan_guards
from convserve.models.formats.onnx.operators import dialect
from convserve.models.formats.onnx.order import sort_nodes
from convserve.models.formats.onnx.qlinear import lower_qlinear
from convserve.models.formats.onnx.tail import cut_tail
from convserve.models.sources.changes import unchanged

OLDEST_OPSET = 11
"""The oldest opset that our converters read. ONNX's version converter upgrades older files to it."""
FLOAT_TYPES = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE)
_MOVES = ("Gather", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze")
_READ_BYTES = ("Cast", "DequantizeLinear", "QLinearConv", "Shape")
_STANDARD_DOMAINS = ("", "ai.onnx")


def parse_onnx(path: Path) -> tuple[Program, Dialect]:
    try:
        with unchanged(path) as watch:
            model, opset = load_onnx(path)
            program = _program(model.graph, ExternalData(path, watch))
        metadata = {entry.key: entry.value for entry in model.metadata_props}
        return cut_tail(model, replace(program, metadata=metadata)), dialect(opset)
    except (DecodeError, RuntimeError, onnx.checker.ValidationError, *MALFORMED) as error:
        raise ModelError(f"{path.name} is cut off or is not an ONNX model ({error})") from None


def load_onnx(path: Path) -> tuple[onnx.ModelProto, int]:
    """Returns the model and its opset, upgraded if it is too old.

    Nodes are sorted and functions inlined. External data is not loaded.
    """
    model = onnx.load(path, format="protobuf", load_external_data=False)
    versions = [each.version for each in model.opset_import if each.domain in _STANDARD_DOMAINS]
    require(bool(versions) and model.HasField("graph"), f"{path.name} is cut off or is not an ONNX model")
    sort_nodes(model.graph)
    if versions[0] < OLDEST_OPSET:
        model = _upgraded(model, versions[0])
    if model.functions:
        model = onnx.inliner.inline_local_functions(model)
    return model, max(versions[0], OLDEST_OPSET)


def _upgraded(model: onnx.ModelProto, opset: int) -> onnx.ModelProto:
    try:
        return onnx.version_converter.convert_version(model, OLDEST_OPSET)
    except Exception as error:  # it raises several types, whose messages start with a C++ source location
        reason = str(error).rpartition("failed: ")[2][:200]
        raise ModelError(
            f"ONNX cannot bring its opset {opset} up to {OLDEST_OPSET} ({reason}): export it with a later one"
        ) from None


def _program(graph: onnx.GraphProto, data: ExternalData) -> Program:
    require(not graph.sparse_initializer, "sparse weights are not supported")
    constants = {_text(tensor.name): data.array(tensor) for tensor in graph.initializer}
    calls = [step for node in graph.node for step in lower_qlinear(_call(node, data))]
    calls = lower_dynamic(without_nan_guards(calls), [output.name for output in graph.output])
    return Program(
        inputs=[_input(declared, graph) for declared in graph.input if declared.name not in constants],
        constants=constants,
        calls=calls,
        outputs={_text(output.name): output.name for output in graph.output},
    )


def _text(name: str | bytes) -> str:
    """A name as text. Protobuf gives bytes for one that is not UTF-8, and decoding it reports the damage."""
    return name if isinstance(name, str) else name.decode()


def _input(declared: onnx.ValueInfoProto, graph: onnx.GraphProto) -> Input:
    name, tensor = _text(declared.name), declared.type.tensor_type
    require(
        bool(tensor.elem_type),
        f"input {name} is not a tensor, and only float inputs and images of uint8 load",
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
    """Whether an integer input is only moved until it becomes float, so that reading it as floats is exact."""
    integers = {name}
    for node in graph.node:
        if integers.intersection(node.input) and node.op_type not in _READ_BYTES:
            if node.op_type not in _MOVES:
                return False
            integers.update(node.output)
    return not any(output.name in integers for output in graph.output)


def channels_first(program: Program) -> Program | None:
    """If the program's only input is a channels-last image, a version that takes it channels first."""
    match program.inputs:
        case [Input(sizes=[batch, height, width, 1 | 3 as channels]) as image] if height not in (1, 3):
            tensor = f"{image.tensor}/channels_first"
            turn = OpCall(tensor, "Transpose", [tensor], [image.tensor], {"perm": [0, 2, 3, 1]})
            image = replace(image, tensor=tensor, sizes=[batch, channels, height, width])
            return replace(program, inputs=[image], calls=[turn, *program.calls])
    return None


def _call(node: onnx.NodeProto, data: ExternalData) -> OpCall:
    kind = _text(node.op_type) if node.domain in _STANDARD_DOMAINS else f"{node.domain}.{node.op_type}"
    attributes = {_text(attribute.name): _attribute(attribute, data) for attribute in node.attribute}
    if kind == "Split" and len(node.input) == 1 and "split" not in attributes:
        attributes.setdefault("num_outputs", len(node.output))  # it was implicit before opset 18
    return OpCall(_text(node.name or node.output[0]), kind, list(node.input), list(node.output), attributes)


def _attribute(attribute: AttributeProto, data: ExternalData) -> Any:
    match attribute.type:
        case AttributeProto.STRING:
            return attribute.s.decode()
        case AttributeProto.TENSOR:
            return data.array(attribute.t)
        case AttributeProto.GRAPH:
            return _program(attribute.g, data)
    return helper.get_attribute_value(attribute)
