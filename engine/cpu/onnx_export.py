"""Writes a graph as an ONNX model with a dynamic batch, for the CPU backend."""

from math import prod
from typing import Any

import numpy as np
import onnx
from onnx import helper

from convserve.engine import ops
from convserve.engine.cpu.onnx_gradients import activation_gradient, filter_gradient, layer_norm_gradient
from convserve.engine.cpu.onnx_model import OnnxModel
from convserve.engine.cpu.onnx_quantized import (
    ConvToFloats,
    conv_to_floats,
    dequantized_weight,
    dynamic_quantize,
    is_float_layer,
    keep_in_float,
    layer_weights,
    quantize,
)
from convserve.engine.cpu.onnx_selections import export_selection
from convserve.engine.cpu.onnx_writer import Writer
from convserve.engine.gradients.ops import ActivationGradient, FilterGradient, LayerNormGradient
from convserve.engine.graph import Graph
from convserve.engine.selections import Selection
from convserve.engine.window import Window

OPSET = 20
IR_VERSION = 9
_LONG_ROW = 128
"""From this many elements after a softmax's axis, spelling it out is faster than onnxruntime's own Softmax."""


def input_name(index: int) -> str:
    return f"input{index}"


def result_name(name: str) -> str:
    """The ONNX name of an output. The prefix keeps it from colliding with the names of inner tensors."""
    return f"result:{name}"


def source_node(onnx_node: str) -> int | None:
    """The index in `graph.nodes` of the node that an ONNX node is part of."""
    index = onnx_node.partition("/")[0]
    return int(index) if index.isdigit() else None


def export(graph: Graph, portable: bool = False) -> OnnxModel:
    """The model for onnxruntime on this processor or, with `portable`, for any runtime."""
    model = OnnxModel(onnx.ModelProto(ir_version=IR_VERSION, opset_import=[helper.make_opsetid("", OPSET)]))
    target = model.proto.graph
    target.name = "convserve"
    names = {value: input_name(index) for index, value in enumerate(graph.inputs)}
    for value, name in names.items():
        shape = ["batch", *value.shape[1:]]
        target.input.append(helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape))  # type: ignore[arg-type]
    result_names = {value: result_name(name) for name, value in graph.results.items()}
    for index, node in enumerate(graph.nodes):
        write = Writer(model, graph, index, portable)
        names[node.output] = _export_node(write, *(names[x] for x in node.inputs))
        if node.output in result_names:  # rename the tensor, since an Identity would copy it
            names[node.output] = target.node[-1].output[0] = result_names[node.output]
    for name, value in graph.results.items():
        if (result := result_name(name)) != names[value]:  # an input, or a value with several names
            target.node.append(helper.make_node("Identity", [names[value]], [result], result))
        target.output.append(helper.make_empty_tensor_value_info(result))
    _drop_unread_floats(target)
    return model


def _drop_unread_floats(graph: onnx.GraphProto) -> None:
    """Removes each DequantizeLinear that is unused because ConvInteger reads its input. onnxruntime would run it."""
    read = {name for node in graph.node for name in node.input} | {output.name for output in graph.output}
    for index, node in reversed(list(enumerate(graph.node))):
        if node.op_type == "DequantizeLinear" and node.output[0] not in read:
            del graph.node[index]


