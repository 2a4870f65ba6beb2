"""Ranks a network's layers by how much rounding them to fp16 changes the output. It needs no GPU."""

from collections.abc import Collection
from contextlib import closing
from dataclasses import replace

import numpy as np

from convserve.engine.cpu.backend import CpuBackend
from convserve.engine.cuda.checking.check import Checker
from convserve.engine.cuda.layout import LARGEST
from convserve.engine.cuda.passes import fuse
from convserve.engine.graph import Graph, Node, Value
from convserve.engine.ops import Arithmetic

FusedLayers = tuple[str, ...]
"""The layers of one fused node, which share a compute type."""


def most_sensitive_first(graph: Graph, checker: Checker, sample: int) -> list[FusedLayers]:
    """The layers of each fused fp16 node, sorted by the output error that its rounding causes on one sample.

    A value avoids rounding only if its producer and all its readers are in fp32. So a node's score is the error from
    rounding its output or one of its inputs, whichever is larger. The rounding of weights is not simulated.
    """
    fused = fuse(graph)
    by_layer = {layer: node.output for node in graph.nodes for layer in node.layers}
    rounded = {
        node.output: by_layer[node.layers[-1]]
        for node in fused.nodes
        if node.layers and node.compute_type != "fp32"
    }
    effects = _rounding_effects(graph, {*graph.inputs, *rounded.values()}, checker, sample)

    harm = {x: effects[x] for x in graph.inputs}
    scores: dict[FusedLayers, float] = {}
    for node in fused.nodes:
        of_inputs = max(harm[x] for x in node.inputs)
        if node.output in rounded:
            harm[node.output] = effects.get(rounded[node.output], 0.0)
            scores[node.layers] = max(scores.get(node.layers, 0.0), harm[node.output], of_inputs)
        else:  # a node that a pass added just forwards its input
            harm[node.output] = 0.0 if node.layers else of_inputs
    return sorted(scores, key=lambda layers: -scores[layers])


def _rounding_effects(
    graph: Graph, values: Collection[Value], checker: Checker, sample: int
) -> dict[Value, float]:
    """The answer's error when each value alone is rounded to fp16. It is infinite for a value that overflows."""
    network = graph.ending_at(checker.logits)
    inputs = checker.probes.tensors([sample])
    inner = {f"value {index}": y for index, y in enumerate(network.producers) if y in values}
    exact = {x: inputs[x.name] for x in graph.inputs}
    if inner:
        with closing(CpuBackend(network.ending_at(inner), None, 1)) as cpu:
            exact |= {inner[name]: array for name, array in cpu.run(inputs).items()}

    disturbed, offsets = _with_offsets(network, exact)
    inputs |= {offset.name: np.zeros(offset.shape, np.float32) for offset in offsets.values()}
    effects = {}
    with closing(CpuBackend(disturbed, None, 1)) as cpu:
        for value, array in exact.items():
            finite = np.where(np.isfinite(array), array, 0)
            if np.abs(finite).max() > LARGEST:
                effects[value] = np.inf
            else:
                rounding = finite.astype(np.float16).astype(np.float32) - finite
                effects[value] = checker.distance(cpu.run(inputs | {offsets[value].name: rounding}), sample)
    return effects


def _with_offsets(graph: Graph, values: Collection[Value]) -> tuple[Graph, dict[Value, Value]]:
    """Adds a new graph input to each of the values, so that one session can perturb any. Also returns those inputs."""
    offsets = {value: Value(f"offset {index}", value.shape) for index, value in enumerate(values)}
    sums = {value: Value(f"sum {index}", value.shape) for index, value in enumerate(values)}

    def addition(value: Value) -> list[Node]:
        return [Node(Arithmetic("Add"), (value, offsets[value]), sums[value], ())] if value in sums else []

    nodes = [node for x in graph.inputs for node in addition(x)]
    for node in graph.nodes:
        nodes += [replace(node, inputs=tuple(sums.get(x, x) for x in node.inputs)), *addition(node.output)]
    outputs = {name: sums.get(value, value) for name, value in graph.outputs.items()}
    return Graph((*graph.inputs, *offsets.values()), tuple(nodes), outputs), offsets
