"""Launches global_pool.cu."""

from collections.abc import Iterator

from convserve.engine.cuda import layout
from convserve.engine.cuda.kernels import structs
from convserve.engine.cuda.launch import Launch, Region, Span, Spec, Work
from convserve.engine.cuda.source import Kernel
from convserve.engine.graph import Node
from convserve.engine.ops import Reduce

BLOCKS = ((16, 8), (4, 64))
"""A block's chunks and slices of pixels: for the small, deep map of a head, and for a large, shallow one."""


def launches(span: Span, spec: Spec) -> Iterator[Launch]:
    match span:
        case (Node(Reduce(kind), (x,), y),):
            pixels, pitch = layout.pixels(x.shape), layout.pitch(x.shape)
            params = {
                "input": Region.whole(x),
                "output": Region.whole(y),
                "pixels": pixels,
                "pitch": pitch,
                "spacing": layout.spacing(x),
                "output_spacing": layout.spacing(y),
                "input_quantization": structs.quantization(x.quantization),
                "quantization": structs.quantization(y.quantization),
            }
            for chunks, slices in BLOCKS:
                # LANES counts chunks. It keeps its name because plans report it, as `config.lanes`.
                kernel = Kernel.of(
                    "global_pool",
                    MAX=kind == "Max",
                    LANES=chunks,
                    SLICES=slices,
                    Input=layout.element(x),
                    Element=layout.element(y),
                )
                work = Work(
                    instructions=chunks * (20 * pixels + 50 * slices),
                    l2_traffic=chunks * pixels * layout.chunk_bytes(x),
                    round_trips=1 + pixels / slices / 4,
                )
                grid = layout.ceil_div(pitch, chunks), spec.batch_size
                yield Launch(kernel, params, grid, chunks * slices, work=work)
