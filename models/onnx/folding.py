"""Computes ONNX nodes whose inputs are all constants, with ONNX's own reference implementation."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from convserve.engine.errors import ModelError
from convserve.models.importer.operands import bounded, integers
from convserve.models.importer.program import Call, Constant

# What exporters apply to shapes and weights. Each is deterministic, and takes time in step with its tensors.
_FOLDED = """
    Abs Add And BatchNormalization Cast CastLike Ceil Clip Concat Constant ConstantOfShape DequantizeLinear
    Div Equal Exp Expand Flatten Floor Gather Greater GreaterOrEqual Identity Less LessOrEqual Log Max Min
    Mod Mul Neg Not Or Pad Pow Range Reciprocal ReduceL2 ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum
    Relu Reshape Round Shape Sigmoid Size Slice Softmax Split Sqrt Squeeze Sub Sum Transpose Unsqueeze Where
""".split()  # noqa: SIM905


def folder(call: Call, opset: int) -> Callable[..., Any] | None:
    if call.type == "Constant" and isinstance(value := call.attributes.get("value"), np.ndarray):
        return lambda: value  # paddle2onnx stores every weight so
    return partial(_evaluate, call, opset) if call.type in _FOLDED else None


def _evaluate(call: Call, opset: int, *inputs: Constant | None) -> list[Constant]:
    from onnx.reference import ReferenceEvaluator  # slow to import, and many files fold nothing

    feeds = {f"x{index}": array for index, array in enumerate(inputs) if array is not None}
    _check_size(call.type, list(feeds.values()))
    names = ["" if array is None else f"x{index}" for index, array in enumerate(inputs)]
    outputs = [f"y{index}" for index in range(len(call.outputs))]
    attributes: dict[str, Any] = {
        name: numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
        for name, value in call.attributes.items()
    }
    graph = helper.make_graph(
        [helper.make_node(call.type, names, outputs, **attributes)],
        "fold",
        [onnx.ValueInfoProto(name=name) for name in feeds],
        [onnx.ValueInfoProto(name=name) for name in outputs],
    )
    try:
        return list(map(np.asarray, ReferenceEvaluator(graph, opsets={"": opset}).run(None, feeds)))
    except Exception as error:  # it raises many kinds, at great length
        raise ModelError(f"its constants do not suit it ({str(error)[:120]})") from None


def _check_size(operator: str, inputs: list[Constant]) -> None:
    """A few bytes of these can ask for any amount of memory."""
    if operator in ("ConstantOfShape", "Expand"):
        bounded(integers(inputs[-1]))
    elif operator == "Range":
        start, stop, step = (array.item() for array in inputs)
        bounded([int((stop - start) / step)])
