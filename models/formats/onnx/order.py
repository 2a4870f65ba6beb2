"""Sorts an ONNX graph's nodes topologically. Tools that convert to float16 append their casts out of order."""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator

import onnx

from convserve.engine.errors import ModelError


def sort_nodes(graph: onnx.GraphProto) -> None:
    """Moves each node after its inputs' producers, in the graph and its branches. A sorted graph is unchanged."""
    nodes = list(graph.node)
    given = _given(graph) | {""}
    producers: dict[str, int] = {}
    for index, node in enumerate(nodes):
        for name in set(node.output) - given:
            producers.setdefault(name, index)
        for branch in branches(node):
            sort_nodes(branch)
    # A tensor that nothing computes is ignored here. Translation reports it by name.
    waits_for = [{producers[name] for name in node_reads(node) if name in producers} for node in nodes]
    if all(earlier < index for index, producing in enumerate(waits_for) for earlier in producing):
        return

    readers = defaultdict(list)
    for index, producing in enumerate(waits_for):
        for producer in producing:
            readers[producer].append(index)
    ready = [index for index, producing in enumerate(waits_for) if not producing]
    order = []
    while ready:
        order.append(index := heapq.heappop(ready))
        for reader in readers[index]:
            waits_for[reader].remove(index)
            if not waits_for[reader]:
                heapq.heappush(ready, reader)
    if len(order) < len(nodes):
        name = nodes[_on_a_cycle(waits_for)].output[0]
        raise ModelError(f"the file is damaged: tensor {name} is computed from itself")
    del graph.node[:]
    graph.node.extend(nodes[index] for index in order)


def _on_a_cycle(waits_for: list[set[int]]) -> int:
    index, seen = next(index for index, producing in enumerate(waits_for) if producing), set()
    while index not in seen:
        seen.add(index)
        index = min(waits_for[index])
    return index


def _given(graph: onnx.GraphProto) -> set[str]:
    return {each.name for each in graph.input} | {each.name for each in graph.initializer}


def branches(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.type == onnx.AttributeProto.GRAPH]


def node_reads(node: onnx.NodeProto) -> set[str]:
    """A node's inputs, and whatever its branches read from the graph around them."""
    names = set(node.input)
    for branch in branches(node):
        own = _given(branch).union(*(inner.output for inner in branch.node))
        names |= {output.name for output in branch.output}.union(*map(node_reads, branch.node)) - own
    return names


def with_inner(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """The nodes, and all those in their branches."""
    for node in nodes:
        yield node
        for branch in branches(node):
            yield from with_inner(branch.node)
