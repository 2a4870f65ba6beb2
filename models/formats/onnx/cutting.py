"""Cuts a file in two where its translation stops, and makes a graph whose last outputs come from onnxruntime."""

from collections.abc import Mapping
from dataclasses import replace
from weakref import WeakValueDictionary

import numpy as np

from convserve.engine.cut import HostOutput
from convserve.engine.errors import ModelError
from convserve.engine.graph import Graph, Node, Value
from convserve.models.formats.importer.batch import Displaced
from convserve.models.formats.importer.operands import BatchDependent, Integers, Operand, Sizes
from convserve.models.formats.importer.translate import Translation
from convserve.models.formats.onnx.batch_trial import Source
from convserve.models.formats.onnx.feeds import Feed
from convserve.models.formats.onnx.host_nodes import FileNodes, InputTypes, Part
from convserve.models.formats.onnx.host_part import OnnxHostPart, SharedSession
from convserve.models.tensors import FLOAT32, TensorType

_MOVES = ("Cast", "Flatten", "Identity", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze")


class Cutter:
    """Finishes the translations of one file. Those that stop at the same tensors share a session, whatever the size."""

    def __init__(self, file: FileNodes) -> None:
        self._file = file
        self._sessions: WeakValueDictionary[tuple[tuple[str, ...], ...], SharedSession] = (
            WeakValueDictionary()
        )

    def __call__(self, translation: Translation) -> Graph:
        tensors = {name: x for name, x in translation.operands.items() if self._can_cross(name, x)}
        cut = _Cut(self._file, translation, tensors)
        if tensors and not any(node.macs for node in cut.before.nodes):
            # With no layer to speed up, a GPU would only add copies and rounding.
            cut = _Cut(self._file, translation, {})
        try:
            return cut.graph(self._session(cut, translation.mixes_samples))
        except ModelError as error:
            layer, reason = translation.cause
            raise ModelError(f"unsupported: {reason} (at {layer}); and {error}") from None

    def _can_cross(self, name: str, operand: Operand) -> bool:
        """Whether the graph has a tensor's exact values. It keeps some integers only as the floats near them."""
        return isinstance(operand, Integers) or (
            isinstance(operand, Value) and self._file.dtype(name).kind == "f"
        )

    def _session(self, cut: "_Cut", mixes_samples: bool) -> SharedSession:
        key = tuple(cut.part.inputs), tuple(cut.part.outputs)
        if not (shared := self._sessions.get(key)):
            shared = SharedSession(self._file, cut.part, *cut.session_inputs(), mixes_samples)
            self._sessions[key] = shared
        return shared


class _Cut:
    """One translation, divided. `tensors` are those of the file that the host may take from the graph."""

    def __init__(self, file: FileNodes, translation: Translation, tensors: Mapping[str, Operand]) -> None:
        self._file, self._translation, program = file, translation, translation.program
        self._declared = program.declared.inputs if program.declared else {}
        inputs = {declared.name: x for declared, x in zip(program.inputs, translation.inputs, strict=True)}
        tensors = {name: x for name, x in tensors.items() if name not in inputs}
        sizes = translation.measured if tensors else {}

        kept = {
            name: x
            for name, tensor in program.outputs.items()
            if type(x := tensors.get(tensor)) is Value and x not in inputs.values()
        }
        wanted = (tensor for name, tensor in program.outputs.items() if name not in kept)
        self.part = file.part(wanted, {*inputs, *tensors, *sizes})
        self._sizes: dict[str, Sizes] = {name: sizes[name] for name in self.part.inputs if name in sizes}
        crossing = {name: tensors[name] for name in self.part.inputs if name in tensors}

        # Restoring layers may replace values, so those that cross the cut are found again by name.
        ends = {f"out {name}": x for name, x in kept.items()} | {
            f"cut {name}": _stored(x) for name, x in crossing.items()
        }
        self.before = translation.graph(ends or {"": translation.inputs[0]})
        self._kept = {name: self.before.outputs[f"out {name}"] for name in kept}
        self._sources: dict[Value, Source] = {}
        self._feeds = {name: self._crossing_feed(name, x) for name, x in crossing.items()}
        if self._kept and not crossing:  # the host still has to know the number of samples
            self._source(next(iter(self._kept.values())))
        # An input that only the host reads is listed even if nothing does, since the caller still sends it.
        for name, x in inputs.items():
            if name in self.part.inputs:
                self._feeds[name] = self._input_feed(name, x)
            elif not tensors or not self.before.readers[x]:
                self._source(x)

    def _source(self, value: Value) -> int:
        """The index of one of the graph's values among the host's inputs."""
        source = Source(value.shape, FLOAT32)
        for declared, x in zip(self._translation.program.inputs, self._translation.inputs, strict=True):
            if x is value:
                shape = value.shape if declared.has_batch else value.shape[1:]
                source = Source(shape, self._declared[declared.name].dtype, declared.has_batch)
        self._sources.setdefault(value, source)
        return list(self._sources).index(value)

    def _crossing_feed(self, name: str, operand: Operand) -> Feed:
        real = operand.real if isinstance(operand, Integers) else operand
        assert isinstance(real, Value)
        source = self._source(self.before.outputs[f"cut {name}"])
        feed = Feed(
            source, self._file.dtype(name), real.shape, real.axis if isinstance(real, Displaced) else 0
        )
        if not isinstance(operand, Integers):
            return feed
        dtype = np.dtype(np.int8 if operand.signed else np.uint8)
        return replace(feed, dtype=dtype, scale=operand.rounding.scale, zero_point=operand.zero_point)

    def _input_feed(self, name: str, value: Value) -> Feed:
        feed = Feed(self._source(value), self._declared[name].dtype)
        match next(each.layout for each in self._translation.program.inputs if each.name == name):
            case "channels last":
                return replace(feed, order=(0, 2, 3, 1))
            case "one image":
                return replace(feed, shape=value.shape[1:], batch_axis=None)
        return feed

    def session_inputs(self) -> tuple[InputTypes, dict[str, np.ndarray]]:
        """The session's inputs, and the shapes that are constants for it, since the file fixes all its sizes."""
        is_fixed = all(kind.is_fixed for kind in self._declared.values())
        batch_size = self._translation.program.batch_sizes()[0]
        inputs: dict[str, tuple[np.dtype, list[int | None] | None]] = {}
        for name, feed in self._feeds.items():
            if kind := self._declared.get(name):
                inputs[name] = feed.dtype, list(kind.shape) if kind.has_rank else None
            else:
                shape = [
                    n * batch_size if axis == feed.batch_axis else n
                    for axis, n in enumerate(feed.shape or ())
                ]
                inputs[name] = feed.dtype, [n if is_fixed else None for n in shape]
        examples = {
            name: x.arrays[0] if isinstance(x, BatchDependent) else x for name, x in self._sizes.items()
        }
        if is_fixed:
            return inputs, examples
        return inputs | {name: (x.dtype, list(x.shape)) for name, x in examples.items()}, {}

    def graph(self, shared: SharedSession) -> Graph:
        program = self._translation.program
        batch_sizes = program.batch_sizes()
        declared: Mapping[str, TensorType] = program.declared.outputs if program.declared else {}
        part = OnnxHostPart(
            shared,
            self._translation.cause,
            list(self._sources.values()),
            self._feeds,
            {name: sizes for name, sizes in self._sizes.items() if name in shared.inputs},
            batch_sizes[0] if len(batch_sizes) == 1 else None,
            {
                tensor: declared[name]
                for name, tensor in program.outputs.items()
                if name == tensor in declared
            },
        )
        nodes: dict[str, Node] = {}
        for tensor in self.part.outputs:
            name = f"{tensor} (host)" if tensor in self.before.values else tensor
            op = HostOutput(
                part, tensor, part.value_shape(tensor), _last_operator(self.part, tensor), not nodes
            )
            nodes[tensor] = Node(op, tuple(self._sources), Value(name, op.shape), (name,))
        outputs = {
            name: self._kept.get(name) or nodes[tensor].output for name, tensor in program.outputs.items()
        }
        return Graph(self.before.inputs, (*self.before.nodes, *nodes.values()), outputs)


def _stored(operand: Operand) -> Value:
    """The graph's value that has an operand's elements, in the same order."""
    value = operand.real if isinstance(operand, Integers) else operand
    assert isinstance(value, Value)
    return value.source if isinstance(value, Displaced) else value


def _last_operator(part: Part, tensor: str) -> str:
    for node in reversed(part.nodes):
        if tensor in node.output:
            if node.op_type not in _MOVES:
                return node.op_type
            tensor = node.input[0]
    return ""
