"""Deduplicates the weights among the graphs of one network at several input sizes."""

from collections.abc import Iterator, Sequence
from dataclasses import fields, is_dataclass, replace
from operator import is_
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convserve.engine.graph import Graph


def share_weights(graphs: Sequence[Graph]) -> list[Graph]:
    """The graphs, each reusing the first graph's op and array objects wherever a layer of the same name is equal.

    Ops with weights are compared by identity, so this also lets the CUDA backend upload each weight only once.
    """
    first, *others = graphs
    ops = {node.name: node.op for node in first.nodes}

    def sharing(graph: Graph) -> Graph:
        nodes = (replace(node, op=_shared(node.op, ops.get(node.name))) for node in graph.nodes)
        return replace(graph, nodes=tuple(nodes))

    return [first, *map(sharing, others)]


def unshared_bytes(graph: Graph, first: Graph) -> int:
    """The size of the arrays that `graph` holds and `first` does not, such as a detector's anchors."""
    ours, theirs = ({id(x): x for node in each.nodes for x in _arrays(node.op)} for each in (graph, first))
    return sum(array.nbytes for key, array in ours.items() if key not in theirs)


def _arrays(item: Any) -> Iterator[NDArray[Any]]:
    if isinstance(item, np.ndarray):
        yield item
    elif type(item) is tuple:
        for part in item:
            yield from _arrays(part)
    elif is_dataclass(item):
        for field in fields(item):
            yield from _arrays(getattr(item, field.name))


def _shared(ours: Any, theirs: Any) -> Any:
    """`theirs` if the two are equal. Otherwise a copy of `ours` that reuses whichever parts of `theirs` are equal."""
    if ours is theirs or type(ours) is not type(theirs):
        return ours
    if isinstance(ours, np.ndarray):
        return theirs if ours.dtype == theirs.dtype and np.array_equal(ours, theirs) else ours
    if type(ours) is tuple and len(ours) == len(theirs):
        items = tuple(map(_shared, ours, theirs))
        return theirs if all(map(is_, items, theirs)) else items
    if is_dataclass(ours) and not isinstance(ours, type):
        names = [field.name for field in fields(ours)]
        parts = {name: _shared(getattr(ours, name), getattr(theirs, name)) for name in names}
        return (
            theirs if all(parts[name] is getattr(theirs, name) for name in names) else replace(ours, **parts)
        )
    return theirs if type(ours) is not tuple and ours == theirs else ours
