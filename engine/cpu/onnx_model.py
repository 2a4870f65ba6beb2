"""An ONNX model whose constants stay NumPy arrays. Copying weights through protobuf would dominate load time."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

Arrays = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class OnnxModel:
    proto: onnx.ModelProto
    """The inputs, nodes and outputs. It has no initializers."""
    constants: Arrays = field(default_factory=dict)

    def serialize(self, external: Collection[str] = ()) -> bytes:
        """The model as the bytes of a file. For the `external` constants, only types and shapes are written."""
        whole = onnx.ModelProto()
        whole.CopyFrom(self.proto)
        whole.graph.initializer.extend(
            _placeholder(name, array) if name in external else numpy_helper.from_array(array, name)
            for name, array in self.constants.items()
        )
        return whole.SerializeToString()


def _placeholder(name: str, array: NDArray[Any]) -> onnx.TensorProto:
    return onnx.TensorProto(
        name=name,
        data_type=helper.np_dtype_to_tensor_dtype(array.dtype),
        dims=array.shape,
        data_location=onnx.TensorProto.EXTERNAL,
        external_data=[onnx.StringStringEntryProto(key="location", value="memory")],
    )
