"""Reads an ONNX file's inputs: which of them our graph can take, and how an image among them is laid out."""

from collections.abc import Sequence
from dataclasses import replace

import onnx
from onnx import TensorProto

from convserve.models.formats.importer.program import Input, OpCall, Program

FLOAT_TYPES = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE)
_MOVES = ("Gather", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze")
_READ_BYTES = ("Cast", "DequantizeLinear", "QLinearConv", "Shape")


def read_inputs(declared: Sequence[onnx.ValueInfoProto], graph: onnx.GraphProto) -> list[Input]:
    """The input with the most axes says what the batch is. One whose first axis cannot be that is shared."""
    inputs = [_input(each, graph) for each in declared]
    batch = max((each.sizes for each in inputs), key=len, default=())[:1]

    def has_batch(sizes: Sequence[int | None]) -> bool:
        if not sizes or sizes[0] == 0 or batch[0] == 0:
            return False
        return sizes[0] in (None, batch[0]) or (batch[0] is None and len(sizes) > 1 and sizes[0] == 1)

    return [
        each
        if has_batch(each.sizes)
        else replace(each, sizes=[1, *each.sizes], type="without a batch axis", has_batch=False)
        for each in inputs
    ]


def _input(declared: onnx.ValueInfoProto, graph: onnx.GraphProto) -> Input:
    name, tensor = declared.name, declared.type.tensor_type
    kind = TensorProto.DataType.Name(tensor.elem_type).lower()
    if tensor.elem_type in FLOAT_TYPES:
        kind = "float"
    elif kind == "uint8" and not _only_moved(name, graph):
        kind = "uint8 with no Cast to float before it is used"
    if not tensor.HasField("shape"):
        return Input(name, name, [None] * 4, kind)
    sizes = [
        each.dim_value if each.HasField("dim_value") and each.dim_value >= 0 else None
        for each in tensor.shape.dim
    ]
    return Input(name, name, sizes, "empty" if 0 in sizes else kind)


def _only_moved(name: str, graph: onnx.GraphProto) -> bool:
    """Whether an integer input is only moved until it becomes float, so that reading it as floats is exact."""
    integers = {name}
    for node in graph.node:
        if integers.intersection(node.input) and node.op_type not in _READ_BYTES:
            if node.op_type not in _MOVES:
                return False
            integers.update(node.output)
    return not any(output.name in integers for output in graph.output)


def with_batch_axis(program: Program) -> Program:
    """If the only input is one image with no batch axis, as torchvision's detectors take, a version that has one."""
    weights = (program.constants.get(call.inputs[1]) for call in program.calls if call.type == "Conv")
    match program.inputs, getattr(next(weights, None), "shape", ()):
        case [Input(sizes=[3 | None, height, width]) as image], (_, 3, _, _):
            tensor = f"{image.tensor}/batch"
            squeeze = OpCall(tensor, "Squeeze", [tensor], [image.tensor], {"axes": [0]})
            image = replace(image, tensor=tensor, sizes=[1, 3, height, width], layout="one image")
            return replace(program, inputs=[image], calls=[squeeze, *program.calls])
    return program


def channels_first(program: Program) -> Program | None:
    """If the program's only input is a channels-last image, a version that takes it channels first."""
    match program.inputs:
        case [Input(sizes=[batch, height, width, 1 | 3 as channels], layout="as is") as image] if (
            height not in (1, 3)
        ):
            tensor = f"{image.tensor}/channels_first"
            turn = OpCall(tensor, "Transpose", [tensor], [image.tensor], {"perm": [0, 2, 3, 1]})
            image = replace(
                image, tensor=tensor, sizes=[batch, channels, height, width], layout="channels last"
            )
            return replace(program, inputs=[image], calls=[turn, *program.calls])
    return None
