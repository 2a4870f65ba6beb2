"""Launches the kernels that a backward pass needs beside the forward ones. All their values are dense."""

from collections.abc import Iterator

from convserve.engine.cuda import layout
from convserve.engine.cuda.kernels import packing, structs
from convserve.engine.cuda.launch import Fields, Launch, Packed, Region, Span, Spec, Work
from convserve.engine.cuda.source import Kernel
from convserve.engine.gradients.ops import ActivationGradient, FilterGradient, LayerNormGradient
from convserve.engine.graph import Node, Value
from convserve.engine.ops import Activation, Array, Conv, ConvTranspose, LayerNorm

LANES, SLICES = 4, 32


def launches(span: Span, spec: Spec) -> Iterator[Launch]:
    match span:
        case (Node(ActivationGradient(activation), (dy, x), dx),):
            yield _activation(activation, dy, x, dx, spec)
        case (Node(LayerNormGradient(norm), (dy, x), dx),):
            yield _layer_norm(norm, dy, x, dx, spec)
        case (Node(ConvTranspose() as op, (dy,), dx),):  # lower_ops leaves only depthwise ones
            yield _depthwise_input(op, dy, dx, spec)
        case (Node(FilterGradient(conv), (dy, x), dw),):
            yield _depthwise_filter(conv, dy, x, dw, spec)


def _values(dy: Value, result: Value) -> dict[str, object]:
    return {
        "gradient": Region.whole(dy),
        "output": Region.whole(result),
        "channels": layout.channels(result.shape),
    }


def _activation(layer: Activation, dy: Value, x: Value, dx: Value, spec: Spec) -> Launch:
    count = structs.chunk_count(dx, spec)
    params = _values(dy, dx) | {
        "input": Region.whole(x),
        "alpha": layer.alpha,
        "beta": layer.beta,
        "count": count,
        "pitch": structs.divisor(layout.pitch(dx.shape)),
    }
    kernel = Kernel.of("activation_gradient", FUNCTION=f"Function::{layer.function}")
    return structs.flat_launch(kernel, params, count, reads=2)


def _layer_norm(layer: LayerNorm, dy: Value, x: Value, dx: Value, spec: Spec) -> Launch:
    rows, pitch = spec.batch_size * layout.pixels(x.shape), layout.pitch(x.shape)
    lanes = 4 if pitch <= 24 else 32
    params = _values(dy, dx) | {
        "input": Region.whole(x),
        "scale": Packed.by(_pack_scale, layer),
        "rows": rows,
        "pitch": pitch,
        "epsilon": layer.epsilon,
    }
    kernel = Kernel.of("layer_norm_gradient", LANES=lanes)
    return structs.flat_launch(kernel, params, rows * lanes, reads=8 * layout.ceil_div(pitch, lanes))


def _pack_scale(layer: LayerNorm) -> Array:
    return packing.padded(layer.scale.astype("float32"), layout.CHUNK)


def _depthwise_input(op: ConvTranspose, dy: Value, dx: Value, spec: Spec) -> Launch:
    def slide(axis: int) -> Fields:
        return {
            "taps": op.window.size[axis],
            "padding": op.window.padding[axis],
            "dilation": op.window.dilation[axis],
            "positions": dy.shape[2 + axis],
            "stride": structs.divisor(op.window.stride[axis]),
            "length": structs.divisor(dx.shape[2 + axis]),
        }

    count = structs.chunk_count(dx, spec)
    params = _values(dy, dx) | {
        "weights": Packed.by(packing.filter_taps, op, layout.CHUNK),
        "down": slide(0),
        "across": slide(1),
        "count": count,
        "gradient_pitch": layout.pitch(dy.shape),
        "pitch": structs.divisor(layout.pitch(dx.shape)),
    }
    kernel = Kernel.of("depthwise_input_gradient", MULTIPLIER=len(op.weight) // op.groups)
    return structs.flat_launch(kernel, params, count, reads=op.window.taps)


def _depthwise_filter(layer: Conv, dy: Value, x: Value, dw: Value, spec: Spec) -> Launch:
    window, windows, pitch = layer.window, layout.pixels(dy.shape), layout.pitch(dy.shape)
    params = _values(dy, dw) | {
        "input": structs.sweep(x, window, dy),
        "windows": windows,
        "pitch": pitch,
        "taps": structs.divisor(window.taps),
        "filter_width": structs.divisor(window.size[1]),
        "out_width": structs.divisor(dy.shape[3]),
    }
    multiplier = len(layer.weight) // layer.groups
    kernel = Kernel.of("depthwise_filter_gradient", MULTIPLIER=multiplier, LANES=LANES, SLICES=SLICES)
    work = Work(
        instructions=LANES * (50 * windows + 50 * SLICES),
        l2_traffic=2 * LANES * windows * layout.CHUNK_BYTES,
        round_trips=1 + windows / SLICES,
    )
    grid = layout.ceil_div(pitch, LANES) * window.taps, spec.batch_size
    return Launch(kernel, params, grid, LANES * SLICES, work=work)
