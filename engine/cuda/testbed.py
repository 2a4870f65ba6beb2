"""Runs one candidate on the GPU, on noise: does it spill, is it right, and how long does it take?"""

from collections.abc import Sequence

import numpy as np

from convserve.engine.cuda import layout
from convserve.engine.cuda.arena import ALIGNMENT
from convserve.engine.cuda.launch import Launch, Scratch
from convserve.engine.cuda.plan import Verdict
from convserve.engine.cuda.problems import Problem
from convserve.engine.cuda.runtime import Call, Gpu
from convserve.engine.cuda.source import Kernel
from convserve.engine.graph import Value

COMPARE = Kernel.of("compare")
TOLERANCE = 1e-2
"""Of the largest expected value. Candidates round at the same points, and differ only in the order of sums."""
LAUNCHES_PER_GRAPH = 8
"""Timed together, so that what is measured is what a launch costs inside a graph."""
REPLAYS = 4
"""The fastest counts, since the host may fall behind during any one."""
JURY = 5
"""How many of a node's likeliest kernels vote on its right answer."""


class Testbed:
    """A candidate is right if it agrees with its nodes run one by one, each by a launch that most others confirm."""

    def __init__(self, gpu: Gpu, problems: Sequence[Problem]) -> None:
        self._gpu = gpu
        self._alone = {(p.span[0], p.job): p for p in problems if len(p.span) == 1}
        self._references: dict[Problem, Launch] = {}

        # Each node of a span has a slot for its expected and actual output.
        slot = layout.round_up(max(_size(node.output, p) for p in problems for node in p.span), ALIGNMENT)
        self._expected, self._actual = (
            [gpu.allocate(slot) for _ in range(max(len(p.span) for p in problems))] for _ in range(2)
        )
        scratch = [s.size for p in problems for launch in p.estimates for s in launch.scratch]
        self._scratch = gpu.allocate(max([*scratch, ALIGNMENT]))
        self._maxima = gpu.allocate(8)
        # Two slots of noise: for a span's first input and its others, or for one input in float32.
        noise = np.random.default_rng(0).uniform(-2, 2, 100_003).astype(np.float16)
        self._noise = gpu.put(np.resize(noise, slot).view(np.uint8))
        self._other_noise = self._noise + slot

    def measure(self, problem: Problem, launch: Launch) -> Verdict:
        if self._gpu.spills(launch.kernel):
            return "spills"
        references = [self._reference(self._alone[node, problem.job]) for node in problem.span]
        if references != [launch] and not self._agrees(problem, launch, references):
            return "wrong"
        stream = self._gpu.stream
        graph = stream.capture(self._bind(problem, [launch], self._actual) * LAUNCHES_PER_GRAPH)
        return min(stream.time(graph, REPLAYS)) / LAUNCHES_PER_GRAPH

    def _reference(self, problem: Problem) -> Launch:
        """Without a majority this cannot tell which is right, and the check against the CPU decides."""
        if problem not in self._references:
            kernels = list(dict.fromkeys(launch.kernel for launch in problem.estimates))[:JURY]
            jury = [next(launch for launch in problem.estimates if launch.kernel == k) for k in kernels]
            confirmed = (
                a for a in jury if 2 * sum(a is b or self._agrees(problem, b, [a]) for b in jury) > len(jury)
            )
            self._references[problem] = next(confirmed, jury[0])
        return self._references[problem]

    def _agrees(self, problem: Problem, launch: Launch, references: Sequence[Launch]) -> bool:
        stream = self._gpu.stream
        written = [(i, node.output) for i, node in enumerate(problem.span) if node.output in launch.values]
        for slot, value in written:
            stream.fill(self._actual[slot], 0xFF, _size(value, problem))  # NaN wherever nothing is written
        for call in self._bind(problem, references, self._expected) + self._bind(
            problem, [launch], self._actual
        ):
            stream.run(call)
        return all(self._slots_agree(slot, _size(value, problem)) for slot, value in written)

    def _slots_agree(self, slot: int, size: int) -> bool:
        count, threads = size // layout.CHUNK_BYTES, 256
        params = {
            "expected": self._expected[slot],
            "actual": self._actual[slot],
            "maxima": self._maxima,
            "count": count,
        }
        blocks = min(layout.ceil_div(count, threads), 4 * self._gpu.target.multiprocessors)
        stream = self._gpu.stream
        stream.fill(self._maxima, 0, 8)
        stream.run(self._gpu.call(Launch(COMPARE, params, (blocks,), threads)))
        difference, magnitude = stream.read(self._maxima, 8).view(np.float32)
        return bool(difference <= TOLERANCE * magnitude)

    def _bind(self, problem: Problem, launches: Sequence[Launch], slots: Sequence[int]) -> list[Call]:
        places = {node.output: slot for node, slot in zip(problem.span, slots, strict=False)}
        places[problem.span[0].inputs[0]] = self._noise

        def locate(buffer: Value | Scratch) -> int:
            return self._scratch if isinstance(buffer, Scratch) else places.get(buffer, self._other_noise)

        return [self._gpu.call(launch, locate) for launch in launches]


def _size(value: Value, problem: Problem) -> int:
    return problem.job.batch_size * layout.image_bytes(value.shape)
