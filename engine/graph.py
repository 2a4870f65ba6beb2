"""A network as a list of named ops, checked on construction."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from functools import cached_property
from math import prod
from typing import Literal

from convserve.engine.errors import InputError, ModelError, require
from convserve.engine.ops import (
    Attention,
    Concat,
    Constant,
    Conv,
    DType,
    DynamicQuantize,
    Linear,
    Op,
    Pool,
    Quantize,
    Reshape,
    Shape,
    Slice,
    Transpose,
)

FloatType = Literal["fp16", "fp32"]
ComputeType = Literal["int8", "fp16", "fp32"]
"""The type of a node's weights and activations. Sums are always 32 bits wide."""


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor, for one sample: a type, a shape, and a place in a buffer. Values are compared by identity."""

    name: str
    shape: Shape
    dtype: DType = "float16"
    buffer: "Value | None" = None
    """For a view, the value in whose memory it lies, from `first_channel` on."""
    first_channel: int = 0
    original: "Value | None" = None
    """What this value was before a pass gave it another type or place."""
    quantization: Quantize | None = None
    """For a value that a GPU stores in eight bits, what its bytes stand for."""

    @property
    def traced(self) -> "Value":
        """This value in the source graph, before any pass changed its type or place."""
        return self.original or self


@dataclass(frozen=True, eq=False)
class Node:
    op: Op
    inputs: tuple[Value, ...]
    output: Value
    layers: tuple[str, ...]
    """The checkpoint's layers that this node computes: one, until passes fuse it with others."""

    def __post_init__(self) -> None:
        shape = self.op.output_shape(*self.input_shapes)
        if shape != self.output.shape:
            raise ModelError(f"{self.name} gives {shape}, not {self.output.shape}")

    @property
    def name(self) -> str:
        return self.output.name

    @property
    def input_shapes(self) -> tuple[Shape, ...]:
        return tuple(value.shape for value in self.inputs)

    @property
    def macs(self) -> int:
        return self.op.macs(*self.input_shapes)

    @property
    def compute_type(self) -> ComputeType:
        """In a graph that has been fused for a GPU, the type that this node computes in.

        It is int8 if the node's first input is stored in eight bits. Otherwise it is the type of the output or,
        if the node turns floats into integers, of that input.
        """
        x, y = self.inputs[0], self.output
        if x.dtype == "uint8":
            return "int8"
        return "fp32" if (y if "float" in y.dtype else x).dtype == "float32" else "fp16"


