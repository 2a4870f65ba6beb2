"""A file's nodes as it wrote them, from which any part can be handed to onnxruntime."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper

from convserve.engine.cpu.onnx_model import OnnxModel
from convserve.engine.cpu.session import is_embedded
from convserve.models.formats.importer.program import Constant
from convserve.models.formats.onnx.order import branches, node_reads, with_inner
from convserve.models.tensors import TensorType

InputTypes = Mapping[str, tuple[np.dtype[Any], Sequence[int | None] | None]]
"""Each input's type and shape. None is an open axis, or an unknown number of axes."""


class Part(NamedTuple):
    nodes: list[onnx.NodeProto]
    inputs: list[str]
    """The tensors that it must be given."""
    outputs: list[str]


class FileNodes:
    """It holds no path: `model` must have had its external data read, so onnxruntime opens no file."""

    def __init__(self, model: onnx.ModelProto, constants: Mapping[str, Constant]) -> None:
        self.constants = constants
        # Copies, since a view would keep the file's own copy of the weights in memory.
        self._graph = onnx.GraphProto(
            node=model.graph.node, input=model.graph.input, output=model.graph.output
        )
        self._empty = onnx.ModelProto(
            ir_version=max(model.ir_version, 4), opset_import=model.opset_import, functions=model.functions
        )

    @cached_property
    def _reads(self) -> list[tuple[onnx.NodeProto, list[str], list[str]]]:
        """Each node, with the tensors that it reads and those that it computes."""
        return [(n, sorted(node_reads(n) - {""}), list(filter(None, n.output))) for n in self._graph.node]

    def part(self, outputs: Iterable[str], given: Collection[str]) -> Part:
        """The nodes that compute `outputs`, going back no further than the `given` tensors."""
        outputs = list(dict.fromkeys(outputs))
        wanted, nodes, made = dict.fromkeys(outputs), [], set()
        for node, reads, results in reversed(self._reads):
            if any(name in wanted and name not in given for name in results):
                wanted |= dict.fromkeys(reads)
                made.update(results)
                nodes.append(node)
        return Part(
            nodes[::-1], [name for name in reversed(wanted) if name in given and name not in made], outputs
        )

    def model(self, part: Part, inputs: InputTypes, known: Mapping[str, Constant]) -> OnnxModel:
        """The part as a model. Each of the tensors that it must be given is among `inputs`, or has a `known` value."""
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), shape)
            for name, (dtype, shape) in inputs.items()
        ]
        proto = onnx.ModelProto()
        proto.CopyFrom(self._empty)
        results = [onnx.ValueInfoProto(name=name) for name in part.outputs]
        proto.graph.CopyFrom(helper.make_graph(part.nodes, "host", declared, results))
        for node in with_inner(proto.graph.node):
            if node.op_type == "Loop":
                _make_stoppable(node)
        read = set(part.outputs).union(*map(node_reads, part.nodes))
        return OnnxModel(
            proto, {name: array for name, array in self.constants.items() if name in read} | dict(known)
        )

    def dtype(self, tensor: str) -> np.dtype[Any]:
        """The type that the file gives a tensor. Where ONNX cannot infer it, it is taken to be the weights' float."""
        return self._types[tensor].dtype if tensor in self._types else self._usual_float

    def rank(self, tensor: str) -> int | None:
        """A tensor's number of axes, if ONNX can infer it."""
        kind = self._types.get(tensor)
        return len(kind.shape) if kind and kind.has_rank else None

    @cached_property
    def _usual_float(self) -> np.dtype[Any]:
        halved = any(array.dtype == np.float16 for array in self.constants.values())
        return np.dtype(np.float16 if halved else np.float32)

    @cached_property
    def _types(self) -> dict[str, TensorType]:
        ends = {x.name: tensor_type(x) for x in (*self._graph.output, *self._graph.input)}
        inputs: InputTypes = {
            x.name: (kind.dtype, kind.shape if kind.has_rank else None)
            for x in self._graph.input
            if x.name not in self.constants and (kind := ends[x.name])
        }
        inferred = inferred_types(self.model(Part(list(self._graph.node), [], []), inputs, {}))
        return {name: kind for name, kind in ends.items() if kind} | inferred


def _make_stoppable(loop: onnx.NodeProto) -> None:
    """onnxruntime looks for a stop only before a node, so a loop's body gets one that cannot be optimised away."""
    for body in branches(loop):
        body.node.extend(helper.make_node("Abs", [x.name], [f"{x.name}:stop"]) for x in body.input[:1])


def tensor_type(declared: onnx.ValueInfoProto) -> TensorType | None:
    """None for what is not a tensor, or has no type."""
    tensor = declared.type.tensor_type
    if not tensor.elem_type:
        return None
    sizes = (size.dim_value if size.HasField("dim_value") else -1 for size in tensor.shape.dim)
    return TensorType(
        helper.tensor_dtype_to_np_dtype(tensor.elem_type),
        tuple(None if size < 0 else size for size in sizes),
        has_rank=tensor.HasField("shape"),
    )


def inferred_types(model: OnnxModel) -> dict[str, TensorType]:
    """What ONNX can infer of the type and shape of each tensor that a model computes."""
    large = {name for name, array in model.constants.items() if not is_embedded(array)}
    try:
        graph = onnx.shape_inference.infer_shapes(model.serialize(large), data_prop=True).graph
        return {
            x.name: kind for x in (*graph.value_info, *graph.input, *graph.output) if (kind := tensor_type(x))
        }
    except Exception:  # many types, for a malformed node; onnxruntime then says what is wrong
        return {}
