"""What a network's graphs, one for each input size, share on a GPU: its weights, one arena and the lanes."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from queue import LifoQueue
from typing import Any

from convserve.engine.cuda.device.lane import Capacity, Lane
from convserve.engine.cuda.device.photos import PhotoMemory
from convserve.engine.cuda.device.runtime import BoundLaunch, Gpu
from convserve.engine.cuda.launch import Launch, Scratch, Spec
from convserve.engine.cuda.planning.plan import Plan
from convserve.engine.errors import DeviceError, ModelError
from convserve.engine.forking import never_free_in_forks
from convserve.engine.graph import Graph, Value
from convserve.engine.sharing import unshared_bytes

REPLAYS = 5
BYTES_PER_LAUNCH = 16_000
"""About what a captured plan holds for each launch: 10 kB of Python objects, and its part of a CUDA graph."""
HEADROOM = 1.125
"""The arena and the lanes grow to this multiple of what a later input size needs, so that they seldom grow again."""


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
    """One lane uses the arena at a time. `arena_lock` orders the lanes on the host, and `arena_free` on the GPU.

    Plans come and go while batches run. Whatever must change is built beside the old and then swapped in, so a batch
    waits only for the swap. No thread may add or remove plans while it holds a lane.
    """

    def __init__(self, gpu: Gpu, graphs: Sequence[Graph], capacity: Capacity, lanes: int) -> None:
        """`graphs` stay until the workspace closes, and `capacity` is what they need of a lane."""
        self.gpu, self.graphs = gpu, graphs
        self.captured_plans: Mapping[tuple[Graph, Spec], CapturedPlan] = {}
        """Replaced and never changed, so any thread may read it. Only under `arena_lock` may a plan be run."""
        self.photo_memory = PhotoMemory(gpu)
        self.arena_lock = threading.RLock()
        self.arena_free = gpu.stream.mark()
        self._arena = self._arena_bytes = 0
        self._changing = threading.RLock()  # also guards `gpu.stream`, on which plans are captured
        self._capacity, self._needs = capacity, {graphs[0]: capacity}
        self._lanes = [Lane(gpu, capacity) for _ in range(lanes)]
        self._idle: LifoQueue[Lane] = LifoQueue()
        for lane in self._lanes:
            self._idle.put(lane)
        never_free_in_forks(self)

    @contextmanager
    def lane(self, graph: Graph) -> Iterator[Lane]:
        """Waits for an idle lane, and lends it for a batch of this graph."""
        # Select the device first: that raises in a forked child, which could otherwise wait for a lane for ever.
        with self.gpu.active():
            lane = self._idle.get()
            try:
                with lane.running(graph):
                    yield lane
            finally:
                self._idle.put(lane)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Keeps all batches out of the arena, for timing. The block may add plans, but not change the lanes."""
        with self.gpu.active(), self._changing, self.arena_lock:
            self.arena_free.wait()
            yield

    def add(self, graph: Graph, plans: Sequence[Plan]) -> None:
        """Uploads the plans' weights and captures them. The arena grows if it must. Call `fit_lanes` first."""
        headroom = 1 if graph in self.graphs else HEADROOM
        new = {(graph, plan.whole): plan for plan in plans}
        with self.gpu.active(), self._changing:
            if (size := max(plan.arena_bytes for plan in plans)) > self._arena_bytes:
                self._move_to_new_arena(self._plans() | new, int(headroom * size))
            else:
                self.captured_plans = {**self.captured_plans, **self._capture_all(new, self._arena)}

    def fit_lanes(self, graph: Graph, specs: Sequence[Spec]) -> None:
        """Makes the lanes large enough for these batches, until the graph is removed."""
        needed = Capacity.covering(Capacity.of(graph, spec) for spec in specs)
        with self.gpu.active(), self._changing:
            self._needs[graph] = Capacity.covering([needed, self._needs.get(graph, needed)])
            if not self._capacity.holds(needed):
                self._replace_lanes(self._capacity.grown_for(needed, HEADROOM))

    def remove(self, graph: Graph) -> None:
        """Frees a graph's plans and the weights that only they use. None of its batches may be running.

        The arena and the lanes shrink if they are now more than twice as large as the other plans need.
        """
        if self.gpu.inherited or not self._lanes:
            return
        with self.gpu.releasing(), self._changing:
            self.captured_plans = {
                key: each for key, each in self.captured_plans.items() if key[0] is not graph
            }
            plans = self._plans()
            self.gpu.keep_constants({packed for plan in plans.values() for packed in plan.constants})
            size = max((plan.arena_bytes for plan in plans.values()), default=self._arena_bytes)
            self._needs.pop(graph, None)
            capacity = Capacity.covering(self._needs.values())
            # Shrinking needs memory too, and can wait. If the GPU has failed, the next batch says so.
            with suppress(ModelError, DeviceError), self.gpu.active():
                if 2 * size < self._arena_bytes:
                    self._move_to_new_arena(plans, size)
                if 2 * capacity.nbytes < self._capacity.nbytes:
                    self._replace_lanes(capacity)

    def own_bytes(self, graph: Graph) -> int:
        """What a graph and its plans hold on the host and the GPU, beyond what they share with `graphs`."""
        with self._changing:
            plans = self._plans()
            own = [plan for (owner, _), plan in plans.items() if owner is graph]
            constants = {packed for plan in own for packed in plan.constants}.difference(
                *(plan.constants for (owner, _), plan in plans.items() if owner in self.graphs)
            )
            on_host = unshared_bytes(graph, self.graphs[0]) + BYTES_PER_LAUNCH * sum(
                len(plan.choices) for plan in own
            )
            return on_host + self.gpu.constant_bytes(constants)

    def time(self, graph: Graph, plan: Plan) -> float:
        """While `paused`, the milliseconds of a variant of an added plan: the same launches with other overlaps."""
        calls = self.captured_plans[graph, plan.whole].calls
        return min(self.gpu.stream.time(self._capture_calls(plan, calls), REPLAYS))

    def close(self) -> None:
        if self.gpu.inherited:
            return
        with self.gpu.releasing(), self._changing:
            self.captured_plans = {}
            self._lanes = []
            while not self._idle.empty():
                self._idle.get().close()
            vars(self).pop("arena_free", None)
            self.gpu.close()

    def _plans(self) -> dict[tuple[Graph, Spec], Plan]:
        return {key: captured.plan for key, captured in self.captured_plans.items()}

    def _move_to_new_arena(self, plans: Mapping[tuple[Graph, Spec], Plan], size: int) -> None:
        """CUDA graphs hold addresses, so all plans are captured again. Meanwhile batches run in the old arena."""
        arena = self.gpu.allocate(size)
        with ExitStack() as on_failure:
            on_failure.callback(self.gpu.free, arena)
            captured = self._capture_all(plans, arena)
            on_failure.pop_all()
        old_arena, old_plans = self._arena, self.captured_plans
        with self.arena_lock:
            self._arena, self._arena_bytes, self.captured_plans = arena, size, captured
            self.arena_free.wait()
        del old_plans  # only now, since destroying their CUDA graphs takes time
        if old_arena:
            self.gpu.free(old_arena)

    def _replace_lanes(self, capacity: Capacity) -> None:
        with ExitStack() as on_failure:
            lanes = []
            for _ in self._lanes:
                lanes.append(Lane(self.gpu, capacity))
                on_failure.callback(lanes[-1].close)
            on_failure.pop_all()
        old_lanes = [self._idle.get() for _ in self._lanes]
        self._lanes, self._capacity = lanes, capacity
        for lane in lanes:
            self._idle.put(lane)
        for lane in old_lanes:
            lane.close()

    def _capture_all(
        self, plans: Mapping[tuple[Graph, Spec], Plan], arena: int
    ) -> dict[tuple[Graph, Spec], CapturedPlan]:
        captured = {key: self._capture(plan, arena) for key, plan in plans.items()}
        self.gpu.stream.finish()
        return captured

    def _capture(self, plan: Plan, arena: int) -> CapturedPlan:
        def bind(launch: Launch, slice_index: int) -> BoundLaunch:
            return self.gpu.call(launch, lambda buffer: arena + plan.offset(buffer, slice_index))

        calls = [[bind(launch, index) for launch in plan.launches] for index in range(plan.slices)]
        return CapturedPlan(plan, arena, calls, self._capture_calls(plan, calls))

    def _capture_calls(self, plan: Plan, calls: Sequence[Sequence[BoundLaunch]]) -> Any:
        return self.gpu.stream.capture(
            replace(call, starts_early=False) if index in plan.serialized else call
            for one_slice in calls
            for index, call in enumerate(one_slice)
        )