def _export_node(write: Writer, x: str, *others: str) -> str:
    """Writes the ONNX nodes for one of our nodes, given its inputs' names, and returns the last one's output."""
    op = write.node.op
    if write.portable and is_float_layer(op):
        x = keep_in_float(write, x)
    match op:
        case ConvToFloats():
            return conv_to_floats(write, op, x, group=op.groups, **_geometry(op.window))
        case ops.Conv():
            return write("Conv", x, *layer_weights(write, op), group=op.groups, **_geometry(op.window))
        case ops.Quantize():
            return quantize(write, op, x)
        case ops.DynamicQuantize():
            return dynamic_quantize(write, x)
        case ops.BatchNorm(use_global_stats=False):
            return _normalize_by_batch(write, op, x)
        case ops.Moments():
            pair = write(
                "Concat", *(write("Reshape", y, write.ints([1, -1, 1])) for y in _moments(write, x)), axis=2
            )
            return write("Expand", pair, write("Concat", write("Shape", x, end=2), write.ints([2]), axis=0))
        case ops.BatchNorm():
            weights = map(write.floats, (op.scale, op.bias, op.mean, op.variance))
            return write("BatchNormalization", x, *weights, epsilon=float(op.epsilon))
        case ops.Softmax():
            return _softmax(write, op, x)
        case ops.Reshape():
            return write("Reshape", x, write.ints([-1, *op.shape[1:]]))
        case ops.Transpose():
            return _transpose(write, op, x)
        case ops.Concat():
            return write("Concat", x, *others, axis=op.axis)
        case ops.ConvTranspose():
            return _conv_transpose(write, op, x)
        case ops.Linear():
            return _linear(write, op, x)
        case ops.Constant():
            shape = write("Concat", write("Shape", x, end=1), write.ints(op.array.shape[1:]), axis=0)
            return write("Expand", write.floats(op.array), shape)
        case ops.MatMul():
            return write("MatMul", x, *others)
        case ops.Attention():
            return _attention(write, op, x, *others)
        case ops.LayerNorm():
            return _layer_norm(write, op, x)
        case ops.Activation():
            return _activation(write, op, x)
        case ops.Arithmetic():
            return _arithmetic(write, op, x, *others)
        case ops.Pool():
            return _pool(write, op, x)
        case ops.Reduce():
            return _reduce(write, op, x)
        case ops.Resize():
            return _resize(write, op, x)
        case ops.Slice():
            return _slice(write, op, x)
        case ops.Pad():
            return _pad(write, op, x)
        case ActivationGradient():
            return activation_gradient(write, op.layer, x, *others)
        case LayerNormGradient():
            return layer_norm_gradient(write, op.layer, x, *others)
        case FilterGradient():
            return filter_gradient(write, op.layer, x, *others)
        case Selection():
            return export_selection(write, x, *others)
    raise TypeError(f"{op.type} has no ONNX form")


def _geometry(window: Window) -> dict[str, Any]:
    return {
        "kernel_shape": window.size,
        "strides": window.stride,
        "pads": window.padding,
        # onnxruntime's integer average pool refuses this attribute, whatever its value.
        "dilations": None if window.dilation == (1, 1) else window.dilation,
    }


def _transpose(write: Writer, op: ops.Transpose, x: str) -> str:
    """onnxruntime is several times as fast when it moves one axis at a time. A pixel shuffle takes two such moves."""
    rank, moved = len(op.order), op.order[-1]
    others = [axis for axis in range(rank) if axis != moved]
    rest = [others.index(axis) for axis in op.order[:-1]]
    if moved in (0, rank - 1) or rest == sorted(rest) or rest[-1] != rank - 2:
        return write("Transpose", x, perm=op.order)
    # Joining the last two axes also stops onnxruntime from fusing the two moves again.
    kept = [0] * (rank - 2)
    rows = write("Reshape", write("Transpose", x, perm=[*others, moved]), write.ints([*kept, -1]))
    last = write.node.output.shape[-1]
    return write("Reshape", write("Transpose", rows, perm=rest), write.ints([*kept, -1, last]))


def _conv_transpose(write: Writer, op: ops.ConvTranspose, x: str) -> str:
    # onnxruntime rejects large output padding. So it is subtracted from the cropping, and the rest is padded on.
    cut = np.subtract(op.window.padding[2:], op.output_padding)
    geometry = _geometry(op.window) | {"pads": (*op.window.padding[:2], *np.maximum(cut, 0).tolist())}
    if cut.min() >= 0:
        return write("ConvTranspose", x, *map(write.floats, op.parameters), group=op.groups, **geometry)
    y = write("ConvTranspose", x, write.floats(op.weight), group=op.groups, **geometry)
    y = write("Pad", y, write.ints([0] * 6 + np.maximum(-cut, 0).tolist()))
    return y if op.bias is None else write("Add", y, write.floats(op.bias[:, None, None]))


