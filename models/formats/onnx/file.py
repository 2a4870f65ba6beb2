"""Parses an ONNX file into a program."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx
import onnx.inliner
import onnx.version_converter
from google.protobuf.message import DecodeError
from onnx import AttributeProto, helper

from convserve.engine.errors import ModelError, require
from convserve.models.formats.importer.program import OpCall, Program
from convserve.models.formats.importer.translate import MALFORMED, Dialect
from convserve.models.formats.onnx.dynamic import lower_dynamic
from convserve.models.formats.onnx.external_data import ExternalData
from convserve.models.formats.onnx.guards import without_nan_guards
from convserve.models.formats.onnx.host_nodes import FileNodes, tensor_type
from convserve.models.formats.onnx.inputs import read_inputs, with_batch_axis
from convserve.models.formats.onnx.operators import OLDEST_OPSET, dialect
from convserve.models.formats.onnx.order import sort_nodes
from convserve.models.formats.onnx.qlinear import lower_qlinear
from convserve.models.formats.onnx.tail import cut_tail
from convserve.models.sources.changes import unchanged
from convserve.models.tensors import Signature, TensorType

_STANDARD_DOMAINS = ("", "ai.onnx")


def parse_onnx(path: Path) -> tuple[Program, Dialect]:
    try:
        with unchanged(path) as watch:
            model, opset = load_onnx(path)
            data = ExternalData(path, watch)
            for part in (*model.functions, *(each for node in model.graph.node for each in node.attribute)):
                data.embed(part)
            program = _program(model.graph, data)
        inputs = [declared for declared in model.graph.input if declared.name not in program.constants]
        program = replace(
            program,
            metadata={entry.key: entry.value for entry in model.metadata_props},
            declared=Signature(_types("input", inputs), _types("output", model.graph.output)),
            inputs=read_inputs(inputs, model.graph),
        )
        file = FileNodes(model, program.constants)
        if opset >= OLDEST_OPSET:
            program = cut_tail(file, program)
        return with_batch_axis(program), dialect(opset, file)
    except (DecodeError, RuntimeError, onnx.checker.ValidationError, *MALFORMED) as error:
        raise ModelError(f"{path.name} is cut off or is not an ONNX model ({error})") from None


def load_onnx(path: Path) -> tuple[onnx.ModelProto, int]:
    """Returns the model and its opset, upgraded if it is too old and ONNX can do that.

    Nodes are sorted and functions inlined. External data is not loaded.
    """
    model = onnx.load(path, format="protobuf", load_external_data=False)
    require(
        bool(model.opset_import) and model.HasField("graph"),
        f"{path.name} is cut off or is not an ONNX model",
    )
    opset = next(
        (each.version for each in model.opset_import if each.domain in _STANDARD_DOMAINS), OLDEST_OPSET
    )
    sort_nodes(model.graph)
    if opset < OLDEST_OPSET:
        with suppress(Exception):  # it raises several types
            upgraded = onnx.version_converter.convert_version(model, OLDEST_OPSET)
            # It takes the batch axis away from the inputs of an old Scan.
            if list(map(tensor_type, upgraded.graph.input)) == list(map(tensor_type, model.graph.input)):
                model, opset = upgraded, OLDEST_OPSET
    if model.functions:
        model = onnx.inliner.inline_local_functions(model)
    return model, opset


def _types(role: str, tensors: Iterable[onnx.ValueInfoProto]) -> dict[str, TensorType]:
    types = {}
    for declared in tensors:
        if kind := tensor_type(declared):
            types[_text(declared.name)] = kind
        else:  # an output's type may be left to be inferred
            other = (declared.type.WhichOneof("value") or "tensor").removesuffix("_type")
            require(
                role == "output" and other == "tensor",
                f"{role} {declared.name} is of type {other}, and only tensors are served: export it as a tensor"
                + (
                    ", without a final ZipMap"
                    if declared.type.sequence_type.elem_type.HasField("map_type")
                    else ""
                ),
            )
    return types


def _program(graph: onnx.GraphProto, data: ExternalData) -> Program:
    constants = {_text(tensor.name): data.array(tensor) for tensor in graph.initializer}
    constants |= {_text(tensor.values.name): data.dense(tensor) for tensor in graph.sparse_initializer}
    calls = [step for node in graph.node for step in lower_qlinear(_call(node, data))]
    calls = lower_dynamic(without_nan_guards(calls), [output.name for output in graph.output])
    return Program(
        inputs=(),
        constants=constants,
        calls=calls,
        outputs={_text(output.name): output.name for output in graph.output},
    )


def _text(name: str | bytes) -> str:
    """A name as text. Protobuf gives bytes for one that is not UTF-8, and decoding it reports the damage."""
    return name if isinstance(name, str) else name.decode()


def _call(node: onnx.NodeProto, data: ExternalData) -> OpCall:
    kind = _text(node.op_type) if node.domain in _STANDARD_DOMAINS else f"{node.domain}.{node.op_type}"
    attributes = {_text(attribute.name): _attribute(attribute, data) for attribute in node.attribute}
    if kind == "Split" and len(node.input) == 1 and "split" not in attributes:
        attributes.setdefault("num_outputs", len(node.output))  # it was implicit before opset 18
    return OpCall(
        _text(node.name or next(filter(None, node.output))),
        kind,
        list(node.input),
        list(node.output),
        attributes,
    )


def _attribute(attribute: AttributeProto, data: ExternalData) -> Any:
    match attribute.type:
        case AttributeProto.STRING:
            return attribute.s.decode(errors="replace")
        case AttributeProto.TENSOR:
            return data.array(attribute.t)
        case AttributeProto.GRAPH:
            return _program(attribute.g, data)
    return helper.get_attribute_value(attribute)
