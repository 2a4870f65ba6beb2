"""Merges the ONNX models of one network at several input sizes, so that onnxruntime holds its weights once."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import helper

from convserve.engine.cpu.onnx_model import Arrays, OnnxModel


def merge(models: Sequence[OnnxModel]) -> tuple[OnnxModel, list[Arrays]] | None:
    """One model with a dynamic height and width and, for each size, the constants that must be fed as inputs.

    Returns None if the models differ in more than their constants, as when padding depends on the size.
    """
    merged, *others = models
    graph = merged.proto.graph
    if any(other.proto.graph.node != graph.node for other in others):
        return None
    fed = [
        name
        for name, array in merged.constants.items()
        if not all(_same(array, other.constants[name]) for other in others)
    ]
    feeds = [{name: model.constants[name] for name in fed} for model in models]
    height, width = graph.input[0].type.tensor_type.shape.dim[2:]
    height.dim_param, width.dim_param = "height", "width"
    for name in fed:
        shapes = zip(*(arrays[name].shape for arrays in feeds), strict=True)
        shape = [sizes[0] if len(set(sizes)) == 1 else None for sizes in shapes]
        kind = helper.np_dtype_to_tensor_dtype(merged.constants.pop(name).dtype)
        graph.input.append(helper.make_tensor_value_info(name, kind, shape))
    return merged, feeds


def _same(a: NDArray[Any], b: NDArray[Any]) -> bool:
    """Compares addresses first: most weights are views of the same memory, so their values need not be read."""
    return a.__array_interface__ == b.__array_interface__ or np.array_equal(a, b, equal_nan=True)
