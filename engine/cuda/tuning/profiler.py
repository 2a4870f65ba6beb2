"""Runs one candidate launch on random inputs, to find whether it spills, whether it is correct, and its time."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, islice

import numpy as np

from convserve.engine.cuda import layout
from convserve.engine.cuda.device.runtime import BoundLaunch, Gpu, OutOfMemoryError
from convserve.engine.cuda.launch import Launch, Scratch
from convserve.engine.cuda.ops import Ingest
from convserve.engine.cuda.planning.arena import ALIGNMENT
from convserve.engine.cuda.planning.plan import Verdict
from convserve.engine.cuda.planning.problems import Problem
from convserve.engine.cuda.source import Kernel
from convserve.engine.errors import ModelError
from convserve.engine.graph import Node, Value
from convserve.engine.ops import Quantize

TOLERANCE = 1e-2
"""The error allowed, as a share of the largest expected value. Candidates differ only in the order of sums."""
LAUNCHES_PER_GRAPH = 8
"""Copies of a launch that are timed together, to measure what one costs inside a CUDA graph."""
REPLAYS = 4
"""Times that the graph is replayed. The fastest counts, since the host may fall behind during any one."""
VOTERS = 5
"""How many kernels vote on a node's correct output. They are the cheapest of those that need no timing."""
KEPT_WEIGHT_BYTES = 128 << 20
"""Weights stay on the GPU for later candidates, up to this many bytes or three times the largest launch's."""


