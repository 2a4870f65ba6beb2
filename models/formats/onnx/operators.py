"""The table of supported ONNX operators. Each converter's signature declares what it supports of the operator."""

from functools import partial

from convserve.engine import ops
from convserve.engine.ops import Activation
from convserve.models.formats.importer.converters import applying, elu, identity, softmax
from convserve.models.formats.importer.translate import Converter, Dialect
from convserve.models.formats.onnx import arithmetic, quantized, shapes, weights, windows
from convserve.models.formats.onnx.cutting import Cutter
from convserve.models.formats.onnx.dynamic import DYNAMIC_CONVERTERS
from convserve.models.formats.onnx.einsum import einsum
from convserve.models.formats.onnx.folding import folder
from convserve.models.formats.onnx.host_nodes import FileNodes
from convserve.models.formats.onnx.integers import INTEGER_RULES
from convserve.models.formats.onnx.resize import resize

OLDEST_OPSET = 11
"""The oldest opset that our converters read. ONNX's version converter upgrades most older files to it."""

CONVERTERS: dict[str, Converter] = {
    "Abs": applying(Activation("Abs")),
    "Add": partial(arithmetic.combine, "Add"),
    "AveragePool": windows.also_1d(partial(windows.pool, "Avg")),
    "BatchNormalization": weights.batch_norm,
    "Cast": arithmetic.cast,
    "CastLike": arithmetic.cast_like,
    "Celu": arithmetic.celu,
    "Clip": arithmetic.clip,
    "Concat": shapes.concat,
    "Conv": windows.also_1d(windows.conv),
    "ConvTranspose": windows.also_1d(windows.conv_transpose),
    "DepthToSpace": shapes.depth_to_space,
    "DequantizeLinear": quantized.dequantize,
    "Div": partial(arithmetic.combine, "Div"),
    "Dropout": arithmetic.dropout,
    "Einsum": einsum,
    "Elu": elu,
    "Erf": applying(Activation("Erf")),
    "Exp": applying(Activation("Exp")),
    "Expand": shapes.expand,
    "Flatten": shapes.flatten,
    "Gather": shapes.gather,
    "Gelu": arithmetic.gelu,
    "Gemm": weights.gemm,
    "GlobalAveragePool": partial(windows.global_pool, "Avg"),
    "GlobalMaxPool": partial(windows.global_pool, "Max"),
    "GroupNormalization": weights.group_norm,
    "HardSigmoid": arithmetic.hard_sigmoid,
    "HardSwish": applying(Activation("Hardswish")),
    "Identity": identity,
    "If": shapes.if_,
    "InstanceNormalization": weights.instance_norm,
    "LayerNormalization": weights.layer_norm,
    "LeakyRelu": arithmetic.leaky_relu,
    "Log": applying(Activation("Log")),
    "LogSoftmax": partial(softmax, True),
    "LpNormalization": arithmetic.lp_normalization,
    "MatMul": weights.matmul,
    "Max": partial(arithmetic.combine, "Max"),
    "MaxPool": windows.also_1d(partial(windows.pool, "Max")),
    "Mean": arithmetic.mean,
    "Min": partial(arithmetic.combine, "Min"),
    "Mish": applying(Activation("Mish")),
    "Mul": partial(arithmetic.combine, "Mul"),
    "Neg": arithmetic.negate,
    "Pad": shapes.pad,
    "Pow": partial(arithmetic.combine, "Pow"),
    "PRelu": partial(arithmetic.combine, "PReLU"),
    "QuantizeLinear": quantized.quantize,
    "Reciprocal": arithmetic.reciprocal,
    "ReduceL2": partial(arithmetic.reduction, "L2"),
    "ReduceMax": partial(arithmetic.reduction, "Max"),
    "ReduceMean": partial(arithmetic.reduction, "Avg"),
    "ReduceMin": partial(arithmetic.reduction, "Min"),
    "ReduceSum": partial(arithmetic.reduction, "Sum"),
    "Relu": applying(ops.RELU),
    "Reshape": shapes.reshape,
    "Resize": resize,
    "Selu": arithmetic.selu,
    "Shape": shapes.shape,
    "Sigmoid": applying(Activation("Sigmoid")),
    "Size": shapes.size,
    "Slice": shapes.slice_,
    "Softmax": partial(softmax, False),
    "Sin": applying(Activation("Sin")),
    "Cos": applying(Activation("Cos")),
    "Softplus": applying(Activation("Softplus")),
    "Softsign": arithmetic.softsign,
    "Split": shapes.split,
    "Sqrt": applying(Activation("Sqrt")),
    "Squeeze": shapes.squeeze,
    "Sub": partial(arithmetic.combine, "Sub"),
    "Sum": partial(arithmetic.combine, "Add"),
    "Swish": arithmetic.swish,
    "Tanh": applying(Activation("Tanh")),
    "Tile": shapes.tile,
    "Transpose": shapes.transpose,
    "Unsqueeze": shapes.unsqueeze,
}

_BEFORE_OPSET_13: dict[str, Converter] = {
    "LogSoftmax": partial(arithmetic.softmax_before_opset_13, True),
    "Softmax": partial(arithmetic.softmax_before_opset_13, False),
}


_EXTENSIONS: dict[str, Converter] = {
    "com.microsoft.MatMulNBits": quantized.matmul_n_bits,
    **DYNAMIC_CONVERTERS,
}


def dialect(opset: int, file: FileNodes) -> Dialect:
    converters = CONVERTERS | _EXTENSIONS | (_BEFORE_OPSET_13 if opset < 13 else {})
    if opset < OLDEST_OPSET:  # its operators mean other things than our converters assume
        return Dialect({}, lambda call: None, shape_operators=(), cut=Cutter(file))
    return Dialect(
        converters,
        partial(folder, opset=opset),
        shape_operators=("Shape", "Size"),
        integer_rules=INTEGER_RULES,
        cut=Cutter(file),
    )
