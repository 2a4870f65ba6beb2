"""Makes the plans for one graph on one GPU, timing the candidates first if it may."""

from collections.abc import Sequence
from contextlib import closing

from convserve.engine.cuda.cache import TimingCache, merged
from convserve.engine.cuda.launch import Job
from convserve.engine.cuda.plan import Plan, Timings, make_plan
from convserve.engine.cuda.problems import Problem, find_problems
from convserve.engine.cuda.runtime import Gpu
from convserve.engine.cuda.testbed import COMPARE, Testbed
from convserve.engine.cuda.tuner import schedule, tune
from convserve.engine.graph import Graph


class Planner:
    def __init__(self, graph: Graph, gpu: Gpu) -> None:
        self._graph, self._index = graph, gpu.index
        self._cache = TimingCache(f"{gpu.name}, {gpu.target}, {gpu.software}")
        self._timings = self._cache.read()

    def plans(self, jobs: Sequence[Job], may_tune: bool) -> list[Plan]:
        by_job = [find_problems(self._graph, job) for job in jobs]
        if may_tune and (new := self._tune([problem for problems in by_job for problem in problems])):
            self._timings = merged(self._timings, new)
            self._cache.add(new)
        return [make_plan(self._graph, problems, self._timings) for problems in by_job]

    def _tune(self, problems: Sequence[Problem]) -> Timings:
        if not (choices := schedule(problems, self._timings)):
            return {}
        # The losers' weights and the test buffers go with this Gpu, before the model allocates its arena.
        with (
            closing(Gpu(self._index)) as gpu,
            gpu.active(),
            gpu.compiling([COMPARE, *(launch.kernel for _, launch in choices)]),
        ):
            return tune(choices, Testbed(gpu, problems).measure)