def _linear(write: Writer, op: ops.Linear, x: str) -> str:
    if op.weight_scales is None:
        weight = write.floats(op.weight.T)
    elif len(write.node.output.shape) == 2 and write.graph.rounding_of(write.node.inputs[0]):
        return write("Gemm", x, *layer_weights(write, op), transB=1)
    else:
        weight = dequantized_weight(write, op, transposed=True)
    y = write("MatMul", x, weight)
    return y if op.bias is None else write("Add", y, write.floats(op.bias))


def _softmax(write: Writer, op: ops.Softmax, x: str) -> str:
    """Spells out a softmax over an inner axis, for which onnxruntime transposes the tensor twice on one thread."""
    if write.portable or prod(write.node.output.shape[op.axis + 1 :]) < _LONG_ROW:
        return write(op.type, x, axis=op.axis)
    axes = write.ints([op.axis])
    shifted = write("Sub", x, write("ReduceMax", x, axes))
    total = write("ReduceSum", powers := write("Exp", shifted), axes)
    return write("Sub", shifted, write("Log", total)) if op.log else write("Div", powers, total)


def _attention(write: Writer, op: ops.Attention, queries: str, keys: str, values: str) -> str:
    *heads, length, width = range(len(write.node.output.shape))
    scores = write("MatMul", queries, write("Transpose", keys, perm=(*heads, width, length)))
    scores = write("Mul", scores, write.floats(op.scale))
    if op.bias is not None:
        scores = write("Add", scores, write.floats(op.bias))
    return write("MatMul", write("Softmax", scores, axis=-1), values)


def _moments(write: Writer, x: str) -> tuple[str, str]:
    """Each channel's mean and variance, shaped to broadcast. Sums are float64, as a batch has many pixels."""
    axes = write.ints([0, *range(2, len(write.node.inputs[0].shape))])
    x = write("Cast", x, to=onnx.TensorProto.DOUBLE)
    centred = write("Sub", x, mean := write("ReduceMean", x, axes))
    variance = write("ReduceMean", write("Mul", centred, centred), axes)
    return write("Cast", mean, to=onnx.TensorProto.FLOAT), write("Cast", variance, to=onnx.TensorProto.FLOAT)


def _normalize_by_batch(write: Writer, op: ops.BatchNorm, x: str) -> str:
    mean, variance = _moments(write, x)
    scale, bias = (
        write.floats(y.reshape(-1, *[1] * len(write.node.output.shape[2:]))) for y in op.parameters
    )
    gain = write("Div", scale, write("Sqrt", write("Add", variance, write.floats(op.epsilon))))
    return write("Add", write("Mul", write("Sub", x, mean), gain), bias)


def _layer_norm(write: Writer, op: ops.LayerNorm, x: str) -> str:
    order = list(range(len(write.node.output.shape)))
    order[op.axis], order[-1] = order[-1], order[op.axis]

    def swap(x: str) -> str:
        return x if order == sorted(order) else write("Transpose", x, perm=order)

    weights = [write.floats(array) for array in (op.scale, op.bias) if array is not None]
    return swap(write("LayerNormalization", swap(x), *weights, epsilon=float(op.epsilon)))


def _activation(write: Writer, op: ops.Activation, x: str) -> str:
    alpha, beta = float(op.alpha), float(op.beta)
    match op.function:
        case "ReLU":
            return write("Relu", x)
        case "Clip":
            return write("Clip", x, write.floats(alpha), write.floats(beta))
        case "LeakyReLU":
            return write("LeakyRelu", x, alpha=alpha)
        case "ELU":
            return write("Elu", x, alpha=alpha)
        case "Hardsigmoid":
            return write("HardSigmoid", x, alpha=alpha, beta=beta)
        case "GELU" | "GELUTanh":
            return write("Gelu", x, approximate="none" if op.function == "GELU" else "tanh")
        # onnxruntime would expand ONNX's HardSwish and Mish itself, into nodes that a trace cannot place.
        case "Hardswish":
            return write("Mul", x, write("HardSigmoid", x, alpha=1 / 6, beta=0.5))
        case "Mish":
            return write("Mul", x, write("Tanh", write("Softplus", x)))
        case "SiLU":
            return write("Mul", x, write("Sigmoid", x))
        case "Sigmoid" | "Tanh" | "Softplus" | "Erf" | "Exp" | "Log" | "Sqrt" | "Abs" | "Sin" | "Cos":
            return write(op.function, x)


