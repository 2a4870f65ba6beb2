"""The CPU backend, on onnxruntime. It shares no pass with the GPU backend, so it can check that independently."""

import json
import tempfile
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from math import prod
from pathlib import Path
from weakref import WeakSet

import numpy as np

from convserve.engine.backend import Backend, Step, batch_size_at
from convserve.engine.cores import available_cores
from convserve.engine.cpu.any_size import SharedSession
from convserve.engine.cpu.onnx_export import export, input_name, result_name, source_node
from convserve.engine.cpu.passes import optimize
from convserve.engine.cpu.session import Session
from convserve.engine.errors import InputError
from convserve.engine.forking import ForkSafeLock
from convserve.engine.graph import Graph, Node
from convserve.engine.ops import Array, DynamicQuantize
from convserve.engine.pictures import Normalization, Picture
from convserve.engine.sharing import unshared_bytes

MOST_BATCHED_SCORES = 2**24
"""onnxruntime stores an attention's scores for the whole batch. Samples that have more than this run one at a time."""
_CACHE_BYTES_PER_CORE = 4 << 20


class CpuBackend(Backend):
    device = "cpu"
    lanes = 1  # one run already uses every core

    def __init__(
        self,
        graph: Graph,
        normalization: Normalization | None,
        max_batch_size: int,
        first: "CpuBackend | None" = None,
        opens: bool = True,
    ) -> None:
        """`first` is the backend for the same network's first input size. `opens` is for `at_sizes`."""
        self.max_batch_size = max_batch_size
        self._graph = graph
        self._normalization = normalization
        self._first = first
        self._sessions: WeakSet[SharedSession] = first._sessions if first else WeakSet()
        """Those of all the network's open sizes. There is only one, unless the nodes depend on the size."""
        model = export(optimize(graph))
        session = next((each for each in self._sessions if each.can_run(model)), None) or SharedSession(model)
        self._sessions.add(session)
        self._constants = session.add(model) if first else {}
        self._session: SharedSession | None = session
        if opens:
            session.open()
        # onnxruntime quantises dynamically over the whole batch, and a sample must not depend on the others.
        is_dynamic = any(isinstance(node.op, DynamicQuantize) for node in graph.nodes)
        is_large = graph.attention_scores > MOST_BATCHED_SCORES
        self._one_at_a_time = is_dynamic or is_large
        self._largest_value = max(prod(x.shape) for x in (*graph.inputs, *graph.producers))
        self._bytes_per_run = max(_CACHE_BYTES_PER_CORE * available_cores(), session.weight_bytes)
        self._tracing = ForkSafeLock()

    @classmethod
    def at_sizes(
        cls, graphs: Sequence[Graph], normalization: Normalization | None, max_batch_size: int
    ) -> list["CpuBackend"]:
        """A backend for each input size of one network. They share a session if they differ only in constants."""
        first = cls(graphs[0], normalization, max_batch_size, opens=False)
        others = [cls(graph, normalization, max_batch_size, first, opens=False) for graph in graphs[1:]]
        for session in first._sessions:
            session.open()
        return [first, *others]

    def at_size(self, graph: Graph) -> "CpuBackend":
        batch_size = batch_size_at(graph, self._graph, self.max_batch_size)
        return CpuBackend(graph, self._normalization, batch_size, first=self)

    @cached_property
    def own_bytes(self) -> int:
        if not (self._first and self._session):
            return 0
        session = 0 if self._session is self._first._session else self.session_bytes
        constants = sum(array.nbytes for array in self._constants.values())
        return session + max(constants, unshared_bytes(self._graph, self._first._graph))

    @property
    def session_bytes(self) -> int:
        """About what onnxruntime holds for this graph alone: its weights, and room for a few float32 activations."""
        largest = max(self._graph.attention_scores, *(prod(x.shape) for x in self._graph.values.values()))
        return self._session.weight_bytes + 16 * largest if self._session else 0

    def warm_up(self) -> None:
        """Runs once, so that the first request doesn't wait for onnxruntime to allocate its memory."""
        self.run({value.name: np.zeros(value.shape, np.float32) for value in self._graph.inputs})

    def run_pictures(
        self,
        pictures: Sequence[Picture],
        extras: Collection[str] = (),
        outputs: Collection[str] | None = None,
    ) -> dict[str, Array]:
        return self._run(
            [self._normalize(pictures)], [*(self._graph.outputs if outputs is None else outputs), *extras]
        )

    def run(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        return self._run([inputs[value.name] for value in self._graph.inputs], list(self._graph.outputs))

    def trace(self, picture: Picture) -> list[Step]:
        """Times each layer in a session without fusions, so that every layer appears.

        A quantised model is fused all the same, or its layers would run in float. Each trace opens a session of its
        own, because a session can be profiled only once.
        """
        is_quantized = any(self._graph.declared_type(node) == "int8" for node in self._graph.nodes)
        feeds = _feeds([self._normalize([picture])])
        with self._tracing, tempfile.TemporaryDirectory() as folder:
            session = Session(export(self._graph), profile=Path(folder, "profile"), fuse=is_quantized)
            session.run(None, feeds)  # a warm-up
            session.run(None, feeds)
            events = json.loads(session.end_profiling().read_bytes())

        latest = {event["name"]: event["dur"] for event in events}  # the second run overwrites the warm-up
        durations: defaultdict[int, float] = defaultdict(float)
        for name, microseconds in latest.items():
            if name.endswith("_kernel_time") and (index := source_node(name)) is not None:
                durations[index] += microseconds / 1000
        # Steps are laid end to end in the graph's order: the gaps between them are the profiler's own work.
        steps, clock = [], 0.0
        for index, node in enumerate(self._graph.nodes):
            steps.append(_step(self._graph, node, clock, durations[index]))
            clock += durations[index]
        return steps

    def close(self) -> None:
        self._session = None

    def _normalize(self, pictures: Sequence[Picture]) -> Array:
        if self._normalization is None:
            raise InputError("this model has no preprocessing, so it takes tensors but no images")
        return self._normalization.apply(np.stack([picture.pixels for picture in pictures]))

    def _run(self, inputs: Sequence[Array], results: Sequence[str]) -> dict[str, Array]:
        assert self._session, "no run may follow `close`"
        names, count = [result_name(name) for name in results], self._runs_for(len(inputs[0]), results)
        if count == 1:
            return dict(zip(results, self._session.run(names, _feeds(inputs), self._constants), strict=True))
        parts = zip(*(np.array_split(x, count) for x in inputs), strict=True)
        runs = [self._session.run(names, _feeds(part), self._constants) for part in parts]
        return dict(zip(results, map(np.concatenate, zip(*runs, strict=True)), strict=True))

    def _runs_for(self, rows: int, results: Sequence[str]) -> int:
        """How many runs a batch is split into, so that each layer's input is still in the processor's cache.

        Every run reads all the weights, so a network whose weights are larger than its activations is split less.
        Large results are not worth splitting for, since joining their parts costs more than the cache saves.
        """
        if rows < 2 or self._graph.mixes_samples:
            return 1
        if self._one_at_a_time:
            return rows
        if sum(prod(self._graph.results[name].shape) for name in results) > self._largest_value / 8:
            return 1
        return max(min(4 * rows * self._largest_value // self._bytes_per_run, rows), 1)


def _feeds(inputs: Sequence[Array]) -> dict[str, Array]:
    return {input_name(index): np.ascontiguousarray(array, np.float32) for index, array in enumerate(inputs)}


def _step(graph: Graph, node: Node, start_ms: float, ms: float) -> Step:
    activations = sum(prod(value.shape) for value in {*node.inputs, node.output})
    weights = sum(array.size for array in (*node.op.parameters, *node.op.statistics))
    return Step(
        layers=list(node.layers),
        input_shapes=list(node.input_shapes),
        output_shapes=[node.output.shape],
        start_ms=start_ms,
        ms=ms,
        macs=node.macs,
        bytes=4 * (activations + weights),
        compute_type=graph.declared_type(node),
    )
