"""What a network's graphs, one for each input size, share on a GPU: its weights, one arena and the lanes."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from queue import LifoQueue
from typing import Any

from convserve.engine.cuda.device.lane import Lane
from convserve.engine.cuda.device.runtime import Call, Gpu
from convserve.engine.cuda.launch import Scratch, Spec
from convserve.engine.cuda.planning.plan import Plan
from convserve.engine.graph import Graph, Value


@dataclass(frozen=True)
class Program:
    """A plan bound to the arena, and captured as a CUDA graph."""

    plan: Plan
    address: Callable[[Value | Scratch], int]
    calls: Sequence[Call]
    graph: Any


class Workspace:
    """Lanes take turns in the arena: on the host by the lock `turn`, and on the GPU by the event `arena_free`."""

    def __init__(self, gpu: Gpu, lanes: Sequence[Lane]) -> None:
        self.gpu = gpu
        self.programs: dict[tuple[Graph, Spec], Program] = {}
        self.arena = self._arena_bytes = 0
        self.turn = threading.Lock()
        self.arena_free = gpu.stream.mark()
        self._idle: LifoQueue[Lane] = LifoQueue()
        for lane in lanes:
            self._idle.put(lane)

    @contextmanager
    def lane(self, graph: Graph) -> Iterator[Lane]:
        """Waits for an idle lane, and lends it for a batch of this graph."""
        lane = self._idle.get()
        lane.graph = graph
        try:
            with self.gpu.active():
                yield lane
        finally:
            self._idle.put(lane)

    def add(self, graph: Graph, plans: Sequence[Plan]) -> None:
        """Captures a graph's plans, in an arena that grows to the largest. Nothing may be running in it."""
        new = {(graph, plan.spec): plan for plan in plans}
        size = max(plan.arena_bytes for plan in plans)
        if (
            size > self._arena_bytes
        ):  # CUDA graphs hold addresses, so those captured so far must follow the arena
            previous, self.arena, self._arena_bytes = self.arena, self.gpu.allocate(size), size
            new |= {key: program.plan for key, program in self.programs.items()}
            self.programs = {}
            if previous:
                self.gpu.free(previous)
        for key, plan in new.items():
            self.programs[key] = self._capture(plan)
        self.gpu.stream.finish()

    def close(self) -> None:
        self.programs.clear()
        self._idle = LifoQueue()
        self.gpu.close()

    def _capture(self, plan: Plan) -> Program:
        address = {buffer: self.arena + offset for buffer, offset in plan.offsets.items()}.__getitem__
        calls = [self.gpu.call(launch, address) for launch in plan.launches]
        return Program(plan, address, calls, self.gpu.stream.capture(calls))
