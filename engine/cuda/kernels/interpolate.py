"""Launches interpolate.cu."""

from collections.abc import Iterator

import numpy as np

from convserve.engine.cuda import layout
from convserve.engine.cuda.coordinates import source_coordinates
from convserve.engine.cuda.kernels import structs
from convserve.engine.cuda.launch import Launch, Packed, Region, Span, Spec
from convserve.engine.cuda.source import Kernel
from convserve.engine.graph import Node
from convserve.engine.ops import Array, Resize


def launches(span: Span, spec: Spec) -> Iterator[Launch]:
    match span:
        case (Node(Resize(mode="linear") as op, (x,), y),):
            count = structs.chunk_count(y, spec)
            params = {
                "input": Region.whole(x),
                "coordinates": Packed.by(_pack, op, *x.shape[2:]),
                "output": Region.whole(y),
                "height": x.shape[2],
                "width": x.shape[3],
                "count": count,
                "spacing": layout.spacing(x),
                "out_spacing": layout.spacing(y),
                "pitch": structs.divisor(layout.pitch(y.shape)),
                "out_height": structs.divisor(y.shape[2]),
                "out_width": structs.divisor(y.shape[3]),
            }
            kernel = Kernel.of("interpolate", Element=layout.element(y))
            yield structs.flat_launch(kernel, params, count, reads=4)


def _pack(op: Resize, height: int, width: int) -> Array:
    return np.concatenate([source_coordinates(op, 0, height), source_coordinates(op, 1, width)])
