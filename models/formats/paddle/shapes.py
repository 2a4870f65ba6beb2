"""Converters for the Paddle ops that read shapes or move data."""

from functools import reduce
from math import prod
from typing import Literal

import numpy as np

from convserve.engine.errors import require
from convserve.engine.graph import Value
from convserve.models.formats.importer.builder import Builder
from convserve.models.formats.importer.operands import Ints, Sizes, integers, pair, reshaped, unsqueezed
from convserve.models.formats.importer.program import Constant

Layout = Literal["NCHW", "AnyLayout", "NC", "NCL", "NCDHW"]
"""The data formats that have the channels first."""


def shape(b: Builder, x: Value) -> Sizes:
    return b.shape(x)


def reshape(b: Builder, x: Value, target: Sizes) -> Value:
    return b.reshape(x, reshaped, target)


def flatten(b: Builder, x: Value, *, start_axis: int, stop_axis: int) -> Value:
    start, stop = range(len(x.shape))[start_axis], range(len(x.shape))[stop_axis] + 1
    return b.reshape(x, lambda shape: (*shape[:start], prod(shape[start:stop]), *shape[stop:]))


def squeeze(b: Builder, x: Value, axes: Constant | None = None) -> Value:
    """Drops axes of size 1. Unlike ONNX's, it leaves alone a listed axis of another size."""
    every = range(len(x.shape))
    listed = [every[axis] for axis in integers(axes)] if axes is not None and axes.size else every
    return b.reshape(x, lambda shape: [n for axis, n in enumerate(shape) if n != 1 or axis not in listed])


def unsqueeze(b: Builder, x: Value, axes: Constant) -> Value:
    """Inserts axes of size 1 one after another, where ONNX inserts them all at once."""
    return b.reshape(x, lambda shape: reduce(unsqueezed, ([axis] for axis in integers(axes)), shape))


def transpose(b: Builder, x: Value, *, perm: Ints) -> Value:
    return b.transpose(x, perm)


def channel_shuffle(b: Builder, x: Value, *, groups: int, data_format: Layout = "NCHW") -> Value:
    grouped = b.view(x, (1, groups, x.shape[1] // groups, prod(x.shape[2:])))
    return b.view(b.transpose(grouped, (0, 2, 1, 3)), x.shape)


def concat(b: Builder, axis: Constant, *inputs: Value) -> Value:
    return b.concat(inputs, int(axis.item()))


def split(b: Builder, x: Value, sections: Constant | None, axis: Constant, *, num: int = 0) -> list[Value]:
    along = b.axis(x, int(axis.item()))
    length = x.shape[along]
    if sections is None or not sections.size:
        require(0 < num <= length, f"{length} cannot be split into {num}")
        return b.split(x, along, [length // num] * num)
    sizes = integers(sections)
    return b.split(x, along, [length - sum(sizes) - 1 if size == -1 else size for size in sizes])


def split_with_num(b: Builder, x: Value, axis: Constant, *, num: int) -> list[Value]:
    return split(b, x, None, axis, num=num)


def slice_(
    b: Builder,
    x: Value,
    starts: Constant,
    ends: Constant,
    *,
    axes: Ints,
    decrease_axis: Ints = (),
    infer_flags: Ints = (),
) -> Value:
    y = b.slice(x, dict(zip(axes, map(slice, integers(starts), integers(ends)), strict=True)))
    return squeeze(b, y, np.array(decrease_axis)) if decrease_axis else y


def pad(
    b: Builder, x: Value, value: Constant | None = None, *, paddings: Ints, pad_value: float = 0.0
) -> Value:
    widths = dict(enumerate(zip(paddings[::2], paddings[1::2], strict=True)))
    return b.pad(x, widths, "constant", float(pad_value if value is None else value.item()))


def pad3d(
    b: Builder,
    x: Value,
    paddings: Constant,
    *,
    mode: Literal["constant", "reflect", "replicate", "circular"],
    pad_value: float = 0.0,
    data_format: Layout = "NCDHW",
) -> Value:
    """Pads a volume, last axis first. Paddle pads images with it too, between an unsqueeze and a squeeze."""
    widths = {4 - index: pair(integers(both)) for index, both in enumerate(paddings.reshape(3, 2))}
    return b.pad(
        x, widths, "edge" if mode == "replicate" else "wrap" if mode == "circular" else mode, pad_value
    )
