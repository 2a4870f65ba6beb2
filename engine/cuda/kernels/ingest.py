"""Launches ingest.cu."""

from collections.abc import Iterator

from convserve.engine.cuda import layout
from convserve.engine.cuda.kernels import structs
from convserve.engine.cuda.launch import Launch, Region, Span, Spec
from convserve.engine.cuda.ops import Ingest
from convserve.engine.cuda.source import Kernel
from convserve.engine.graph import Node


def launches(span: Span, spec: Spec) -> Iterator[Launch]:
    match span:
        case (Node(Ingest(patch, rounding), (x,), y),):
            count = structs.chunk_count(y, spec)
            pixels, pitch = layout.pixels(y.shape), layout.pitch(y.shape)
            params = {
                "input": structs.network_input(x, rounding, spec),
                "output": Region.whole(y),
                "count": count,
                "spacing": layout.spacing(y),
                "in_width": layout.as_image(x.shape)[3],
                "image_chunks": structs.divisor(pixels * pitch),
                "pixels": structs.divisor(pixels),
                "pitch": structs.divisor(pitch),
                "width": structs.divisor(layout.as_image(y.shape)[3]),
            }
            kernel = Kernel.of(
                "ingest",
                BYTES=spec.normalization is not None,
                ROUNDED=rounding is not None,
                PATCH_HEIGHT=patch[0],
                PATCH_WIDTH=patch[1],
                Element=layout.element(y),
            )
            yield structs.flat_launch(kernel, params, count)