@dataclass(frozen=True, eq=False)
class Graph:
    inputs: tuple[Value, ...]
    nodes: tuple[Node, ...]
    """In an order in which they can run."""
    outputs: Mapping[str, Value]
    extras: Mapping[str, Value] = field(default_factory=dict)
    """Inner values that a caller may ask for beside the outputs, such as an embedding."""

    def __post_init__(self) -> None:
        known = set(self.inputs)
        for node in self.nodes:
            if not known.issuperset(node.inputs):
                raise ModelError(f"{node.name} runs before one of its inputs")
            if node.output in known:
                raise ModelError(f"{node.name} is computed twice")
            known.add(node.output)
        require(bool(self.outputs), "the model has no output")
        for name, value in self.results.items():
            require(value in known, f"nothing computes the output {name}")

    @cached_property
    def results(self) -> Mapping[str, Value]:
        """Everything that can be read after a run."""
        return {**self.extras, **self.outputs}

    @cached_property
    def mixes_samples(self) -> bool:
        return any(node.op.mixes_samples for node in self.nodes)

    @cached_property
    def rounds_activations(self) -> bool:
        """Whether any value is rounded to eight bits."""
        return any(isinstance(node.op, Quantize | DynamicQuantize) for node in self.nodes)

    @cached_property
    def attention_scores(self) -> int:
        """How many scores its largest attention computes for one sample. They can grow as the input's area squared."""
        shapes = (node.input_shapes for node in self.nodes if isinstance(node.op, Attention))
        return max((prod(queries[:-1]) * keys[-2] for queries, keys, _ in shapes), default=0)

    @cached_property
    def producers(self) -> Mapping[Value, Node]:
        return {node.output: node for node in self.nodes}

    @cached_property
    def readers(self) -> Mapping[Value, list[Node]]:
        """The nodes that read each value. A node that takes a value twice is listed twice."""
        readers = defaultdict(list)
        for node in self.nodes:
            for value in node.inputs:
                readers[value].append(node)
        return readers

    @cached_property
    def values(self) -> Mapping[str, Value]:
        """The inputs and the layers' outputs by name, in order."""
        return {value.name: value for value in (*self.inputs, *self.producers)}

    def find(self, name: str) -> Value:
        return self.values[find_layer(self.values, name)]

    def affected_by(self, values: Iterable[Value]) -> set[Value]:
        """These values, and all that are computed from them. A constant takes only the batch size from its input."""
        affected = set(values)
        for node in self.nodes:
            if affected.intersection(node.inputs) and not isinstance(node.op, Constant):
                affected.add(node.output)
        return affected

    def rounding_of(self, value: Value) -> Quantize | None:
        """The `Quantize` that produced a value, looking back through ops that only move or pick elements. Or None."""
        match self.producers.get(value):
            case Node(Quantize() as op):
                return op
            case Node(Reshape() | Transpose() | Slice() | Pool("Max"), (x,)):
                return self.rounding_of(x)
        return None

    def declared_type(self, node: Node) -> ComputeType:
        """The type that the CPU runs a layer in: int8 if its weights and its input are quantised, and else fp32."""
        op, x = node.op, node.inputs[0]
        if not isinstance(op, Conv | Linear) or (op.weight_scales is None and op.uint8_weight_scales is None):
            return "fp32"
        is_dynamic = x in self.producers and isinstance(self.producers[x].op, DynamicQuantize)
        return "int8" if is_dynamic or self.rounding_of(x) else "fp32"

    def sole_reader(self, value: Value) -> Node | None:
        """The only node that reads `value`, or None. A value with a sole reader can be fused away."""
        readers = self.readers[value]
        return readers[0] if len(readers) == 1 and value not in self.results.values() else None

    def output_holding(self, value: Value) -> tuple[Value, range] | None:
        """If `value` is concatenated into an output: that output, and the channels of it that hold `value`."""
        for node in self.readers[value]:
            if (
                node.op == Concat(1)
                and node.output in self.outputs.values()
                and not self.readers[node.output]
            ):
                first = sum(part.shape[1] for part in node.inputs[: node.inputs.index(value)])
                return node.output, range(first, first + value.shape[1])
        return None

    def with_values(self, new: Mapping[Value, Value]) -> "Graph":
        """This graph with some of the values that it computes exchanged for others."""

        def current(value: Value) -> Value:
            return new.get(value, value)

        nodes = (
            replace(n, inputs=tuple(map(current, n.inputs)), output=current(n.output)) for n in self.nodes
        )
        outputs, extras = (
            {name: current(v) for name, v in each.items()} for each in (self.outputs, self.extras)
        )
        return Graph(self.inputs, tuple(nodes), outputs, extras)

    def ending_at(self, outputs: Mapping[str, Value], extras: Mapping[str, Value] | None = None) -> "Graph":
        """The part of this graph that computes the given results."""
        extras = extras or {}
        needed = {*outputs.values(), *extras.values()}
        for node in reversed(self.nodes):
            if node.output in needed:
                needed.update(node.inputs)
        return Graph(
            self.inputs, tuple(node for node in self.nodes if node.output in needed), outputs, extras
        )


def find_layer(layers: Collection[str], name: str) -> str:
    """The layer of this name, or the last layer of the block of this name, such as `layer4`. Else InputError."""
    if name in layers:
        return name
    if inside := [layer for layer in layers if name and layer.startswith((f"{name}.", f"{name}/"))]:
        return inside[-1]
    near = "".join(f" (did you mean {layer}?)" for layer in get_close_matches(name[:200], layers, 1))
    raise InputError(f"the model has no layer {name[:200]!r}{near}: its summary lists them")