class LaunchProfiler:
    """Verifies and times candidate launches.

    A candidate is correct if it agrees with its nodes run one by one, each by a reference kernel that a majority of
    kernels agree with. It needs a `Gpu` handle to itself, because it frees all of that handle's memory at times.
    """

    def __init__(self, gpu: Gpu, problems: Sequence[Problem]) -> None:
        self._gpu = gpu
        self._alone = {(p.span[0], p.spec): p for p in problems if len(p.span) == 1}
        self._references: dict[Problem, Launch] = {}
        self._noise = np.random.default_rng(0).uniform(-2, 2, 100_003).astype(np.float16).view(np.uint8)
        self._workspace = self._workspace_bytes = 0
        self._kept_bytes = KEPT_WEIGHT_BYTES

    def kernels(self, problem: Problem, launch: Launch) -> Iterator[Kernel]:
        """The kernels that `measure` will need for this candidate, in the order in which it needs them."""
        yield launch.kernel
        for node in problem.span:
            yield from (voter.kernel for voter in _voters(self._alone[node, problem.spec])[:VOTERS])
        yield from (compare_kernel(node.output) for node in problem.span)

    def measure(self, problem: Problem, launch: Launch) -> Verdict | None:
        """The candidate's verdict, or None if the GPU has too little memory to try it just now."""
        gpu = self._gpu
        try:
            with gpu.active():
                if not gpu.can_run(launch):
                    return "fails"
                if gpu.spills(launch.kernel):
                    return "spills"
                references = [self._reference(self._alone[node, problem.spec]) for node in problem.span]
                if not (call := self._verified(problem, launch, references)):
                    self._workspace_bytes = 0  # start afresh: it may have damaged weights or counters
                    return "wrong"
                graph = gpu.stream.capture([call] * LAUNCHES_PER_GRAPH)
                return min(gpu.stream.time(graph, REPLAYS)) / LAUNCHES_PER_GRAPH
        except OutOfMemoryError:
            self._workspace_bytes = 0
            gpu.warn_once(
                f"too little GPU memory to time some candidates for a batch of {problem.spec.batch_size}; "
                "the next start tries again"
            )
            return None
        except ModelError as error:
            gpu.warn_once(f"dropped a candidate, {launch.kernel}: {error}")
            return "fails"

    def _reference(self, problem: Problem) -> Launch:
        """A launch of one node whose output most voters confirm, or else the first. The CPU check has the last word."""
        if problem not in self._references:
            if not (voters := list(islice(filter(self._gpu.can_run, _voters(problem)), VOTERS))):
                raise ModelError(f"no reference kernel can run {problem.layers} to verify it")

            def confirmed(a: Launch) -> bool:
                return 2 * sum(a is b or bool(self._verified(problem, b, [a])) for b in voters) > len(voters)

            self._references[problem] = next(filter(confirmed, voters), voters[0])
        return self._references[problem]

    def _verified(self, problem: Problem, launch: Launch, references: Sequence[Launch]) -> BoundLaunch | None:
        """Runs the launch and the references on random inputs. Returns it bound if the outputs agree, or else None."""
        gpu, made = self._gpu, [node.output for node in problem.span]
        inputs = [value for node in problem.span for value in node.inputs if value not in made]
        written = [value for value in made if value in launch.values]
        scratch_bytes = max((s.size for each in (launch, *references) for s in each.scratch), default=0)
        sizes = [_size(value, problem) for value in inputs + made + written]
        *places, scratch, maxima = self._place([*sizes, scratch_bytes, 8])
        expected = dict(zip(inputs + made, places, strict=False))
        actual = expected | dict(zip(written, places[-len(written) :], strict=True))

        def bind(launch: Launch, values: dict[Value, int]) -> BoundLaunch:
            return gpu.call(launch, lambda buffer: scratch if isinstance(buffer, Scratch) else values[buffer])

        calls = [*(bind(reference, expected) for reference in references), bind(launch, actual)]
        self._kept_bytes = max(self._kept_bytes, 3 * gpu.constant_bytes(launch.constants))
        self._fill_with_noise(places[0], places[len(inputs)] - places[0])
        for value in written:  # NaN wherever nothing is written, as between a view's pixels
            for address in expected[value], actual[value]:
                gpu.stream.fill(address, 0xFF, _size(value, problem))
        for call in calls:
            gpu.stream.run(call)
        right = all(
            self._agree(node, expected[y], actual[y], _size(y, problem), maxima)
            for node in problem.span
            if (y := node.output) in written
        )
        return calls[-1] if right else None

    def _place(self, sizes: Sequence[int]) -> list[int]:
        """Addresses for buffers of these sizes, end to end in the workspace, which every trial reuses."""
        *offsets, size = accumulate((layout.round_up(size, ALIGNMENT) for size in sizes), initial=0)
        weight_bytes = self._gpu.allocated_bytes - self._workspace_bytes
        if size > self._workspace_bytes or weight_bytes > self._kept_bytes:
            self._gpu.free_all()
            self._workspace, self._workspace_bytes = self._gpu.allocate(size), size
        return [self._workspace + offset for offset in offsets]

    def _fill_with_noise(self, address: int, size: int) -> None:
        done = min(self._noise.size, size)
        self._gpu.stream.upload(address, self._noise[:done])
        while done < size:
            self._gpu.stream.copy(address + done, address, min(done, size - done))
            done *= 2

    def _agree(self, node: Node, expected: int, actual: int, size: int, maxima: int) -> bool:
        value = node.output
        count, threads = size // layout.chunk_bytes(value), 256
        params = {"expected": expected, "actual": actual, "maxima": maxima, "count": count}
        blocks = min(layout.ceil_div(count, threads), 4 * self._gpu.target.multiprocessors)
        stream = self._gpu.stream
        stream.fill(maxima, 0, 8)
        stream.run(self._gpu.call(Launch(compare_kernel(value), params, (blocks,), threads)))
        difference, magnitude = stream.read(maxima, 8).view(np.float32)
        return bool(difference <= TOLERANCE * magnitude + _rounding_allowance(node))


def _rounding_allowance(node: Node) -> float:
    """How far two correct outputs can differ, in stored units, if every quantisation rounds the other way."""
    steps = (*getattr(node.op, "epilogue", ()), getattr(node.op, "shortcut_rounding", None))
    allowance = sum(step.scale for step in steps if isinstance(step, Quantize))
    stored = node.output.quantization
    return max(allowance / stored.scale, 1) if stored else allowance


def compare_kernel(value: Value) -> Kernel:
    return Kernel.of("compare", Element=layout.element(value))


def _voters(problem: Problem) -> list[Launch]:
    """For each kernel that may run untimed, its launch that the cost model expects to be fastest."""
    voters: dict[Kernel, Launch] = {}
    for launch in problem.established:
        voters.setdefault(launch.kernel, launch)
    return list(voters.values())


def _size(value: Value, problem: Problem) -> int:
    """The bytes to allocate for a value. A view gets memory of its own, as large as its buffer."""
    spec, first = problem.spec, problem.span[0]
    from_host = isinstance(first.op, Ingest) and value in first.inputs
    return spec.batch_size * (
        spec.input_bytes(value) if from_host else layout.image_bytes(value.buffer or value)
    )
