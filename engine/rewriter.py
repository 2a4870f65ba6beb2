"""Rewrites a graph by applying one rule to each node in turn. Importers and CUDA passes are made of such rules."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from convserve.engine.graph import Graph, Node, Value
from convserve.engine.ops import Op

Rule = Callable[[Node, "Rewriter"], Value | None]
"""Returns the value that replaces the node's output, or None to keep the node."""


class Rewriter:
    """Copies a graph node by node. A rule may replace each, and sees the nodes before it as already rewritten."""

    def __init__(self, graph: Graph) -> None:
        self.original = graph
        self._nodes: dict[Value, Node] = {}
        self._substitutes: dict[Value, Value] = {}
        self._uses = Counter([*(v for node in graph.nodes for v in node.inputs), *graph.results.values()])
        self._emitted: Value | None = None

    def producer(self, value: Value) -> Node | None:
        return self._nodes.get(value)

    def absorbable(self, value: Value) -> Node | None:
        """The node that produces `value`, if nothing else uses it. A rule that fuses that node makes it dead code."""
        return self.producer(value) if self._uses[value] <= 1 else None

    def position(self, value: Value) -> int:
        return list(self._nodes).index(value)

    def emit(self, op: Op, *inputs: Value, layers: tuple[str, ...] = (), name: str = "") -> Value:
        shape = op.output_shape(*(value.shape for value in inputs))
        output = Value(name or (layers[-1] if layers else inputs[0].name), shape, op.dtype)
        self._nodes[output] = Node(op, inputs, output, layers)
        self._emitted = output
        return output

    def amend(self, node: Node, op: Op) -> Value:
        """Replaces the op of an absorbable node, and moves the node to the current position. It keeps its name."""
        self._nodes[node.output] = replace(self._nodes.pop(node.output), op=op)
        return node.output

    def substitute(self, old: Value, new: Value) -> None:
        self._substitutes[old] = new
        self._uses[new] += self._uses[old]

    def apply(self, rule: Rule) -> Graph:
        for node in self.original.nodes:
            if (inputs := tuple(map(self._current, node.inputs))) != node.inputs:
                node = replace(node, inputs=inputs)  # only if needed: it checks shapes, which is slow
            self._emitted = None
            result = rule(node, self)
            if result is None:
                self._nodes[node.output] = node
            elif result is self._emitted:
                # The value keeps its identity, so that it can be compared with the CPU backend's.
                self._nodes[node.output] = replace(self._nodes.pop(result), output=node.output)
            else:
                self.substitute(node.output, result)
        outputs, extras = (
            {name: self._current(value) for name, value in results.items()}
            for results in (self.original.outputs, self.original.extras)
        )
        return Graph(self.original.inputs, tuple(self._nodes.values()), outputs).ending_at(outputs, extras)

    def _current(self, value: Value) -> Value:
        return self._substitutes.get(value, value)


def graph_pass(rule: Rule) -> Callable[[Graph], Graph]:
    """Turns a rule for one node into a function that rewrites a whole graph."""
    return lambda graph: Rewriter(graph).apply(rule)
