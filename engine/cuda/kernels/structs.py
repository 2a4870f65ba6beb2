"""Fills the structs that the headers declare, for the launchers that share them."""

from functools import cache

import numpy as np

from convserve.engine.cuda import layout
from convserve.engine.cuda.kernels import packing
from convserve.engine.cuda.launch import Fields, Launch, Packed, Region, Spec, Work
from convserve.engine.cuda.ops import Affine, Epilogue, EpilogueStep
from convserve.engine.cuda.source import Kernel
from convserve.engine.graph import Value
from convserve.engine.ops import RELU, Activation, Array, Conv, Quantize
from convserve.engine.window import Window

REGISTER_BUDGET = 240
"""The most registers that a launcher's estimate may reach. A thread has 255, and the tuner drops kernels that spill."""


def divisor(value: int) -> Fields:
    """A `Divisor`, which divides by multiplying (Granlund and Montgomery). Exact for dividends below 2³¹."""
    shift = (value - 1).bit_length()
    return {"value": value, "multiplier": (((1 << shift) - value) << 32) // value + 1, "shift": shift}


def sweep(value: Value, window: Window, output: Value) -> Fields:
    _, _, height, width = layout.as_image(value.shape)
    _, _, out_height, out_width = layout.as_image(output.shape)
    covered = _covered(window, 0, height, out_height) * _covered(window, 1, width, out_width)
    return {
        "pixels": Region(value, covered * layout.aligned_pitch(value) * layout.chunk_bytes(value)),
        "height": height,
        "width": width,
        "pitch": layout.pitch(value.shape),
        "spacing": layout.spacing(value),
        "stride_y": window.stride[0],
        "stride_x": window.stride[1],
        "pad_top": window.padding[0],
        "pad_left": window.padding[1],
        "dilation_y": window.dilation[0],
        "dilation_x": window.dilation[1],
    }


@cache
def _covered(window: Window, axis: int, size: int, positions: int) -> int:
    """How many input lines or columns are read at all. A strided pointwise convolution skips the others."""
    starts = np.arange(positions) * window.stride[axis] - window.padding[axis]
    taps = starts[:, None] + np.arange(window.size[axis]) * window.dilation[axis]
    return int(np.isin(np.arange(size), taps).sum())


def quantization(rounding: Quantize | None) -> Fields | None:
    if not rounding:
        return None
    scale, zero_point = rounding.scale, rounding.zero_point
    odd = zero_point % 2
    return {
        "scale": scale,
        "inverse_scale": 1 / scale,
        "zero_point": zero_point,
        "factor": -1 / scale if odd else 1 / scale,
        "even_offset": 255 - zero_point if odd else zero_point,
        "flipped_bits": 0xFFFFFFFF if odd else 0,
    }


def before_storing(epilogue: Epilogue, value: Value) -> Epilogue:
    """Drops a final `Quantize`, and a ReLU before it, if the conversion to uint8 on storing has the same effect."""
    if not (rounding := value.quantization) or epilogue[-1:] != (rounding,):
        return epilogue
    return epilogue[:-2] if rounding.zero_point == 0 and epilogue[-2:-1] == (RELU,) else epilogue[:-1]


def chain(epilogue: Epilogue) -> str:
    """The C++ type that applies an epilogue."""
    return f"Chain<{', '.join(f'Function::{_function(step)}' for step in epilogue)}>"


def _function(step: EpilogueStep) -> str:
    if not isinstance(step, Activation):
        return type(step).__name__
    wide = step.function == "Clip" and max(abs(step.alpha), abs(step.beta)) > layout.LARGEST
    return "WideClip" if wide else step.function


def constants(epilogue: Epilogue) -> Fields:
    return {"steps": [_constants(step) for step in epilogue]}


def _constants(step: EpilogueStep) -> Fields | None:
    unused: Fields = dict.fromkeys(("alpha", "beta", "affine", "quantization"))
    match step:
        case Activation(_, alpha, beta):
            return {**unused, "alpha": alpha, "beta": beta}
        case Affine():
            return {**unused, "affine": Packed.by(_pack_affine, step)}
        case Quantize():
            return {**unused, "quantization": quantization(step)}
    return None


def _pack_affine(step: Affine) -> Array:
    return packing.scales_and_shifts(step.scale, step.shift)


def output(value: Value, epilogue: Epilogue, *convs: Conv | None, residual: Value | None = None) -> Fields:
    return {
        "pixels": Region.whole(value),
        "residual": residual and Region.whole(residual),
        "bias": Packed.by(packing.bias, *convs) if convs else None,
        "pitch": layout.pitch(value.shape),
        "spacing": layout.spacing(value),
        "residual_spacing": residual and layout.spacing(residual),
        "epilogue": constants(epilogue),
        "scales": None,
        "quantization": quantization(value.quantization),
        "residual_quantization": quantization(residual.quantization) if residual else None,
    }


def arrivals(count: int) -> Packed:
    """Counters for `last_to_arrive`. They return to zero, so launches that run in turn may share them."""
    return Packed.by(np.zeros, count, np.uint32)


def network_input(value: Value, rounding: Quantize | None, spec: Spec) -> Fields:
    scale, shift = [], []
    if spec.normalization:
        mean, std = np.array(spec.normalization.mean), np.array(spec.normalization.std)
        scale, shift = list(1 / (255 * std)), list(-mean / std)
    return {
        "data": Region(value, spec.input_bytes(value)),
        "channels": layout.channels(value.shape),
        "pixels": layout.pixels(value.shape),
        "scale": scale,
        "shift": shift,
        "rounding": quantization(rounding),
    }


def chunk_count(value: Value, spec: Spec) -> int:
    return spec.batch_size * layout.pixels(value.shape) * layout.pitch(value.shape)


def flat_launch(kernel: Kernel, params: Fields, count: int, *grid: int, reads: int = 1) -> Launch:
    """A launch with one thread for each of `count` items. Each thread reads `reads` chunks."""
    threads = 256
    chunks = threads * (reads + 1)
    work = Work(instructions=30 * chunks, l2_traffic=layout.CHUNK_BYTES * chunks)
    return Launch(kernel, params, (layout.ceil_div(count, threads), *grid), threads, work=work)
