"""Decomposes a strided transposed convolution into sub-pixel phases, to avoid multiplying by inserted zeros.

Output lines that lie a stride apart all use the same filter taps, and so do such columns. Each of these phases is a
plain convolution of the input with those taps alone. Phases with equally many taps run as one convolution with more
output channels. That is one launch if the stride divides the filter's size, and never more than four. A gather then
interleaves the phases.
"""

from dataclasses import dataclass, replace
from itertools import groupby, product
from math import gcd, prod

import numpy as np
from numpy.typing import NDArray

from convserve.engine.cuda.indexing import Axis, IndexMap
from convserve.engine.cuda.layout import CHUNK
from convserve.engine.cuda.ops import (
    MAX_EPILOGUE_STEPS,
    Affine,
    Depthwise,
    Elementwise,
    Gather,
    ResNetUnit,
    TransposedUnit,
    convolution_op,
)
from convserve.engine.graph import Node, Value
from convserve.engine.ops import Conv, Shape
from convserve.engine.rewriter import Rewriter, graph_pass
from convserve.engine.window import Window

Indices = NDArray[np.intp]


@dataclass(frozen=True)
class _Filters:
    """Along the height or the width: the phases that have equally many taps, as one plain convolution's filters."""

    phases: list[int]
    taps: Indices
    """[phase, tap]: the transposed convolution's taps, in the order in which the plain one applies them."""
    dilation: int
    padding: tuple[int, int]


@dataclass(frozen=True)
class _Split:
    """The height or the width, split into phases. Phase r is the one that tap r belongs to."""

    filters: list[_Filters]
    phase_count: int
    length: int
    """The output size of each phase's convolution along this axis."""
    phase: Indices
    """For each output line, its phase, or -1 if it falls between the taps."""
    position: Indices
    """For each output line, its line in its phase."""


@graph_pass
def split_phases(node: Node, rewriter: Rewriter) -> Value | None:
    if not isinstance(unit := node.op, TransposedUnit):
        return None
    (x,), bias, afterwards = node.inputs, unit.conv.bias, []
    down, across = (
        _split(unit.conv.window, axis, x.shape[2 + axis], unit.shape[2 + axis]) for axis in (0, 1)
    )
    if min(down.phase.min(), across.phase.min()) < 0:
        # The gather leaves zeros between the taps, and those pixels need the bias and the epilogue too.
        afterwards = [*([] if bias is None else [Affine(np.ones_like(bias), bias)]), *unit.epilogue]
        unit = replace(unit, conv=replace(unit.conv, bias=None), epilogue=())

    parts = [
        rewriter.emit(_phases(unit, *filters), x, layers=node.layers, name=f"{node.name}:phases{number}")
        for number, filters in enumerate(product(down.filters, across.filters))
    ]
    y = rewriter.emit(_interleaving(unit.shape, unit.conv.groups, down, across), *parts, layers=node.layers)
    for first in range(0, len(afterwards), MAX_EPILOGUE_STEPS):
        steps = tuple(afterwards[first : first + MAX_EPILOGUE_STEPS])
        y = rewriter.emit(Elementwise(epilogue=steps), y, layers=node.layers)
    return y


def _split(window: Window, axis: int, in_size: int, out_size: int) -> _Split:
    """Input line i reaches output line i · stride + tap · dilation - padding."""
    size, stride, dilation = window.size[axis], window.stride[axis], window.dilation[axis]
    common = gcd(stride, dilation)
    period, gap = stride // common, dilation // common  # between a phase's taps, and their input lines
    phases = range(min(size, period))

    # The last input line that an output line reads is the one under its phase's first tap.
    phase, last_read = np.full(out_size, -1), np.zeros(out_size, np.intp)
    for tap in phases:
        line, between = np.divmod(np.arange(out_size) + window.padding[axis] - tap * dilation, stride)
        phase[between == 0], last_read[between == 0] = tap, line[between == 0]

    alike, position, length = [], np.zeros(out_size, np.intp), 1
    for count, group in groupby(phases, lambda tap: len(range(tap, size, period))):
        members, reach = list(group), (count - 1) * gap
        lines = np.isin(phase, members)
        before = reach - int(last_read[lines].min(initial=reach))
        position[lines] = last_read[lines] - reach + before
        length = max(length, before + in_size - reach, int(position.max()) + 1)
        alike.append((members, reach, before))

    filters = [
        _Filters(
            members,
            np.array([range(tap, size, period)[::-1] for tap in members]),
            gap,
            (before, length + reach - before - in_size),
        )
        for members, reach, before in alike
    ]
    return _Split(filters, len(phases), length, phase, position)


def _phases(unit: TransposedUnit, down: _Filters, across: _Filters) -> ResNetUnit | Depthwise:
    """The convolution for these phases. Its channels are [group][phase down][phase across][channel of the group]."""
    conv, count = unit.conv, len(down.phases) * len(across.phases)
    size = down.taps.shape[1], across.taps.shape[1]
    taps = conv.weight[:, :, down.taps[:, None, :, None], across.taps[None, :, None, :]]
    by_group = taps.reshape(conv.groups, -1, conv.weight.shape[1], count, *size)
    weight = np.moveaxis(by_group, 3, 1).reshape(-1, conv.weight.shape[1], *size)
    (top, bottom), (left, right) = down.padding, across.padding
    window = Window(size, (1, 1), (top, left, bottom, right), (down.dilation, across.dilation))

    channel = np.tile(np.arange(len(conv.weight)).reshape(conv.groups, -1), count).ravel()
    epilogue = tuple(
        Affine(step.scale[channel], step.shift[channel]) if isinstance(step, Affine) else step
        for step in unit.epilogue
    )
    bias = None if conv.bias is None else conv.bias[channel]
    return replace(convolution_op(Conv(weight, bias, window, conv.groups)), epilogue=epilogue)


def _interleaving(shape: Shape, groups: int, down: _Split, across: _Split) -> Gather:
    """Takes each output pixel from its phase, in the convolutions' outputs."""
    channels, pixels = shape[1], down.length * across.length

    def axis(split: _Split, phase_stride: int, stride: int) -> Axis:
        lines = np.where(split.phase < 0, -1, split.phase * phase_stride + split.position * stride)
        return Axis(len(lines), 1, lines=tuple(lines.tolist()))

    # The first map reads [phase down][phase across][channel][pixel]. The second, if any, finds each such channel.
    lines = axis(down, across.phase_count * channels * pixels, across.length)
    maps = [IndexMap.of([Axis(channels, pixels), lines, axis(across, channels * pixels, 1)])]
    source, first = np.empty((down.phase_count, across.phase_count, channels), np.intp), 0
    for ys, xs in product(down.filters, across.filters):
        counts = len(ys.phases), len(xs.phases)
        made = first + np.arange(prod(counts) * channels).reshape(groups, *counts, -1)
        source[np.ix_(ys.phases, xs.phases)] = np.moveaxis(made, 0, 2).reshape(*counts, channels)
        first += made.size
    if (source.ravel() != np.arange(source.size)).any():
        by_channel = Axis(source.size, pixels, lines=tuple(source.ravel().tolist()))
        maps.append(IndexMap.of([by_channel, Axis(pixels, 1)]))

    whole = channels % CHUNK == 0 and (np.diff(source.reshape(-1, CHUNK)) == 1).all()
    return Gather(shape, tuple(maps), whole_chunks=bool(whole))
