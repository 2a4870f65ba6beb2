"""What the tensor-core kernels need to know of a ResNetUnit, whatever their tile: its types, products and epilogue."""

from convserve.engine.cuda import layout
from convserve.engine.cuda.kernels import packing, structs
from convserve.engine.cuda.launch import Fields, Packed
from convserve.engine.cuda.ops import ResNetUnit
from convserve.engine.graph import Node, Value
from convserve.engine.ops import Conv


def layer_output(unit: ResNetUnit, node: Node) -> Fields:
    """The `Output` struct of a unit, whose kernel applies `activation(unit, node)`."""
    x, z, y = node.inputs[0], node.inputs[-1], node.output
    epilogue = structs.before_storing(unit.epilogue, y)
    output = structs.output(y, epilogue, unit.conv, unit.shortcut, residual=z if unit.residual else None)
    if not unit.integer:
        return output
    rounding = z.quantization if unit.residual else unit.shortcut_rounding
    return {
        **output,
        **_scales_and_bias(unit.conv, x),
        "residual_quantization": structs.quantization(rounding),
    }


def shortcut_output(unit: ResNetUnit, node: Node) -> Fields | None:
    """The `Output` struct of an integer unit's shortcut, whose results stay in registers."""
    if not (unit.integer and unit.shortcut):
        return None
    return {
        **structs.output(node.output, ()),
        **_scales_and_bias(unit.shortcut, node.inputs[-1]),
        "pixels": None,
        "quantization": structs.quantization(unit.shortcut_rounding),
    }


def _scales_and_bias(conv: Conv, x: Value) -> Fields:
    return {
        "scales": Packed.by(packing.sum_scales, conv, x.quantization),
        "bias": Packed.by(packing.integer_bias, conv, x.quantization),
    }


def activation(unit: ResNetUnit, node: Node) -> str:
    return structs.chain(structs.before_storing(unit.epilogue, node.output))


def addend(unit: ResNetUnit, node: Node) -> str:
    """The C++ type in which a unit's epilogue holds its residual, or an integer shortcut's results."""
    if unit.integer and unit.shortcut:
        return "unsigned char" if unit.shortcut_rounding else "float"
    if unit.residual:
        return layout.element(node.inputs[-1])
    return "Nothing" if unit.integer else "__half"


def unit_config(unit: ResNetUnit, node: Node) -> dict[str, int | str]:
    """The compile-time choices that depend on a unit, and not on its tile."""
    return {
        "SHORTCUT_APART": unit.integer and unit.shortcut is not None,
        "Activation": activation(unit, node),
        "Operand": layout.element(node.inputs[0]),
        "Addend": addend(unit, node),
        "Element": layout.element(node.output),
    }


def products(unit: ResNetUnit, node: Node) -> list[tuple[Conv, Value]]:
    """A unit's convolutions with their inputs, in the order in which its kernel computes them."""
    main = unit.conv, node.inputs[0]
    if not unit.shortcut:
        return [main]
    shortcut = unit.shortcut, node.inputs[-1]
    return [shortcut, main] if unit.integer else [main, shortcut]


def addend_registers(unit: ResNetUnit, node: Node, sums_per_thread: int) -> int:
    """The registers that a thread needs to hold its share of a residual, or of an integer shortcut's results."""
    size = {"Nothing": 0, "unsigned char": 1, "__half": 2, "float": 4}[addend(unit, node)]
    return sums_per_thread * size // 4
