"""Launches gather.cu."""

from collections.abc import Iterator
from itertools import accumulate
from math import prod

import numpy as np

from convserve.engine.cuda import layout
from convserve.engine.cuda.indexing import IndexMap
from convserve.engine.cuda.kernels import structs
from convserve.engine.cuda.launch import Fields, Launch, Packed, Region, Span, Spec
from convserve.engine.cuda.ops import Gather
from convserve.engine.cuda.source import Kernel
from convserve.engine.errors import require
from convserve.engine.graph import Node


def launches(span: Span, spec: Spec) -> Iterator[Launch]:
    match span:
        case (Node(Gather() as op, inputs, y) as node,):
            require(
                all("float" in x.dtype or x.quantization for x in inputs), f"layer {y.name} moves integers"
            )
            whole = op.whole_chunks or op.first_channel(*node.input_shapes) is not None
            pixels, per_pixel = layout.pixels(y.shape), layout.pitch(y.shape) * (1 if whole else layout.CHUNK)
            lengths = [prod(x.shape[op.axis :]) for x in inputs]
            most_chunks = pixels * per_pixel  # that a slice can touch
            axes = [axis for each in op.maps for axis in _axes(each)]
            params = {
                "axes": axes,
                "sources": [
                    {
                        "data": Region(x, min(layout.image_bytes(x), most_chunks * layout.chunk_bytes(x))),
                        "pixels": structs.divisor(layout.pixels(x.shape)),
                        "spacing": layout.spacing(x),
                        "is_float": x.dtype == "float32",
                        "first": end - length,
                        "length": length,
                        "quantization": structs.quantization(x.quantization),
                    }
                    for x, length, end in zip(inputs, lengths, accumulate(lengths), strict=True)
                ],
                "axis_count": len(axes),
                "source_count": len(inputs),
                "run": structs.divisor(sum(lengths)),
                "output": Region.whole(y),
                "pixels": pixels,
                "channels": layout.channels(y.shape),
                "spacing": layout.spacing(y),
                "per_pixel": structs.divisor(per_pixel),
                "fill": op.fill,
                "quantization": structs.quantization(y.quantization),
            }
            kernel = Kernel.of(
                "gather",
                WHOLE=whole,
                READS_BYTES=any(x.quantization for x in inputs),
                Element=layout.element(y),
            )
            yield structs.flat_launch(kernel, params, pixels * per_pixel, spec.batch_size)


def _axes(index_map: IndexMap) -> Iterator[Fields]:
    for number, axis in reversed(list(enumerate(index_map.axes))):
        yield {
            "lines": None if axis.lines is None else Packed.by(np.array, axis.lines, np.int32),
            "size": structs.divisor(axis.size),
            "stride": axis.stride,
            "margin": axis.margins[0],
            "inside": axis.size - sum(axis.margins) if axis.lines is None else max(axis.lines) + 1,
            "ends_map": number == 0,
            "offset": index_map.offset,
        }
