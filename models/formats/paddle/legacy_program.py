"""Parses a .pdmodel file, and arranges each op's inputs and attributes as Paddle 3's op has them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from convserve.engine.errors import require
from convserve.models.formats.importer.program import Program
from convserve.models.formats.importer.translate import attribute_types
from convserve.models.formats.paddle.binary import DENSE_TENSOR, DTYPES, ProgramMessage, read_parameters
from convserve.models.formats.paddle.calls import SIZES, Calls, declared_input
from convserve.models.formats.paddle.operators import CONVERTERS


@dataclass(frozen=True)
class LegacyOp:
    paddle3_name: str
    inputs: str = "X"
    """The Paddle 3 op's inputs, in order, named by the legacy op's slots.

    `A|B|c` takes the first that is present of the slots A and B and the attribute c. `*A` takes all of a slot's
    tensors.
    """
    output: str = "Out"
    renamed: Mapping[str, str] = field(default_factory=dict)


_UNCHANGED = """
    abs assign channel_shuffle elu erf exp gelu log log_softmax mish pad relu relu6 sigmoid silu softmax
    softplus sqrt square swish tanh
""".split()  # noqa: SIM905
_CONV = LegacyOp("conv2d", "Input Filter", "Output")
_CONV_TRANSPOSE = LegacyOp("conv2d_transpose", "Input Filter output_size", "Output")
_BATCH_NORM = LegacyOp("batch_norm", "X Mean Variance Scale Bias", "Y")
_INTERPOLATION = "X OutSize SizeTensor Scale"

OPERATORS = {
    **{name: LegacyOp(name) for name in _UNCHANGED},
    "assign_value": LegacyOp(
        "assign_value", "", renamed=dict.fromkeys(("fp32_values", "int32_values", "int64_values"), "values")
    ),
    "batch_norm": _BATCH_NORM,
    "bilinear_interp_v2": LegacyOp("bilinear_interp", _INTERPOLATION),
    "brelu": LegacyOp("hardtanh"),
    "cast": LegacyOp("cast", renamed={"out_dtype": "dtype"}),
    "clip": LegacyOp("clip", "X Min|min Max|max"),
    "concat": LegacyOp("concat", "AxisTensor|axis *X"),
    "conv2d": _CONV,
    "conv2d_transpose": _CONV_TRANSPOSE,
    "depthwise_conv2d": _CONV,
    "depthwise_conv2d_transpose": _CONV_TRANSPOSE,
    "dropout": LegacyOp("dropout", "X Seed dropout_prob", renamed={"dropout_implementation": "mode"}),
    "elementwise_add": LegacyOp("add", "X Y"),
    "elementwise_div": LegacyOp("divide", "X Y"),
    "elementwise_floordiv": LegacyOp("floor_divide", "X Y"),
    "elementwise_max": LegacyOp("maximum", "X Y"),
    "elementwise_min": LegacyOp("minimum", "X Y"),
    "elementwise_mul": LegacyOp("multiply", "X Y"),
    "elementwise_pow": LegacyOp("elementwise_pow", "X Y"),
    "elementwise_sub": LegacyOp("subtract", "X Y"),
    "fill_constant": LegacyOp("full", ""),
    "flatten_contiguous_range": LegacyOp("flatten"),
    "hard_sigmoid": LegacyOp("hardsigmoid"),
    "hard_swish": LegacyOp("hardswish"),
    "layer_norm": LegacyOp("layer_norm", "X Scale Bias", "Y"),
    "leaky_relu": LegacyOp("leaky_relu", renamed={"alpha": "negative_slope"}),
    "matmul": LegacyOp("matmul", "X Y", renamed={"transpose_X": "transpose_x", "transpose_Y": "transpose_y"}),
    "matmul_v2": LegacyOp("matmul", "X Y", renamed={"trans_x": "transpose_x", "trans_y": "transpose_y"}),
    "max_pool2d_with_index": LegacyOp("max_pool2d_with_index", renamed={"ksize": "kernel_size"}),
    "mul": LegacyOp("matmul_with_flatten", "X Y"),
    "nearest_interp_v2": LegacyOp("nearest_interp", _INTERPOLATION),
    "pad3d": LegacyOp("pad3d", "X Paddings|paddings", renamed={"value": "pad_value"}),
    "pool2d": LegacyOp("pool2d", "X ksize"),
    "pow": LegacyOp("pow", renamed={"factor": "y"}),
    "prelu": LegacyOp("prelu", "X Alpha"),
    "reduce_max": LegacyOp("max", "X dim"),
    "reduce_mean": LegacyOp("mean", "X dim"),
    "reduce_sum": LegacyOp("sum", "X dim"),
    "reshape2": LegacyOp("reshape", "X ShapeTensor|Shape|shape"),
    "scale": LegacyOp("scale", "X ScaleTensor|scale"),
    "shape": LegacyOp("shape", "Input"),
    SIZES: LegacyOp(SIZES),
    "slice": LegacyOp("slice", "Input StartsTensor|StartsTensorList|starts EndsTensor|EndsTensorList|ends"),
    "split": LegacyOp("split", "X SectionsTensorList|sections AxisTensor|axis"),
    "squeeze2": LegacyOp("squeeze", "X axes"),
    "stack": LegacyOp("stack", "*X", "Y"),
    "sum": LegacyOp("add_n", "*X"),
    "sync_batch_norm": _BATCH_NORM,
    "transpose2": LegacyOp("transpose", renamed={"axis": "perm"}),
    "unsqueeze2": LegacyOp("unsqueeze", "X AxesTensor|AxesTensorList|axes"),
}
_RENAMED = {"data_layout": "data_format", "keep_dim": "keepdim"}


def parse(path: Path, weights: Path) -> Program:
    blocks = ProgramMessage.FromString(path.read_bytes()).blocks
    require(bool(blocks), f"{path.name} is cut off or is not a Paddle program")
    variables = [each for each in blocks[0].variables if each.type.kind == DENSE_TENSOR]
    tensors = {each.name: each.type.dense.tensor for each in variables}
    shapes = {each.name: tuple(tensors[each.name].shape) for each in variables if each.persistable}
    calls = Calls(read_parameters(weights, shapes), {name: name for name in shapes})

    inputs, outputs = {}, {}
    for op in blocks[0].ops:
        slots = {slot.name: list(map(str, slot.tensors)) for slot in op.inputs if slot.tensors}
        results = {slot.name: list(map(str, slot.tensors)) for slot in op.outputs}
        attributes = {str(each.name): _value(each) for each in op.attributes}
        if op.type == "feed":
            (name,) = results["Out"]
            dtype = DTYPES.get(tensors[name].dtype, "not a number")
            inputs[attributes["col"]] = declared_input(name, name, dtype, tensors[name].shape)
        elif op.type == "fetch":
            outputs[attributes["col"]] = slots["X"][0], slots["X"][0]
        elif op.type in OPERATORS:
            _add(calls, op.type, slots, results, attributes)
        else:
            every_input = [x for slot in slots.values() for x in slot]
            calls.add(str(op.type), every_input, [x for slot in results.values() for x in slot], {})
    return calls.program([inputs[column] for column in sorted(inputs)], outputs)


def _add(
    calls: Calls,
    kind: str,
    slots: dict[str, list[str]],
    results: dict[str, list[str]],
    attributes: dict[str, Any],
) -> None:
    row = OPERATORS[kind]
    operands = []
    for choices in (spec.split("|") for spec in row.inputs.split()):
        found = [slots.pop(choice.lstrip("*"), None) for choice in choices]
        tensors, value = next(filter(None, found), None), attributes.pop(choices[-1], None)
        if tensors is None:
            operands.append("" if value is None else calls.constant(value))
        else:
            operands += tensors if len(tensors) == 1 or choices[0].startswith("*") else [calls.sizes(tensors)]

    renamed = {**_RENAMED, **row.renamed}
    attributes = {renamed.get(name, name): value for name, value in attributes.items() if value != []}
    if "dtype" in attributes:
        attributes["dtype"] = DTYPES.get(attributes["dtype"])
    if row.paddle3_name in CONVERTERS:
        # Ops carry dozens of hints for kernels, of which only the fusions change a result.
        known = attribute_types(CONVERTERS[row.paddle3_name])
        attributes = {
            name: value
            for name, value in attributes.items()
            if name in known or (name[:4] == "fuse" and value)
        }
    # Slots that Paddle 3's op doesn't have are passed on as attributes, so that its converter refuses them.
    others = [x for name, slot in results.items() if name != row.output for x in slot]
    others = [x for x in others if x not in calls.constants]  # batch norm "writes" its own statistics
    calls.add(kind, operands, [*results[row.output], *others], attributes | slots)


def _value(message: Any) -> Any:
    """The value of an attribute or scalar: whichever field is set, or an empty list if none is."""
    for descriptor, value in message.ListFields():
        match descriptor.name:
            case "name":
                continue
            case "scalar":
                return _value(value)
            case "scalars":
                return list(map(_value, value))
            case "ints" | "floats" | "longs" | "doubles" | "tensors":
                return list(value)
        return value
    return []
