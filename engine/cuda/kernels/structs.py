"""Fills the structs that the headers declare, for the launchers that share them."""

from functools import cache

import numpy as np

from convserve.engine.cuda import layout
from convserve.engine.cuda.kernels import packing
from convserve.engine.cuda.launch import Fields, Job, Launch, Packed, Region, Work
from convserve.engine.cuda.ops import Affine, Epilogue
from convserve.engine.cuda.source import Kernel
from convserve.engine.graph import Value
from convserve.engine.ops import Array, Conv
from convserve.engine.window import Window

REGISTER_BUDGET = 240
"""A thread can have 255. Launchers only estimate their need, and the tuner drops what spills all the same."""


def divisor(value: int) -> Fields:
    """Granlund and Montgomery's round-up method, exact for dividends below 2³¹."""
    shift = (value - 1).bit_length()
    return {"value": value, "multiplier": (((1 << shift) - value) << 32) // value + 1, "shift": shift}


def sweep(value: Value, window: Window, output: Value) -> Fields:
    _, _, height, width = layout.as_image(value.shape)
    _, _, out_height, out_width = layout.as_image(output.shape)
    covered = _covered(window, 0, height, out_height) * _covered(window, 1, width, out_width)
    return {
        "pixels": Region(value, covered * layout.pitch(value.shape) * layout.CHUNK_BYTES),
        "height": height,
        "width": width,
        "pitch": layout.pitch(value.shape),
        "stride_y": window.stride[0],
        "stride_x": window.stride[1],
        "pad_top": window.padding[0],
        "pad_left": window.padding[1],
        "dilation_y": window.dilation[0],
        "dilation_x": window.dilation[1],
    }


@cache
def _covered(window: Window, axis: int, size: int, positions: int) -> int:
    """How many lines or columns some tap falls on. A strided pointwise convolution skips the others."""
    starts = np.arange(positions) * window.stride[axis] - window.padding[axis]
    taps = starts[:, None] + np.arange(window.size[axis]) * window.dilation[axis]
    return int(np.isin(np.arange(size), taps).sum())


def chain(epilogue: Epilogue) -> str:
    """The C++ type that applies an epilogue."""
    names = ("Affine" if isinstance(step, Affine) else step.function for step in epilogue)
    return f"Chain<{', '.join(f'Function::{name}' for name in names)}>"


def constants(epilogue: Epilogue) -> Fields:
    return {
        "steps": [
            {"alpha": None, "beta": None, "affine": Packed.by(_pack_affine, step)}
            if isinstance(step, Affine)
            else {"alpha": step.alpha, "beta": step.beta, "affine": None}
            for step in epilogue
        ]
    }


def _pack_affine(step: Affine) -> Array:
    return packing.scales_and_shifts(step.scale, step.shift)


def output(value: Value, epilogue: Epilogue, *convs: Conv | None, residual: Value | None = None) -> Fields:
    return {
        "pixels": Region.whole(value),
        "residual": residual and Region.whole(residual),
        "bias": Packed.by(packing.bias, *convs) if convs else None,
        "pitch": layout.pitch(value.shape),
        "epilogue": constants(epilogue),
    }


def arrivals(count: int) -> Packed:
    """Counters for `last_to_arrive`. They return to zero, so launches that run in turn may share them."""
    return Packed.by(np.zeros, count, np.uint32)


def network_input(value: Value, job: Job) -> Fields:
    scale, shift = [], []
    if job.normalization:
        mean, std = np.array(job.normalization.mean), np.array(job.normalization.std)
        scale, shift = list(1 / (255 * std)), list(-mean / std)
    return {
        "data": Region(value, job.input_bytes(value)),
        "channels": layout.channels(value.shape),
        "pixels": layout.pixels(value.shape),
        "scale": scale,
        "shift": shift,
    }


def chunk_count(value: Value, job: Job) -> int:
    return job.batch_size * layout.pixels(value.shape) * layout.pitch(value.shape)


def flat_launch(kernel: Kernel, params: Fields, count: int, *grid: int, reads: int = 1) -> Launch:
    """A thread for each of `count` items, which `reads` that many chunks."""
    threads = 256
    work = Work(
        instructions=threads * 30 * (reads + 1), l2_traffic=threads * layout.CHUNK_BYTES * (reads + 1)
    )
    return Launch(kernel, params, (layout.ceil_div(count, threads), *grid), threads, work=work)