def _arithmetic(write: Writer, op: ops.Arithmetic, *inputs: str) -> str:
    if op.constant is not None:
        constant = write.floats(op.constant)
        inputs = (constant, *inputs) if op.constant_first else (*inputs, constant)
    if op.operator == "PReLU":  # ONNX's PRelu broadcasts only the slope
        x, slope = inputs
        if write.portable and write.node.inputs[0].shape == write.node.output.shape and not op.constant_first:
            return write("PRelu", x, slope)
        return write("Where", write("Less", x, write.floats(0)), write("Mul", x, slope), x)
    return write(op.operator, *inputs)


def _pool(write: Writer, op: ops.Pool, x: str) -> str:
    window, size, positions = op.window, write.node.inputs[0].shape[2:], write.node.output.shape[2:]
    before, after = window.padding[:2], window.padding[2:]
    # Runtimes disagree on the last window in ceil mode, so the part that sticks out is written as padding.
    reach = [(positions[i] - 1) * window.stride[i] + window.span[i] - before[i] - size[i] for i in (0, 1)]
    padded = tuple(map(max, after, reach))
    geometry = _geometry(window) | {"pads": (*before, *padded)}
    accepted = all(max(before[i], padded[i]) < window.size[i] for i in (0, 1))  # by onnxruntime
    if accepted and op.kind == "Max":
        return write("MaxPool", x, **geometry)
    if accepted and not (op.count_padding and padded != after):
        if window.dilation != (1, 1):
            x = keep_in_float(write, x)
        return write("AveragePool", x, count_include_pad=int(op.count_padding), **geometry)

    geometry["pads"] = None
    widths = write.ints([0, 0, *before, 0, 0, *padded])
    if op.kind == "Max":
        return write("MaxPool", write("Pad", x, widths, write.floats(-np.inf)), **geometry)

    share = op.divisors(write.node.inputs[0].shape) / window.taps
    return write("Div", write("AveragePool", write("Pad", x, widths), **geometry), write.floats(share))


def _reduce(write: Writer, op: ops.Reduce, x: str) -> str:
    if op.axes == (2, 3) and len(write.node.output.shape) == 4:
        return write("GlobalMaxPool" if op.kind == "Max" else "GlobalAveragePool", x)
    return write("ReduceMax" if op.kind == "Max" else "ReduceMean", x, write.ints(op.axes))


def _resize(write: Writer, op: ops.Resize, x: str) -> str:
    # Constant scales let onnxruntime resize in its convolutions' blocked layout, which saves two conversions.
    multiples, remainders = np.divmod(op.size, write.node.inputs[0].shape[2:])
    if op.scales or not remainders.any():
        target = [write.floats([1, 1, *(op.scales or multiples)])]
    else:
        target = ["", write("Concat", write("Shape", x, end=2), write.ints(op.size), axis=0)]
    modes = {"mode": op.mode, "coordinate_transformation_mode": op.coordinates, "nearest_mode": op.rounding}
    return write("Resize", x, "", *target, **modes)


def _slice(write: Writer, op: ops.Slice, x: str) -> str:
    # A range's negative stop means "before the first element", but ONNX would count it from the end.
    bounds = [
        (kept.start, kept.stop if kept.stop >= 0 else -(2**62), axis, kept.step)
        for axis, kept in enumerate(op.ranges)
    ]
    bounds[0] = (0, 2**62, 0, 1)
    return write("Slice", x, *map(write.ints, zip(*bounds, strict=True)))


def _pad(write: Writer, op: ops.Pad, x: str) -> str:
    if op.mode == "constant" or write.portable:
        pads = write.ints(np.transpose(op.widths).ravel())
        return write("Pad", x, pads, write.floats(op.value), mode=op.mode)
    # onnxruntime's other modes fail once the padding is wider than the tensor.
    for axis, (size, widths) in enumerate(zip(write.node.inputs[0].shape, op.widths, strict=True)):
        if any(widths):
            x = write("Gather", x, write.ints(np.pad(np.arange(size), widths, op.mode)), axis=axis)
    return write("Identity", x)
