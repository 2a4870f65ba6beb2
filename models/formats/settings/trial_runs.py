"""Runs a model on the CPU while it loads, to learn from its values what its files don't say."""

from collections.abc import Iterator
from contextlib import closing

import numpy as np

from convserve.engine.cpu.backend import CpuBackend
from convserve.engine.graph import Graph, Value
from convserve.engine.ops import Array, Conv, ConvTranspose, Linear

ROUNDING = 1e-3
"""How far a probability, or a sum of them, may be off: enough for constants that were stored in fp16."""
_SPREADS = (3.0, 0.3, 30.0, 1.0, 100.0, 0.03, 10.0, 1000.0)
"""The standard deviations of the values that `outputs_of_ending` tries. The large ones saturate any sigmoid."""


def outputs_for_noise(graph: Graph) -> dict[str, Array]:
    """One sample's outputs, without the batch axis, for a picture of noise in [0, 1]: one that has no object in it."""
    random = np.random.default_rng(0)
    with closing(CpuBackend(graph, None, 1)) as backend:
        outputs = backend.run({x.name: random.random(x.shape, np.float32) for x in graph.inputs})
    return {name: array[0] for name, array in outputs.items()}


def outputs_of_ending(graph: Graph, output: Value, layers: int) -> Iterator[Array]:
    """Samples of `output`, without the batch axis, when the end of the network is fed values of every size.

    The end has `layers` convolutions or linear layers on each path, and starts at the outputs of those before.
    It runs in a fraction of the whole network's time, and reaches extremes that no made-up picture would.
    """
    ending, random = _ending(graph, output, layers), np.random.default_rng(0)
    if not ending.nodes:  # the output is a layer's own, and nothing has been done to it
        return
    with closing(CpuBackend(ending, None, 1)) as backend:
        for spread in _SPREADS:
            noise = {x.name: spread * _noise(random, x) for x in ending.inputs}
            yield backend.run(noise)["output"][0]
            yield backend.run({name: -array for name, array in noise.items()})["output"][0]


def _ending(graph: Graph, output: Value, layers: int) -> Graph:
    layers_after, nodes = {output: 0}, []
    for node in reversed(graph.nodes):
        if node.output not in layers_after:
            continue
        count = layers_after[node.output] + isinstance(node.op, Conv | ConvTranspose | Linear)
        if count <= layers:
            nodes.append(node)
            del layers_after[node.output]
            layers_after |= {x: max(count, layers_after.get(x, 0)) for x in node.inputs}
    return Graph(tuple(layers_after), tuple(reversed(nodes)), {"output": output})


def _noise(random: np.random.Generator, value: Value) -> Array:
    """A sum of one random vector along each axis. That is quick to make, and no mean over other axes flattens it."""
    noise = np.zeros((), np.float32)
    for length in value.shape:
        noise = noise[..., None] + random.standard_normal(length, np.float32)
    return noise
