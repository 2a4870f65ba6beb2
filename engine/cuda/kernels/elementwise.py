"""Launches elementwise.cu."""

from collections.abc import Iterator

import numpy as np

from convserve.engine.cuda import layout
from convserve.engine.cuda.kernels import structs
from convserve.engine.cuda.launch import Fields, Launch, Packed, Region, Span, Spec
from convserve.engine.cuda.ops import Elementwise
from convserve.engine.cuda.source import Kernel
from convserve.engine.graph import Node, Value
from convserve.engine.ops import Arithmetic, Array, Shape


def launches(span: Span, spec: Spec) -> Iterator[Launch]:
    match span:
        case (Node(Elementwise(arithmetic, residual, epilogue, flags_overflows), inputs, y),):
            flags, inputs = (Region.whole(inputs[-1]), inputs[:-1]) if flags_overflows else (None, inputs)
            values = inputs[:-1] if residual else inputs
            epilogue = structs.before_storing(epilogue, y)
            operands = [_activation(value) for value in values]
            constant_at = None
            if arithmetic and arithmetic.constant is not None:
                constant_at = 0 if arithmetic.constant_first else 1
                operands.insert(constant_at, _constant(arithmetic, arithmetic.constant.shape, y.shape))
            kernel = Kernel.of(
                "elementwise",
                OPERATOR=f"Operator::{arithmetic.operator if arithmetic else 'First'}",
                A_IS_CONSTANT=constant_at == 0,
                B_IS_CONSTANT=constant_at == 1,
                Activation=structs.chain(epilogue),
                Left=layout.element(values[0]),
                Right=layout.element(values[-1]),
                Residual=layout.element(inputs[-1]),
                Element=layout.element(y),
            )
            count = structs.chunk_count(y, spec)
            params = {
                "a": operands[0],
                "b": operands[1] if arithmetic else None,
                "residual": _activation(inputs[-1]) if residual else None,
                "output": Region.whole(y),
                "epilogue": structs.constants(epilogue),
                "spacing": layout.spacing(y),
                "count": count,
                "channels": layout.channels(y.shape),
                "pitch": structs.divisor(layout.pitch(y.shape)),
                "pixels": structs.divisor(layout.pixels(y.shape)),
                "quantization": structs.quantization(y.quantization),
                "overflow_flags": flags,
            }
            yield structs.flat_launch(kernel, params, count, reads=len(inputs))


def _activation(value: Value) -> Fields:
    pixels, spacing = layout.pixels(value.shape), layout.spacing(value)
    return {
        "data": Region.whole(value),
        "image_pitch": pixels * spacing,
        "pixel_pitch": spacing if pixels > 1 else 0,
        "quantization": structs.quantization(value.quantization),
    }


def _constant(op: Arithmetic, own: Shape, output: Shape) -> Fields:
    varies = layout.pixels(own) > 1
    data = Packed.by(_pack, op, output if varies else (*output[:2], *own[2:]))
    return {
        "data": data,
        "image_pitch": 0,
        "pixel_pitch": layout.pitch(output) if varies else 0,
        "quantization": None,
    }


def _pack(op: Arithmetic, shape: Shape) -> Array:
    return layout.to_storage(np.broadcast_to(np.asarray(op.constant, np.float32), shape))
