"""Launches elementwise.cu."""

from collections.abc import Iterator

import numpy as np

from convserve.engine.cuda import layout
from convserve.engine.cuda.kernels import structs
from convserve.engine.cuda.launch import Fields, Job, Launch, Packed, Region, Span
from convserve.engine.cuda.ops import Elementwise
from convserve.engine.cuda.source import Kernel
from convserve.engine.graph import Node, Value
from convserve.engine.ops import Arithmetic, Array, Shape


def launches(span: Span, job: Job) -> Iterator[Launch]:
    match span:
        case (Node(Elementwise(arithmetic, residual, epilogue), inputs, y),):
            operands = [_activation(value) for value in (inputs[:-1] if residual else inputs)]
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
            )
            count = structs.chunk_count(y, job)
            params = {
                "a": operands[0],
                "b": operands[1] if arithmetic else None,
                "output": structs.output(y, epilogue, residual=inputs[-1] if residual else None),
                "count": count,
                "channels": layout.channels(y.shape),
                "pitch": structs.divisor(layout.pitch(y.shape)),
                "pixels": structs.divisor(layout.pixels(y.shape)),
            }
            yield structs.flat_launch(kernel, params, count, reads=len(inputs))


def _activation(value: Value) -> Fields:
    pixels, pitch = layout.pixels(value.shape), layout.pitch(value.shape)
    return {
        "data": Region.whole(value),
        "image_pitch": pixels * pitch,
        "pixel_pitch": pitch if pixels > 1 else 0,
    }


def _constant(op: Arithmetic, own: Shape, output: Shape) -> Fields:
    varies = layout.pixels(own) > 1
    data = Packed.by(_pack, op, output if varies else (*output[:2], *own[2:]))
    return {"data": data, "image_pitch": 0, "pixel_pitch": layout.pitch(output) if varies else 0}


def _pack(op: Arithmetic, shape: Shape) -> Array:
    return layout.to_storage(np.broadcast_to(np.asarray(op.constant, np.float32), shape))
