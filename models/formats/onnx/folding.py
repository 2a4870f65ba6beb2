"""Uses the onnx package to evaluate one node on constants."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from convserve.engine.errors import ModelError
from convserve.engine.ops import Shape
from convserve.models.formats.importer.operands import MAX_STORED, bounded
from convserve.models.formats.importer.program import Constant, OpCall

# The operators that exporters apply to shapes, weights, masks and position tables. None is random or loops.
_FOLDED = """
    Abs Add And ArgMax ArgMin AveragePool BatchNormalization Cast CastLike Ceil Clip Concat Constant ConstantOfShape
    Conv Cos CumSum Div Einsum Equal Erf Exp Expand EyeLike Flatten Floor Gather GatherElements GatherND Gelu Gemm
    Greater GreaterOrEqual Identity IsInf IsNaN LayerNormalization Less LessOrEqual Log MatMul Max MaxPool Min Mod Mul
    Neg NonZero Not OneHot Or Pad Pow Range Reciprocal ReduceL2 ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum
    Relu Reshape Resize Round ScatterElements ScatterND Shape Sigmoid Sign Sin Size Slice Softmax Split Sqrt Squeeze
    Sub Sum Tanh Tile TopK Transpose Trilu Unsqueeze Where Xor
""".split()  # noqa: SIM905


def folder(call: OpCall, opset: int) -> Callable[..., Any] | None:
    if call.type == "Constant" and isinstance(value := call.attributes.get("value"), np.ndarray):
        return lambda: value  # paddle2onnx stores every weight this way
    return partial(_evaluate, call, opset) if call.type in _FOLDED else None


def _evaluate(call: OpCall, opset: int, *inputs: Constant | None) -> list[Constant]:
    from onnx.reference import ReferenceEvaluator  # slow to import, and many files fold nothing

    feeds = {f"x{index}": array for index, array in enumerate(inputs) if array is not None}
    for shape in _inferred(call, inputs, opset):  # a node of a few bytes can ask for any amount of memory
        bounded(shape, MAX_STORED)
    node = _node(call, inputs)
    given, wanted = ([onnx.ValueInfoProto(name=name) for name in names] for names in (feeds, node.output))
    graph = helper.make_graph([node], "fold", given, wanted)
    try:
        return list(map(np.asarray, ReferenceEvaluator(graph, opsets={"": opset}).run(None, feeds)))
    except Exception as error:  # it raises many types, with long messages
        raise ModelError(f"its constants do not suit it ({str(error)[:120]})") from None


def _inferred(call: OpCall, inputs: Sequence[Constant | None], opset: int) -> list[Shape]:
    types, data = {}, {}
    try:
        for index, x in enumerate(inputs):
            if x is not None:
                data[f"x{index}"] = tensor = numpy_helper.from_array(x)
                types[f"x{index}"] = helper.make_tensor_type_proto(tensor.data_type, x.shape)
        node = _node(call, inputs)
        found = onnx.shape_inference.infer_node_outputs(
            onnx.defs.get_schema(call.type, opset), node, types, data
        )
    except Exception:  # many types, for an unknown operator or a malformed node
        return []
    shapes = (found.get(name, onnx.TypeProto()).tensor_type.shape.dim for name in node.output)
    return [tuple(size.dim_value for size in shape) for shape in shapes]


def _node(call: OpCall, inputs: Sequence[object]) -> onnx.NodeProto:
    """The call as a node from x0, x1, ... to y0, y1, ..."""
    names = ["" if x is None else f"x{index}" for index, x in enumerate(inputs)]
    attributes: dict[str, Any] = {
        name: numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
        for name, value in call.attributes.items()
    }
    return helper.make_node(
        call.type, names, [f"y{index}" for index in range(len(call.outputs))], **attributes
    )
