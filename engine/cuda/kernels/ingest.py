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
        case (Node(Ingest(), (x,), y),):
            count = structs.chunk_count(y, spec)
            params = {
                "input": structs.network_input(x, spec),
                "output": Region.whole(y),
                "count": count,
                "pixels": structs.divisor(layout.pixels(y.shape)),
                "pitch": structs.divisor(layout.pitch(y.shape)),
            }
            kernel = Kernel.of("ingest", BYTES=spec.normalization is not None, Element=layout.element(y))
            yield structs.flat_launch(kernel, params, count)
