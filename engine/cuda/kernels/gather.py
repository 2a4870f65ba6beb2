"""Launches gather.cu."""

from collections.abc import Iterator
from math import prod
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from convserve.engine.cuda import layout
from convserve.engine.cuda.kernels import structs
from convserve.engine.cuda.launch import Job, Launch, Packed, Region, Span
from convserve.engine.cuda.layout import CHUNK
from convserve.engine.cuda.ops import Gather
from convserve.engine.cuda.source import Kernel
from convserve.engine.graph import Node
from convserve.engine.ops import Shape, require

SOURCE_SHIFT = 28
_FILL, _PADDING = -1, -2

# A table takes a while to work out, and every batch size needs the same one.
_tables: WeakKeyDictionary[Gather, NDArray[np.int32]] = WeakKeyDictionary()


def launches(span: Span, job: Job) -> Iterator[Launch]:
    match span:
        case (Node(Gather() as op, inputs, y) as node,):
            if op not in _tables:
                _tables[op] = _table(op, node.input_shapes)
            count = _tables[op].size
            element_bytes = layout.image_bytes(y.shape) // count
            params = {
                "sources": [
                    {"data": Region.whole(x), "image_pitch": layout.image_bytes(x.shape) // element_bytes}
                    for x in inputs
                ],
                "origins": Packed.by(_stored_table, op),
                "output": Region.whole(y),
                "count": count,
                "fill": op.fill,
            }
            kernel = Kernel.of("gather", Element="Chunk" if element_bytes == layout.CHUNK_BYTES else "short")
            yield structs.flat_launch(kernel, params, count, job.batch_size)


def _stored_table(op: Gather) -> NDArray[np.int32]:
    return _tables[op]


def _table(op: Gather, shapes: tuple[Shape, ...]) -> NDArray[np.int32]:
    """For each stored chunk if they all move whole, and otherwise for each stored channel."""
    places = []
    for source, shape in enumerate(shapes):
        require(layout.image_bytes(shape) <= 2 << SOURCE_SHIFT, f"{list(shape)} is too large to rearrange")
        channel, pixel = np.divmod(np.arange(prod(shape), dtype=np.int32), layout.pixels(shape))
        places.append(source << SOURCE_SHIFT | pixel * layout.pitch(shape) * CHUNK + channel)
    stored = np.concatenate([*places, [_FILL]], dtype=np.int32)
    channels = layout.to_storage(stored[op.origins], _PADDING).reshape(-1, CHUNK)

    first = channels[:, :1]
    whole = np.where(first < 0, _FILL, first // CHUNK * CHUNK + np.arange(CHUNK))
    # Padding may be copied from padding, but not from channels that were cut off: those could be NaN.
    padding = channels == _PADDING
    if not ((channels == whole) | padding).all() or np.isin(whole[padding], stored[:-1]).any():
        return channels
    sources, index = np.divmod(first, 1 << SOURCE_SHIFT)
    return np.where(first < 0, first, sources << SOURCE_SHIFT | index // CHUNK).astype(np.int32)
