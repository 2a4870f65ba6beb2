"""Cuts our own graph before a layer that a GPU has no kernel for, so that the CPU backend runs the rest."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from convserve.engine.cpu.backend import CpuBackend
from convserve.engine.cut import Cause, HostOutput, HostPart
from convserve.engine.graph import Graph, Node
from convserve.engine.ops import Array, Reshape


def cut_before(graph: Graph, layers: Collection[str]) -> Graph:
    """The graph with every node from the first of `layers` onwards on the host, or all if it has none of them."""
    is_named = [any(name in layers for name in (node.name, *node.layers)) for node in graph.nodes]
    first = is_named.index(True) if any(is_named) else 0
    before, after = graph.nodes[:first], graph.nodes[first:]
    # Only the device has a photo's decoded and resized pixels, so the host reads an input through a copy made there.
    copies = {
        x: replace(x, name=f"copy of {x.name}") for node in after for x in node.inputs if x in graph.inputs
    }
    before += tuple(Node(Reshape(x.shape), (x,), copy, ()) for x, copy in copies.items())
    after = tuple(replace(node, inputs=tuple(copies.get(x, x) for x in node.inputs)) for node in after)

    made = {node.output: node for node in after}
    inputs = tuple(dict.fromkeys(x for node in after for x in node.inputs if x not in made))
    outputs = {value.name: value for value in graph.results.values() if value in made}
    part = GraphPart(Graph(inputs, after, outputs))
    on_host = (
        Node(HostOutput(part, name, value.shape, made[value].op.type, is_first=not n), inputs, value, (name,))
        for n, (name, value) in enumerate(outputs.items())
    )
    return replace(graph, nodes=(*before, *on_host))


class GraphPart(HostPart):
    may_not_end, batched = False, True

    def __init__(self, graph: Graph) -> None:
        self._graph, self._backend = graph, CpuBackend(graph, None, 1)
        first = graph.nodes[0]
        self.cause = Cause(first.name, f"this {first.op.type} is too large for the GPU's kernels")
        self.node_count, self.own_bytes = len(graph.nodes), self._backend.session_bytes
        self.weights = tuple(array for node in graph.nodes for array in node.op.parameters)

    @property
    def macs(self) -> int:
        return sum(node.macs for node in self._graph.nodes)

    def run_samples(self, inputs: Sequence[Array]) -> dict[str, Array]:
        return self._backend.run({x.name: array for x, array in zip(self._graph.inputs, inputs, strict=True)})

    def run_whole(self, inputs: Sequence[Array]) -> dict[str, Array]:
        return self.run_samples(inputs)
