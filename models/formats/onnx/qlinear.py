"""Lowers the QLinear operators to their definition: dequantise the inputs, compute in float, quantise the output.

The layer keeps its name, and the CPU backend fuses the three steps into one integer kernel again.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from convserve.models.formats.importer.program import OpCall

_MICROSOFT = "com.microsoft."
_UNARY = ("AveragePool", "GlobalAveragePool", "LeakyRelu", "ReduceMean", "Sigmoid", "Softmax")
_BINARY = ("Add", "MatMul", "Mul")


def lower_qlinear(call: OpCall) -> list[OpCall]:
    """The standard calls that compute the same as this one, which may be just itself."""
    kind, inputs = call.type.removeprefix(_MICROSOFT), list(call.inputs)
    operator = kind.removeprefix("QLinear") if kind.startswith("QLinear") else None
    if kind in ("QuantizeLinear", "DequantizeLinear"):
        return [replace(call, type=kind)]
    if operator in _UNARY:
        return _lower(call, operator, [inputs[:3]], inputs[3:])
    if operator in _BINARY:
        return _lower(call, operator, [inputs[:3], inputs[3:6]], inputs[6:], weight_axis=-1)
    if operator == "Concat":
        return _lower(call, operator, [inputs[at : at + 3] for at in range(2, len(inputs), 3)], inputs[:2])
    if operator == "Conv":
        return _lower(call, operator, [inputs[:3], inputs[3:6]], inputs[6:8], inputs[8:])
    if kind == "QGemm":
        axis = 0 if call.attributes.get("transB") else 1
        gemm = replace(call, attributes={**call.attributes, "beta": call.attributes.get("alpha", 1.0)})
        return _lower(gemm, "Gemm", [inputs[:3], inputs[3:6]], inputs[7:], inputs[6:7], axis)
    return [call]


def _lower(
    call: OpCall,
    operator: str,
    operands: Sequence[Sequence[str]],
    output: Sequence[str],
    bias: Sequence[str] = (),
    weight_axis: int = 0,
) -> list[OpCall]:
    """Each operand is a tensor, its scale and its zero point. `output` is a scale and a zero point, or empty."""
    calls: list[OpCall] = []

    def add(name: str, kind: str, inputs: Sequence[str], attributes: Mapping[str, Any]) -> str:
        calls.append(OpCall(name, kind, inputs, [f"{call.outputs[0]}:{len(calls)}"], attributes))
        return calls[-1].outputs[0]

    def dequantize(inputs: Sequence[str], axis: int) -> str:
        return add(f"{call.name}.input", "DequantizeLinear", inputs, {"axis": axis})

    reals = [dequantize(operand, weight_axis) for operand in operands]
    if any(bias):  # it is in units of the sums, whose scale is the product of the operands'
        scale = add(call.name, "Mul", [operand[1] for operand in operands], {})
        reals.append(dequantize([*bias, scale], -1))
    attributes = {
        name: value
        for name, value in call.attributes.items()
        if name != "opset" and (name, value) != ("channels_last", 0)
    }
    result = add(call.name, operator, reals, attributes)
    if any(output):
        add(f"{call.name}.quantize", "QuantizeLinear", [result, *output], {})
    return [*calls[:-1], replace(calls[-1], outputs=call.outputs)]
