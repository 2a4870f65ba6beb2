"""Lowers dynamic quantisation, in which a tensor's scale comes from its own range at run time.

A file spells such a layer as Cast(MatMulInteger(x, weight)) * (x's scale * the weight's scale), or the same with
ConvInteger, where x comes from DynamicQuantizeLinear. It becomes a `DynamicQuantize` and an ordinary layer.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from convserve.engine import ops
from convserve.engine.errors import ModelError
from convserve.engine.graph import Value
from convserve.models.formats.importer.builder import Builder
from convserve.models.formats.importer.operands import floats
from convserve.models.formats.importer.program import Constant, OpCall, needed_calls
from convserve.models.formats.importer.translate import Converter

_DYNAMIC_QUANTIZE = "DynamicQuantizeLinear and DequantizeLinear"
"""The type of a call that rounds a tensor and gives floats again. No file has it."""

_LAYERS = {"ConvInteger": "Conv", "MatMulInteger": "MatMul"}


def dynamic_quantize(b: Builder, x: Value | Constant) -> Value | Constant:
    if isinstance(x, Value):
        return b.apply(ops.DynamicQuantize(), x)
    low, high = floats(x).min(initial=0), floats(x).max(initial=0)
    scale = (high - low) / 255 or 1
    zero_point = np.rint(-low / scale)
    return floats((np.clip(np.rint(x / scale) + zero_point, 0, 255) - zero_point) * scale)


def refuse_other_uses(b: Builder, x: Value | Constant) -> None:
    """The converter for a DynamicQuantizeLinear that is still read once the layers have been lowered."""
    raise ModelError("its outputs go elsewhere than into a ConvInteger or a MatMulInteger and its scaling")


DYNAMIC_CONVERTERS: dict[str, Converter] = {
    _DYNAMIC_QUANTIZE: dynamic_quantize,
    "DynamicQuantizeLinear": refuse_other_uses,
}


def lower_dynamic(calls: Sequence[OpCall], outputs: Collection[str]) -> list[OpCall]:
    """The calls with each integer layer, and the scaling of its sums, replaced."""
    producers = {name: call for call in calls for name in call.outputs}
    lowered = [step for call in calls for step in _lower(call, producers) or [call]]
    # Drop the calls that only the replaced ones read, or they would be refused as unsupported.
    return lowered if len(lowered) == len(calls) else needed_calls(lowered, outputs)


def _lower(call: OpCall, producers: dict[str, OpCall]) -> list[OpCall] | None:
    def made_by(name: str, *types: str) -> OpCall | None:
        return producers[name] if name in producers and producers[name].type in types else None

    match call.type, list(call.inputs):
        case "DynamicQuantizeLinear", [x]:
            return [OpCall(call.name, _DYNAMIC_QUANTIZE, [x], [_real(call.outputs[0])], {}), call]
        case "DequantizeLinear", [x, *_] if source := made_by(x, "DynamicQuantizeLinear"):
            if list(source.outputs) == list(call.inputs):
                return [OpCall(call.name, "Identity", [_real(x)], call.outputs, {})]
        case kind, _ if kind in _LAYERS:
            # If no Mul follows to scale it, the layer outputs its raw integer sums, as if its scales were 1.
            one = f"{call.outputs[0]}:one"
            steps = _layer(call, [one, one], call.outputs, producers)
            return steps and [
                OpCall(call.name, "Constant", [], [one], {"value": np.ones((), np.float32)}),
                *steps,
            ]
        case "Mul", [first, second]:
            for sums, scales in ((first, second), (second, first)):
                cast, product = made_by(sums, "Cast"), made_by(scales, "Mul")
                if cast and product and (layer := made_by(cast.inputs[0], *_LAYERS)):
                    return _layer(layer, product.inputs, call.outputs, producers)
        case "com.microsoft.MatMulIntegerToFloat", [x, weight, x_scale, weight_scale, *others]:
            layer = replace(call, type="MatMulInteger", inputs=[x, weight, *others[:2]], attributes={})
            return _with_bias(_layer(layer, [x_scale, weight_scale], call.outputs, producers), others[2:])
        case "com.microsoft.DynamicQuantizeMatMul", [x, *others]:
            rounded, weight = (f"{call.outputs[0]}:{role}" for role in ("input", "weight"))
            steps = [
                OpCall(f"{call.name}.input", _DYNAMIC_QUANTIZE, [x], [rounded], {}),
                OpCall(call.name, "DequantizeLinear", others[:3], [weight], {"axis": -1}),
                OpCall(call.name, "MatMul", [rounded, weight], call.outputs, {}),
            ]
            return _with_bias(steps, others[3:])
    return None


def _layer(
    layer: OpCall, scales: Sequence[str], outputs: Sequence[str], producers: dict[str, OpCall]
) -> list[OpCall] | None:
    """A float layer on the dequantised operands of an integer one. None if the scales are not theirs."""
    x, weight, x_zero, weight_zero = [*layer.inputs, "", ""][:4]
    calls, reals, scales = [], [], list(scales)
    for tensor, zero_point in ((x, x_zero), (weight, weight_zero)):
        source = producers.get(tensor)
        if source and source.type == "DynamicQuantizeLinear":
            if source.outputs[1] not in scales or source.outputs[2] != zero_point:
                return None
            scales.remove(source.outputs[1])
            reals.append(_real(tensor))
        else:
            reals.append(f"{outputs[0]}:{len(reals)}")
            axis = 0 if layer.type == "ConvInteger" else -1
            inputs = [tensor, scales.pop(0), zero_point]
            calls.append(OpCall(layer.name, "DequantizeLinear", inputs, reals[-1:], {"axis": axis}))
    return [*calls, OpCall(layer.name, _LAYERS[layer.type], reals, outputs, layer.attributes)]


def _with_bias(calls: list[OpCall] | None, bias: Sequence[str]) -> list[OpCall] | None:
    if not (calls and any(bias)):
        return calls
    *before, last = calls
    product = f"{last.outputs[0]}:product"
    add = OpCall(f"{last.name}.bias", "Add", [product, *bias], last.outputs, {})
    return [*before, replace(last, outputs=[product]), add]


def _real(integers: str) -> str:
    return f"{integers}:real"
