"""What a network's graphs, one for each input size, share on a GPU: its weights, one arena and the lanes."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from queue import LifoQueue
from typing import Any

from convserve.engine.cuda.device.lane import Lane
from convserve.engine.cuda.device.runtime import BoundLaunch, Gpu
from convserve.engine.cuda.launch import Launch, Scratch, Spec
from convserve.engine.cuda.planning.plan import Plan
from convserve.engine.forking import never_free_in_forks
from convserve.engine.graph import Graph, Value

REPLAYS = 5


@dataclass(frozen=True)
class CapturedPlan:
    """A plan bound to the arena, and captured as a CUDA graph."""

    plan: Plan
    arena: int
    calls: Sequence[Sequence[BoundLaunch]]
    """The launches for each slice of the batch."""
    graph: Any

    def address(self, buffer: Value | Scratch) -> int:
        return self.arena + self.plan.offset(buffer)


class Workspace:
    """One lane uses the arena at a time. `arena_lock` orders the lanes on the host, and `arena_free` on the GPU."""

    def __init__(self, gpu: Gpu, lanes: Sequence[Lane]) -> None:
        self.gpu = gpu
        self.captured_plans: dict[tuple[Graph, Spec], CapturedPlan] = {}
        self.arena = self._arena_bytes = 0
        self.arena_lock = threading.Lock()
        self.arena_free = gpu.stream.mark()
        self._idle: LifoQueue[Lane] = LifoQueue()
        for lane in lanes:
            self._idle.put(lane)
        never_free_in_forks(self)

    @contextmanager
    def lane(self, graph: Graph) -> Iterator[Lane]:
        """Waits for an idle lane, and lends it for a batch of this graph."""
        # Select the device first: that raises in a forked child, which could otherwise wait for a lane for ever.
        with self.gpu.active():
            lane = self._idle.get()
            lane.graph = graph
            try:
                yield lane
            finally:
                self._idle.put(lane)

    def add(self, graph: Graph, plans: Sequence[Plan]) -> None:
        """Captures a graph's plans, in an arena that grows to the largest. Nothing may be running in it."""
        new = {(graph, plan.whole): plan for plan in plans}
        size = max(plan.arena_bytes for plan in plans)
        # CUDA graphs hold addresses, so a new arena means capturing the earlier plans again.
        if size > self._arena_bytes:
            previous, self.arena, self._arena_bytes = self.arena, self.gpu.allocate(size), size
            new = {key: captured.plan for key, captured in self.captured_plans.items()} | new
            self.captured_plans = {}
            if previous:
                self.gpu.free(previous)
        for key, plan in new.items():
            self.captured_plans[key] = self._capture(plan)
        self.gpu.stream.finish()

    def time(self, graph: Graph, plan: Plan) -> float:
        """Times a variant of an added plan, with the same launches but other overlaps, in milliseconds."""
        calls = self.captured_plans[graph, plan.whole].calls
        return min(self.gpu.stream.time(self._capture_calls(plan, calls), REPLAYS))

    def close(self) -> None:
        if self.gpu.inherited:
            return
        with self.gpu.releasing():
            self.captured_plans.clear()
            while not self._idle.empty():
                self._idle.get().close()
            vars(self).pop("arena_free", None)
            self.gpu.close()

    def _capture(self, plan: Plan) -> CapturedPlan:
        def bind(launch: Launch, slice_index: int) -> BoundLaunch:
            return self.gpu.call(launch, lambda buffer: self.arena + plan.offset(buffer, slice_index))

        calls = [[bind(launch, index) for launch in plan.launches] for index in range(plan.slices)]
        return CapturedPlan(plan, self.arena, calls, self._capture_calls(plan, calls))

    def _capture_calls(self, plan: Plan, calls: Sequence[Sequence[BoundLaunch]]) -> Any:
        return self.gpu.stream.capture(
            replace(call, starts_early=False) if index in plan.serialized else call
            for one_slice in calls
            for index, call in enumerate(one_slice)
        )
