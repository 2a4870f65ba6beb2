"""Turns gathers that only slice, concatenate or reshape along the channels into views, which need no launch.

A slice aliases its input. The parts of a concatenation alias it, so their producers write straight into it. A copy
remains if a boundary is not chunk-aligned, if a value is already a view of another, or if a kernel needs it dense.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from convserve.engine.cuda.layout import CHUNK, alignment, channels
from convserve.engine.cuda.ops import (
    MAX_GATHER_INPUTS,
    Depthwise,
    Elementwise,
    Gather,
    HeadAttention,
    HeadProduct,
    ResNetUnit,
    View,
    YoloHead,
)
from convserve.engine.graph import Graph, Node, Value
from convserve.engine.ops import Concat, Constant, LayerNorm, Pool, Reduce, Resize, Softmax
from convserve.engine.selections import Selection

# The ops whose kernels support a pixel stride, and so can write into a view.
_WRITE_VIEWS = (
    ResNetUnit,
    Depthwise,
    Elementwise,
    Gather,
    Pool,
    Resize,
    LayerNorm,
    Softmax,
    HeadAttention,
    HeadProduct,
)
_READ_VIEWS = (*_WRITE_VIEWS, Reduce, Selection, Constant, YoloHead)


def place_views(graph: Graph) -> Graph:
    homes = _Homes(graph)
    runs = [(node, first) for node in graph.nodes if (first := _first_channel(node)) is not None]
    for node, _ in reversed(runs):
        if node.output in homes.dense and _renames(node):
            homes.dense.add(node.inputs[0])

    views: dict[Node, list[Node]] = {}
    for node, first in runs:
        if len(node.inputs) == 1 and (_renames(node) or node.output not in homes.dense):
            homes.put(node.output, node.inputs[0], first)
            views[node] = [replace(node, op=View(node.output.shape))]
    # Widest first, so that a DenseNet block's narrower concatenations find their parts already adjacent.
    for node, _ in sorted(runs, key=lambda run: -channels(run[0].output.shape)):
        if len(node.inputs) > 1:
            views[node] = homes.join(node)

    nodes = tuple(part for node in graph.nodes for new in views.get(node, [node]) for part in _in_stages(new))
    return replace(graph, nodes=nodes).with_values(homes.placed())


def _first_channel(node: Node) -> int | None:
    """If the node could be a view, the channel of its input at which it starts. Otherwise None."""
    op, y = node.op, node.output
    if not isinstance(op, Gather) or any(
        (x.dtype, x.quantization) != (y.dtype, y.quantization) for x in node.inputs
    ):
        return None
    first = op.first_channel(*node.input_shapes)
    if first is None or not op.keeps_pixels(*node.input_shapes):
        return None
    edges = first, *(channels(x.shape) for x in node.inputs[:-1])
    if any(edge % alignment(y) for edge in edges):
        return None
    end, available = first + channels(y.shape), sum(channels(x.shape) for x in node.inputs)
    if len(node.inputs) > 1:
        return 0 if op.axis == 1 and (first, end) == (0, available) else None
    # A slice must not end inside a chunk: the dropped channels would become its padding, and could be NaN.
    return first if end % CHUNK == 0 or end == available else None


def _renames(node: Node) -> bool:
    return len(node.inputs) == 1 and channels(node.inputs[0].shape) == channels(node.output.shape)


@dataclass
class _Run:
    """Parts of a concatenation that lie side by side, in channels `first` to `end` of `buffer`."""

    buffer: Value
    first: int
    end: int
    parts: list[Value]


class _Homes:
    """Records which values are views, and of which buffers."""

    def __init__(self, graph: Graph) -> None:
        self._inside: dict[Value, tuple[Value, int]] = {}
        self.dense = set(graph.results.values())
        """The values that cannot be views, because a kernel or a caller needs their pixels contiguous."""
        for node in graph.nodes:
            if not isinstance(node.op, _WRITE_VIEWS):
                self.dense.add(node.output)
            if not isinstance(node.op, _READ_VIEWS):
                self.dense.update(node.inputs)
            if isinstance(node.op, ResNetUnit) and node.op.gated:
                self.dense.add(node.inputs[1])

    def put(self, value: Value, home: Value, first: int) -> None:
        self._inside[value] = home, first

    def find(self, value: Value) -> tuple[Value, int]:
        """The value's buffer, and its first channel there."""
        first = 0
        while value in self._inside:
            value, start = self._inside[value]
            first += start
        return value, first

    def placed(self) -> dict[Value, Value]:
        homes = ((value, *self.find(value)) for value in self._inside)
        return {v: replace(v, buffer=buffer, first_channel=at, original=v.traced) for v, buffer, at in homes}

    def join(self, node: Node) -> list[Node]:
        """Makes a concatenation a view of its parts, or its parts views of it. Returns the nodes that replace it."""
        y, runs = node.output, self._runs(node.inputs)
        if len(runs) == 1 and y not in self.dense and y not in self._inside:
            self.put(y, runs[0].buffer, runs[0].first)
            return [replace(node, op=View(y.shape))]

        taken = {self.find(y)[0]}

        def claim(run: _Run) -> bool:
            whole = (run.first, run.end) == (0, channels(run.buffer.shape))
            if free := whole and run.buffer not in self.dense and run.buffer not in taken:
                taken.add(run.buffer)
            return free

        groups = [(moves, list(group)) for moves, group in groupby(runs, claim)]
        if [moves for moves, _ in groups].count(False) > 1 or len(taken) == 1:
            return [node]  # one launch copies it all

        copies, inputs, first = [], list[Value](), 0
        for moves, group in groups:
            parts = [part for run in group for part in run.parts]
            if not moves:
                copies.append(_concatenation(parts, 1, node))
                parts = [copies[-1].output]
            inputs += parts
            for value in [run.buffer for run in group] if moves else parts:
                self.put(value, y, first)
                first += channels(value.shape)
        return [*copies, Node(View(y.shape), tuple(inputs), y, () if copies else node.layers)]

    def _runs(self, parts: Sequence[Value]) -> list[_Run]:
        runs: list[_Run] = []
        for part in parts:
            buffer, first = self.find(part)
            if not (runs and runs[-1].buffer is buffer and runs[-1].end == first):
                runs.append(_Run(buffer, first, first, []))
            runs[-1].end += channels(part.shape)
            runs[-1].parts.append(part)
        return runs


def _in_stages(node: Node) -> Iterator[Node]:
    """Splits a gather that has more inputs than its kernel takes, by concatenating the first few beforehand."""
    while isinstance(node.op, Gather) and len(node.inputs) > MAX_GATHER_INPUTS:
        yield (stage := _concatenation(node.inputs[:MAX_GATHER_INPUTS], node.op.axis, node))
        node = replace(node, inputs=(stage.output, *node.inputs[MAX_GATHER_INPUTS:]))
    yield node


def _concatenation(parts: Sequence[Value], axis: int, whole: Node) -> Node:
    shape = Concat(axis).output_shape(*(part.shape for part in parts))
    output = Value(whole.name, shape, whole.output.dtype, quantization=whole.output.quantization)
    return Node(Gather(shape, axis=axis), tuple(parts), output, whole.layers)
