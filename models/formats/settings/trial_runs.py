"""Runs a model on the CPU while it loads, to learn from its values what its files don't say."""

from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import replace
from math import prod
from time import monotonic

import numpy as np

from convserve.engine import deadline
from convserve.engine.backend import Backend
from convserve.engine.cpu.cut_backend import CutBackend, open_on_cpu
from convserve.engine.cut import OPEN, HostOutput
from convserve.engine.errors import InputError, ModelError
from convserve.engine.graph import Graph, Value
from convserve.engine.ops import Array, Conv, ConvTranspose, Linear, Op, Quantize, Reshape

ROUNDING = 1e-3
"""How far a probability, or a sum of them, may be off: enough for constants that were stored in fp16."""
_SPREADS = (3.0, 1000.0, 0.3, 30.0, 1.0, 100.0, 0.001, 10.0)
"""The standard deviations of the values that `outputs_of_ending` tries. The large ones saturate any sigmoid."""
_LARGE = 2**20
"""An ending with a tensor larger than this tries only the first two spreads, since it has many samples anyway."""
_LOOP_SECONDS = 10
"""How long a run may stay in a model that has a loop."""


def outputs_for_noise(graph: Graph) -> dict[str, Array]:
    """The outputs, without the batch axis, for one image of uniform noise, which has no object in it."""
    random = np.random.default_rng(0)
    with closing(open_on_cpu(graph, None, 1)) as backend:
        try:
            return _run(backend, {x.name: random.random(x.shape, np.float32) for x in graph.inputs})
        except (InputError, TimeoutError) as error:
            raise ModelError(f"it fails on an image of noise: {error}") from None


def _run(backend: Backend, inputs: Mapping[str, Array]) -> dict[str, Array]:
    """The outputs for one sample, without the batch axis."""
    with deadline.at(monotonic() + _LOOP_SECONDS):
        outputs = backend.run_samples(inputs) if isinstance(backend, CutBackend) else backend.run(inputs)
    return {name: array[0] for name, array in outputs.items()}


def ending_of(graph: Graph, output: Value) -> Graph:
    """The subgraph from the last trained layers to `output`. It has no nodes if such a layer produces `output`.

    For one of the host's outputs, it is the host's whole part.
    """
    if (last := graph.producers.get(output)) and isinstance(last.op, HostOutput):
        takes_one_image = [len(x.shape) for x in graph.inputs] == [4] and OPEN not in (
            *graph.inputs[0].shape,
            *output.shape,
        )
        return (
            Graph(last.inputs, (last,), {"output": output})
            if takes_one_image
            else Graph((output,), (), {"output": output})
        )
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
    # The host's part of a model may fail on values that its earlier layers never give.
    with closing(open_on_cpu(ending, None, 1)) as backend, suppress(InputError, TimeoutError):
        for spread in _SPREADS[:2] if is_large else _SPREADS:
            noise = {x.name: spread * _noise(random, x) for x in ending.inputs}
            yield _run(backend, noise)["output"]
            yield _run(backend, {name: -array for name, array in noise.items()})["output"]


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
