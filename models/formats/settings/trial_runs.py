"""Runs a model on the CPU while it loads, to learn from its values what its files don't say."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from math import prod

import numpy as np

from convserve.engine.cpu.backend import CpuBackend
from convserve.engine.graph import Graph, Value
from convserve.engine.ops import Array, Conv, ConvTranspose, Linear, Op, Quantize, Reshape

ROUNDING = 1e-3
"""How far a probability, or a sum of them, may be off: enough for constants that were stored in fp16."""
_SPREADS = (3.0, 1000.0, 0.3, 30.0, 1.0, 100.0, 0.001, 10.0)
"""The standard deviations of the values that `outputs_of_ending` tries. The large ones saturate any sigmoid."""
_LARGE = 2**20
"""An ending with a tensor larger than this tries only the first two spreads, since it has many samples anyway."""


def outputs_for_noise(graph: Graph) -> dict[str, Array]:
    """The outputs, without the batch axis, for one image of uniform noise, which has no object in it."""
    random = np.random.default_rng(0)
    with closing(CpuBackend(graph, None, 1)) as backend:
        outputs = backend.run({x.name: random.random(x.shape, np.float32) for x in graph.inputs})
    return {name: array[0] for name, array in outputs.items()}


def ending_of(graph: Graph, output: Value) -> Graph:
    """The subgraph from the last trained layers to `output`. It has no nodes if such a layer produces `output`."""
    needed, nodes = {output: None}, []  # a set that keeps its order
    for node in reversed(graph.nodes):
        if node.output in needed and not _is_trained_layer(node.op):
            # Quantisation would clip the trial's extreme values, and distort the sums of probabilities.
            is_rounding = isinstance(node.op, Quantize)
            nodes.append(replace(node, op=Reshape(node.output.shape)) if is_rounding else node)
            del needed[node.output]
            needed |= dict.fromkeys(node.inputs)
    return Graph(tuple(needed), tuple(reversed(nodes)), {"output": output})


def outputs_of_ending(ending: Graph) -> Iterator[Array]:
    """Samples of an ending's output, without the batch axis, when it is fed values of every size.

    It runs in a fraction of the whole network's time, and reaches extremes that no made-up picture would.
    """
    if not ending.nodes:
        return
    random = np.random.default_rng(0)
    is_large = any(prod(node.output.shape) > _LARGE for node in ending.nodes)
    with closing(CpuBackend(ending, None, 1)) as backend:
        for spread in _SPREADS[:2] if is_large else _SPREADS:
            noise = {x.name: spread * _noise(random, x) for x in ending.inputs}
            yield backend.run(noise)["output"][0]
            yield backend.run({name: -array for name, array in noise.items()})["output"][0]


def _is_trained_layer(op: Op) -> bool:
    """Whether an op has learnt weights. One that only selects or averages has whole or non-negative weights."""
    if not isinstance(op, Conv | ConvTranspose | Linear):
        return False
    if (op.bias is None or not op.bias.any()) and op.weight.min() >= 0:
        return False
    return any((row != row.round()).any() for array in op.parameters for row in array)


def _noise(random: np.random.Generator, value: Value) -> Array:
    """A sum of one random vector along each axis. It is quick to make, and still varies after a mean over any axes."""
    noise = np.zeros((), np.float32)
    for length in value.shape:
        noise = noise[..., None] + random.standard_normal(length, np.float32)
    return noise
