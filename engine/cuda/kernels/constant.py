"""Launches constant.cu."""

from collections.abc import Iterator

from convserve.engine.cuda import layout
from convserve.engine.cuda.kernels import structs
from convserve.engine.cuda.launch import Launch, Packed, Region, Span, Spec
from convserve.engine.cuda.source import Kernel
from convserve.engine.graph import Node
from convserve.engine.ops import Array, Constant


def launches(span: Span, spec: Spec) -> Iterator[Launch]:
    match span:
        case (Node(Constant() as op, output=y),):
            chunks = layout.pixels(y.shape) * layout.pitch(y.shape)
            params = {"image": Packed.by(_pack, op), "output": Region.whole(y), "chunks": chunks}
            kernel = Kernel.of("constant", Element=layout.element(y))
            yield structs.flat_launch(kernel, params, chunks, spec.batch_size, reads=2)


def _pack(op: Constant) -> Array:
    return layout.to_storage(op.array)
