"""Merges the ONNX models of one network at several input sizes, so that onnxruntime holds its weights once."""

from collections.abc import Iterable
from typing import Any

import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

Constants = dict[str, NDArray[Any]]


def merge(models: Iterable[onnx.ModelProto]) -> tuple[onnx.ModelProto, list[Constants]] | None:
    """One model with an open height and width, and what to feed it at each size: the constants that differ.

    None if the models differ in more than constants, as where padding depends on the size.
    """
    merged = next(others := iter(models))
    graph = merged.graph
    changes: list[dict[str, onnx.TensorProto]] = [{}]
    for other in others:
        if other.graph.node != graph.node:
            return None
        pairs = zip(graph.initializer, other.graph.initializer, strict=True)
        changes.append({ours.name: theirs for ours, theirs in pairs if ours != theirs})

    fed = [tensor for tensor in graph.initializer if any(tensor.name in changed for changed in changes)]
    constants = [
        {tensor.name: numpy_helper.to_array(changed.get(tensor.name, tensor)) for tensor in fed}
        for changed in changes
    ]
    height, width = graph.input[0].type.tensor_type.shape.dim[2:]
    height.dim_param, width.dim_param = "height", "width"
    for tensor in fed:
        shapes = zip(*(values[tensor.name].shape for values in constants), strict=True)
        shape = [sizes[0] if len(set(sizes)) == 1 else None for sizes in shapes]
        graph.input.append(helper.make_tensor_value_info(tensor.name, tensor.data_type, shape))
        graph.initializer.remove(tensor)
    return merged, constants
