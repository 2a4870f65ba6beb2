"""Builds a graph by recording ops as a family builder or a file reader applies them."""

from collections.abc import Mapping

from convserve.engine.errors import ModelError, require
from convserve.engine.graph import Graph, Node, Value
from convserve.engine.ops import Op, Shape


class Tracer:
    def __init__(self) -> None:
        self._inputs: list[Value] = []
        self._nodes: list[Node] = []
        self._names: set[str] = set()

    @classmethod
    def after(cls, graph: Graph) -> "Tracer":
        """A tracer that starts with an existing graph, in order to append ops to it."""
        tracer = cls()
        tracer._inputs, tracer._nodes = list(graph.inputs), list(graph.nodes)
        tracer._names = {value.name for value in (*graph.inputs, *graph.producers)}
        return tracer

    def input(self, name: str, shape: Shape) -> Value:
        """Declares an input. The first axis of `shape` is the batch, and must be 1. Others may be `cut.OPEN`."""
        require(
            shape[:1] == (1,) and min(shape) >= 0,
            f"input {name} needs a batch axis and positive sizes, not {list(shape)}",
        )
        self._inputs.append(Value(self._unique(name), shape))
        return self._inputs[-1]

    def apply(self, name: str, op: Op, *inputs: Value) -> Value:
        """Records `op` under the layer's name in the checkpoint, and returns its output."""
        try:
            shape = op.output_shape(*(value.shape for value in inputs))
            require(min(shape) > 0, f"its input {list(inputs[0].shape)} is too small")
        except ModelError as error:
            raise ModelError(f"layer {name}: {error}") from None
        output = Value(self._unique(name), shape, op.dtype)
        self._nodes.append(Node(op, inputs, output, layers=(output.name,)))
        return output

    def graph(self, outputs: Mapping[str, Value], extras: Mapping[str, Value] | None = None) -> Graph:
        """The graph of the recorded ops that these outputs and extras depend on."""
        return Graph(tuple(self._inputs), tuple(self._nodes), outputs).ending_at(outputs, extras)

    def _unique(self, name: str) -> str:
        unique, copies = name, 1
        while unique in self._names:
            copies += 1
            unique = f"{name}_{copies}"
        self._names.add(unique)
        return unique
