"""Runs a graph on a GPU: one arena, and a CUDA graph for each batch bucket and kind of input."""

import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from queue import LifoQueue
from typing import Any

from PIL import Image

from convserve.engine.backend import Backend, Options, Step
from convserve.engine.cuda import layout
from convserve.engine.cuda.kernels import resample
from convserve.engine.cuda.lane import Lane, Staged, can_stage
from convserve.engine.cuda.launch import Job, Scratch
from convserve.engine.cuda.passes import fuse
from convserve.engine.cuda.plan import Plan
from convserve.engine.cuda.planner import Planner
from convserve.engine.cuda.report import PlanReport, configuration, report
from convserve.engine.cuda.runtime import Call, Gpu
from convserve.engine.graph import Graph, Value
from convserve.engine.ops import Array
from convserve.engine.pictures import Crop, Normalization, Picture

Batch = Sequence[Picture] | Mapping[str, Array]


@dataclass(frozen=True)
class _Program:
    plan: Plan
    address: Callable[[Value | Scratch], int]
    calls: Sequence[Call]
    graph: Any


class CudaBackend(Backend):
    lanes = 2

    def __init__(self, graph: Graph, normalization: Normalization | None, gpu: Gpu, options: Options) -> None:
        self.device, self.max_batch_size = f"cuda:{gpu.index}", options.max_batch_size
        self._graph, self._normalization, self._gpu, self._tune = (
            fuse(graph),
            normalization,
            gpu,
            options.tune,
        )
        self._planner = Planner(self._graph, gpu)
        self._programs: dict[Job, _Program] = {}
        self._arena = self._arena_bytes = 0
        self._last_source = normalization
        self._idle: LifoQueue[Lane] = LifoQueue()
        # Lanes take turns in the arena: on the host by this lock, and on the GPU by this event.
        self._turn = threading.Lock()
        with gpu.active():
            self._arena_free = gpu.stream.mark()
            if options.buckets == "all":
                buckets = sorted({self._bucket(count) for count in range(1, self.max_batch_size + 1)})
                sources = dict.fromkeys([normalization, None])
                self._build([Job(gpu.target, size, source) for source in sources for size in buckets])
            for _ in range(self.lanes):
                self._idle.put(
                    Lane(gpu, self._graph, self.max_batch_size, pictures=normalization is not None)
                )
            if normalization:
                gpu.function(resample.kernel(len(normalization.mean)))

    def prepare(self, image: Image.Image, crop: Crop) -> Picture:
        if can_stage(crop, image.height, image.width, len(image.getbands())):
            return Picture.of(image, crop)
        return Picture.of(crop.apply(image))

    def run(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        return self.results(inputs, self._graph.outputs)

    def run_pictures(self, pictures: Sequence[Picture], extras: Collection[str] = ()) -> dict[str, Array]:
        return self.results(pictures, [*self._graph.outputs, *extras])

    def results(self, batch: Batch, names: Collection[str]) -> dict[str, Array]:
        values = {name: self._graph.results[name] for name in names}
        with self._lane() as lane:
            with self._loaded(lane, batch) as program:
                lane.stream.replay(program.graph)
                fetched = {
                    name: lane.fetch(name, program.address(v), _count(batch)) for name, v in values.items()
                }
            lane.stream.finish()
            return {name: layout.from_storage(data, values[name].shape) for name, data in fetched.items()}

    def trace(self, picture: Picture) -> list[Step]:
        with self._lane() as lane, self._loaded(lane, [picture]) as program:
            lane.stream.replay(program.graph)  # keeps the GPU busy while the host queues the steps
            marks = [lane.stream.mark(timed=True)]
            for call in program.calls:
                lane.stream.run(call)
                marks.append(lane.stream.mark(timed=True))
            times = [(start.ms_since(marks[0]), end.ms_since(start)) for start, end in pairwise(marks)]
        steps = []
        for (problem, launch), (start_ms, ms) in zip(program.plan.choices, times, strict=True):
            made = [node.output for node in problem.span]
            step = Step(
                layers=problem.layers,
                input_shapes=[value.shape for value in launch.values if value not in made],
                output_shapes=[value.shape for value in made if value in launch.values],
                start_ms=start_ms,
                ms=ms,
                macs=sum(node.macs for node in problem.span),
                bytes=launch.activation_bytes(1) + self._gpu.constant_bytes(launch),
                kernel=launch.kernel.name,
                config=configuration(launch),
            )
            steps.append(step)
        return steps

    def activations(self, batch: Batch) -> dict[Value, Array]:
        """Every value that a run stores, in order."""
        stored = {}
        with self._lane() as lane, self._loaded(lane, batch) as program:
            for (problem, launch), call in zip(program.plan.choices, program.calls, strict=True):
                lane.stream.run(call)
                for value in (node.output for node in problem.span if node.output in launch.values):
                    data = lane.stream.read(
                        program.address(value), _count(batch) * layout.image_bytes(value.shape)
                    )
                    stored[value] = layout.from_storage(data, value.shape)
        return stored

    def time_batch(self, batch_size: int, repeats: int) -> list[float]:
        with self._gpu.active(), self._turn:
            program = self._program(self._last_source, batch_size)
            self._arena_free.wait()
            return self._gpu.stream.time(program.graph, repeats)

    def plan(self, batch_size: int) -> PlanReport:
        size = self._bucket(batch_size) if batch_size <= self.max_batch_size else batch_size
        job = Job(self._gpu.target, size, self._normalization)
        program = self._programs.get(job)
        return report(program.plan if program else self._planner.plans([job], may_tune=False)[0])

    @property
    def device_bytes(self) -> int:
        return self._gpu.allocated_bytes

    def close(self) -> None:
        self._programs.clear()
        self._idle = LifoQueue()
        self._gpu.close()

    def _bucket(self, count: int) -> int:
        """Powers of two, and the largest batch. A bucket's spare samples compute on stale data, unread."""
        return min(1 << (count - 1).bit_length(), self.max_batch_size)

    @contextmanager
    def _lane(self) -> Iterator[Lane]:
        lane = self._idle.get()
        try:
            with self._gpu.active():
                yield lane
        finally:
            self._idle.put(lane)

    @contextmanager
    def _loaded(self, lane: Lane, batch: Batch) -> Iterator[_Program]:
        """Stages the batch, then holds the arena, with the batch in it, for what the block queues on the lane."""
        staged: Staged
        if isinstance(batch, Mapping):
            source, staged = None, lane.stage_tensors(batch)
        else:
            source, staged = self._normalization, lane.stage_pictures(batch)
        with self._turn:
            program, self._last_source = self._program(source, _count(batch)), source
            lane.stream.wait_for(self._arena_free)
            for value, address in staged.items():
                size = _count(batch) * program.plan.job.input_bytes(value)
                lane.stream.copy(program.address(value), address, size)
            try:
                yield program
            finally:
                self._arena_free = lane.stream.mark()

    def _program(self, source: Normalization | None, count: int) -> _Program:
        job = Job(self._gpu.target, self._bucket(count), source)
        if job not in self._programs:
            self._arena_free.wait()
            self._build([job])
        return self._programs[job]

    def _build(self, jobs: Sequence[Job]) -> None:
        gpu = self._gpu
        plans = self._planner.plans(jobs, self._tune)
        size = max(plan.arena_bytes for plan in plans)
        if size > self._arena_bytes:  # graphs hold addresses, so those captured so far must follow the arena
            previous, self._arena, self._arena_bytes = self._arena, gpu.allocate(size), size
            plans += [program.plan for program in self._programs.values()]
            self._programs = {}
            if previous:
                gpu.free(previous)
        with gpu.compiling(launch.kernel for plan in plans for launch in plan.launches):
            for plan in plans:
                self._programs[plan.job] = self._capture(plan)
        gpu.stream.finish()

    def _capture(self, plan: Plan) -> _Program:
        address = {buffer: self._arena + offset for buffer, offset in plan.offsets.items()}.__getitem__
        calls = [self._gpu.call(launch, address) for launch in plan.launches]
        return _Program(plan, address, calls, self._gpu.stream.capture(calls))


def _count(batch: Batch) -> int:
    return len(next(iter(batch.values())) if isinstance(batch, Mapping) else batch)
