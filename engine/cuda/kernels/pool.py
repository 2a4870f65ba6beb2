"""Launches pool.cu."""

from collections.abc import Iterator

from convserve.engine.cuda import layout
from convserve.engine.cuda.kernels import structs
from convserve.engine.cuda.launch import Launch, Region, Span, Spec
from convserve.engine.cuda.source import Kernel
from convserve.engine.graph import Node
from convserve.engine.ops import Pool


def launches(span: Span, spec: Spec) -> Iterator[Launch]:
    match span:
        case (Node(Pool(kind, window) as op, (x,), y),):
            top, left, bottom, right = window.padding if op.count_padding else (0, 0, 0, 0)
            count = structs.chunk_count(y, spec)
            params = {
                "input": structs.sweep(x, window, y),
                "window_height": window.size[0],
                "counted_top": -top,
                "counted_left": -left,
                "counted_height": top + x.shape[2] + bottom,
                "counted_width": left + x.shape[3] + right,
                "output": Region.whole(y),
                "count": count,
                "spacing": layout.spacing(y),
                "pitch": structs.divisor(layout.pitch(y.shape)),
                "out_height": structs.divisor(y.shape[2]),
                "out_width": structs.divisor(y.shape[3]),
                "input_quantization": structs.quantization(x.quantization),
                "quantization": structs.quantization(y.quantization),
            }
            kernel = Kernel.of(
                "pool",
                MAX=kind == "Max",
                WINDOW_WIDTH=window.size[1],
                Input=layout.element(x),
                Element=layout.element(y),
            )
            yield structs.flat_launch(kernel, params, count, reads=window.taps)
