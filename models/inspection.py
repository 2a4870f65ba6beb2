"""Computes a model's inner activations and gradients, with graphs that are built on first use."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache, partial

import numpy as np

from convserve.engine import devices
from convserve.engine.backend import Backend
from convserve.engine.cuda.checking.overflow import likely_cause
from convserve.engine.cut import host_part
from convserve.engine.errors import InputError
from convserve.engine.forking import ForkSafeLock
from convserve.engine.gradients.backward import Target, differentiate, find_target
from convserve.engine.gradients.scaling import Tensors, run_scaled
from convserve.engine.graph import Graph, Node
from convserve.engine.ops import Array, Shape
from convserve.engine.pictures import Picture
from convserve.models.checkpoint import Checkpoint
from convserve.models.size_cache import bounded_at, refusing_size
from convserve.models.tasks.explanation import ExplainOptions, RawMap, logits_of, mapped_layer
from convserve.models.tasks.task import OutputError

KEPT_BACKENDS = 4
"""How many backends stay open. Each has its own copy of the weights."""
LARGEST_BATCH = 8
"""Smaller than a prediction's, because a backward pass keeps nearly every layer's output in memory."""


class Inspector:
    """Opens backends of its own, so that predictions keep their plans and memory. It runs one call at a time."""

    def __init__(self, name: str, checkpoint: Checkpoint, options: devices.Options) -> None:
        self._name, self._checkpoint = name, checkpoint
        size = min(options.max_batch_size, LARGEST_BATCH)
        self._options = replace(
            options, max_batch_size=size, tune=False, check_each_launch=True, buckets="on demand"
        )
        self._on_cpu = replace(self._options, device="cpu", precision="fp32")
        if options.device == "cpu":
            self._options = self._on_cpu
        # A GPU's kernels for gradients have only fp16, so the CPU takes a model that has layers in fp32.
        in_fp16 = options.device != "cpu" and not options.fp32_layers
        self._backward_options = replace(self._options, precision="fp16") if in_fp16 else self._on_cpu
        self._open: dict[Hashable, tuple[Graph, Backend]] = {}
        self._turn = ForkSafeLock()
        self._at_size = lru_cache(KEPT_BACKENDS)(
            partial(bounded_at, checkpoint)
        )  # the same graph again finds its open backend

    def graph_at(self, size: Shape) -> Graph:
        """The checkpoint's graph for an input of this height and width."""
        if size == self._checkpoint.size:
            return self._checkpoint.graph
        with refusing_size(self._name, size):
            return self._at_size(size).graph

    def activations(self, graph: Graph, inputs: Tensors, layers: Sequence[str]) -> dict[str, Array]:
        values = {name: graph.find(name) for name in _names(layers, "layers")}
        if host_part(graph.ending_at(values)):
            raise InputError(f"{self._name} has activations only for the layers before its cut")
        key = graph, frozenset(values.items())
        with self._backend(key, lambda: graph.ending_at(values), self._options) as (_, backend):
            return self._in_batches(backend.run, inputs)

    def picture_activations(self, picture: Picture, layers: Sequence[str]) -> dict[str, Array]:
        found = self.activations(*self._as_tensor(picture), layers)
        return {name: self.finite(f"output of {name}", rows[0]) for name, rows in found.items()}

    def gradients(
        self, graph: Graph, inputs: Tensors, seeds: Tensors, wrt: Sequence[str]
    ) -> dict[str, Array]:
        """`seeds` are the gradients of any of the graph's outputs. A filter's gradient is summed over the samples."""
        targets = {name: find_target(graph, name) for name in _names(wrt, "wrt")}
        seeded = graph.ending_at({name: graph.outputs[name] for name in seeds})
        gradients = self._backward(seeded, inputs, list(seeds.values()), targets)
        for name, target in targets.items():
            if isinstance(target, Node):
                gradients[name] = gradients[name].sum(0, np.float64).astype(np.float32)[:, None]
        return {name: self.finite(f"gradient for {name}", x) for name, x in gradients.items()}

    def explain(self, picture: Picture, output: str, question: ExplainOptions, index: int) -> RawMap:
        """The Grad-CAM or saliency map for the class `index`."""
        graph, inputs = self._as_tensor(picture)
        self.require_gradients(graph)
        layer, logits = mapped_layer(graph, output, question), logits_of(graph, output)
        seed = np.zeros(logits.shape, np.float32)
        seed.flat[index] = 1
        mapped = f"{layer.name}:output"
        scored = graph.ending_at({output: logits}, {mapped: layer})
        found = self._backward(scored, inputs, [seed], {layer.name: layer})
        result = RawMap.of(question.method, index, layer.name, found[mapped][0], found[layer.name][0])
        self.finite("map", result.values)
        return result

    def require_gradients(self, graph: Graph) -> None:
        if part := host_part(graph):
            layer, reason = part.cause
            raise InputError(
                f"{self._name} has no gradients, since onnxruntime runs it from {layer} on ({reason})"
            )

    def finite(self, what: str, array: Array) -> Array:
        """Returns the array, or raises OutputError if it has NaN or infinity."""
        if np.isfinite(array).all():
            return array
        cause = likely_cause(self._options.precision, array)
        raise OutputError(f"{self._name} gave a non-finite {what} (NaN or infinity){cause}")

    @property
    def device_bytes(self) -> int:
        """The GPU memory of the open backends. It does not wait for a running call."""
        return sum(backend.device_bytes for _, backend in list(self._open.values()))

    def close(self) -> None:
        with self._turn:
            while self._open:
                self._open.popitem()[1][1].close()

    def _as_tensor(self, picture: Picture) -> tuple[Graph, Tensors]:
        """The checkpoint's graph at a cropped picture's size, and the picture as that graph's input."""
        checkpoint = self._checkpoint
        assert checkpoint.preprocessing, "only a model that takes photos has made a picture"
        graph = self.graph_at(picture.input_size)
        return graph, {
            graph.inputs[0].name: checkpoint.preprocessing.normalization.apply(picture.pixels[None])
        }

    def _backward(
        self, graph: Graph, inputs: Tensors, seeds: Sequence[Array], wrt: Mapping[str, Target]
    ) -> dict[str, Array]:
        """The gradients for each sample, and the graph's extras.

        If a GPU overflows, the CPU computes them again, unless the user asked for fp16.
        """

        def run(options: devices.Options) -> dict[str, Array]:
            key = tuple(graph.results.items()), frozenset(wrt.items())
            with self._backend(key, lambda: differentiate(graph, wrt), options) as (backward, backend):
                named = dict(zip((x.name for x in backward.inputs[len(graph.inputs) :]), seeds, strict=True))
                if backend.precision == "fp32":
                    return self._in_batches(backend.run, {**inputs, **named})
                return self._in_batches(lambda x: run_scaled(backend.run, x, named, wrt), {**inputs, **named})

        found = run(self._backward_options)
        may_rerun = self._backward_options.precision == "fp16" and self._options.precision != "fp16"
        if may_rerun and not all(np.isfinite(array).all() for array in found.values()):
            return run(self._on_cpu)
        return found

    def _in_batches(self, run: Callable[[Tensors], Tensors], inputs: Tensors) -> dict[str, Array]:
        count, step = len(next(iter(inputs.values()))), self._options.max_batch_size
        parts = [run({name: x[at : at + step] for name, x in inputs.items()}) for at in range(0, count, step)]
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    @contextmanager
    def _backend(
        self, key: Hashable, build: Callable[[], Graph], options: devices.Options
    ) -> Iterator[tuple[Graph, Backend]]:
        """Holds the lock, and yields the graph for `key` with its backend, which may displace the oldest."""
        key = key, options
        with self._turn:
            if key not in self._open:
                graph = build()
                if len(self._open) == KEPT_BACKENDS:
                    self._open.pop(next(iter(self._open)))[1].close()
                self._open[key] = graph, devices.open_backend(graph, None, options)
            self._open[key] = self._open.pop(key)  # the latest is last
            yield self._open[key]


def _names(names: Sequence[str], what: str) -> Sequence[str]:
    if not names:
        raise InputError(f"{what} names nothing")
    return [names] if isinstance(names, str) else names
