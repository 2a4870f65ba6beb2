"""Writes a graph as a standard ONNX file, which other runtimes run and which convserve reads back."""

from collections import defaultdict
from collections.abc import Mapping

import onnx
from onnx import helper

from convserve.engine.cpu.onnx_export import export, input_name, result_name, source_node
from convserve.engine.cpu.onnx_model import OnnxModel
from convserve.engine.dynamic_quantization import expand_dynamic_quantization
from convserve.engine.errors import require
from convserve.engine.graph import Graph

_MAX_WEIGHT_BYTES = 2**31 - 2**24
"""Protobuf holds 2 GB, of which some is left for the nodes."""
_MAIN_OPERATORS = {
    "Conv2D": "Conv",
    "Conv2DTranspose": "ConvTranspose",
    "Linear": "MatMul",
    "LayerNorm": "LayerNormalization",
    "Quantize": "QuantizeLinear",
}
"""Of the ONNX nodes for one layer, the reader names the layer after this one, or else after the last."""


def to_onnx(graph: Graph, metadata: Mapping[str, str] | None = None) -> bytes:
    """One self-contained file with a dynamic batch, in which inputs, outputs and layers keep their names.

    Quantised layers are in the QDQ form, with uint8 activations and int8 weights. The graph's extras are left out.
    """
    graph = expand_dynamic_quantization(graph.ending_at(graph.outputs))
    model = export(graph, portable=True)
    size = sum(array.nbytes for array in model.constants.values())
    require(size <= _MAX_WEIGHT_BYTES, f"its weights take {size / 1e9:.1f} GB, and an ONNX file holds 2 GB")
    _name_layers(model, graph)
    _name_inputs_and_outputs(model, graph)
    model.proto.producer_name = "convserve"
    helper.set_model_props(model.proto, dict(metadata or {}))
    return model.serialize()


def _name_layers(model: OnnxModel, graph: Graph) -> None:
    parts = defaultdict(list)
    for part in model.proto.graph.node:
        parts[source_node(part.name)].append(part)
    for index, node in enumerate(graph.nodes):
        main = (part for part in parts[index] if part.op_type == _MAIN_OPERATORS.get(node.op.type))
        named = next(main, parts[index][-1])
        # The steps into which a pass has expanded a layer share its name, and ONNX's names must be unique.
        name = node.name if graph.values[node.name] is node.output else f"{node.name}:{index}"
        for number, part in enumerate(parts[index]):
            part.name = name if part is named else f"{name}:{part.op_type}_{number}"


def _name_inputs_and_outputs(model: OnnxModel, graph: Graph) -> None:
    target = model.proto.graph
    names = {input_name(index): value.name for index, value in enumerate(graph.inputs)}
    names |= {result_name(name): name for name in graph.outputs}
    for node in target.node:
        for tensors in (node.input, node.output):
            tensors[:] = [names.get(name, name) for name in tensors]
    for declared in target.input:
        declared.name = names[declared.name]
    for declared, (name, value) in zip(target.output, graph.outputs.items(), strict=True):
        shape = ["batch", *value.shape[1:]]
        declared.CopyFrom(helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape))  # type: ignore[arg-type]
