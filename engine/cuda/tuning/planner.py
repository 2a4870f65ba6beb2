"""Makes the plans for one graph on one GPU, timing the candidates first if it may."""

from collections.abc import Callable, Collection, Sequence
from contextlib import closing
from copy import copy
from math import inf
from time import monotonic

from convserve.engine.cuda.device.runtime import Gpu
from convserve.engine.cuda.launch import Launch, Spec
from convserve.engine.cuda.planning.plan import Plan, Timings, Verdict, make_plan
from convserve.engine.cuda.planning.problems import Problem, find_problems
from convserve.engine.cuda.source import Kernel
from convserve.engine.cuda.tuning import whole_plans
from convserve.engine.cuda.tuning.cache import TimingCache
from convserve.engine.cuda.tuning.profiler import LaunchProfiler
from convserve.engine.cuda.tuning.tuner import schedule, tune
from convserve.engine.errors import DeviceError
from convserve.engine.graph import Graph


class Planner:
    def __init__(self, graph: Graph, gpu: Gpu) -> None:
        self._graph, self._gpu = graph, gpu
        self._cache = TimingCache(f"{gpu.name}, {gpu.target}, {gpu.software}")
        self._timings = self._cache.read()
        self._used: set[Kernel] = set()
        self._preferred: Collection[Kernel] = ()

    def at_size(self, graph: Graph, prefer_loaded: bool = False) -> "Planner":
        """A planner for the same network at another input size. The two share their timings.

        With `prefer_loaded` it favours the kernels of the network's plans so far, which need no compiling.
        """
        planner = copy(self)
        planner._graph, planner._preferred = graph, self._used if prefer_loaded else ()
        return planner

    def preview(self, spec: Spec) -> Plan:
        """The plan that the timings known so far would give. Nothing is compiled or timed."""
        return make_plan(self._graph, find_problems(self._graph, spec), self._timings, self._preferred)

    def plans(self, specs: Sequence[Spec], may_tune: bool) -> list[Plan]:
        """A plan for each spec, with its kernels loaded. A launch that cannot run is replaced, if another can."""
        by_spec = [find_problems(self._graph, spec) for spec in specs]
        if may_tune and (new := self._tune([problem for problems in by_spec for problem in problems])):
            self._timings |= new
            self._cache.add(new)
        while True:
            plans = [make_plan(self._graph, problems, self._timings, self._preferred) for problems in by_spec]
            choices = [choice for plan in plans for choice in plan.choices]
            with self._gpu.active(), self._gpu.compiling(launch.kernel for _, launch in choices):
                failed = [problem.key(launch) for problem, launch in choices if not self._gpu.can_run(launch)]
            if all(self._timings.get(key) == "fails" for key in failed):
                self._used.update(launch.kernel for _, launch in choices)
                return [plan.without_rivals() for plan in plans]
            self._timings |= dict.fromkeys(failed, "fails")

    def refine(self, plans: Sequence[Plan], time: Callable[[Plan], float] | None) -> list[Plan]:
        """Tunes overlaps and slicing by timing whole plans, and returns the plans that this improves.

        `time` gives a plan's milliseconds. Without it, and once the budget is spent, only cached times count.
        """
        new: Timings = {}
        deadline = monotonic() + whole_plans.BUDGET_SECONDS

        def timed(plan: Plan) -> float:
            if (key := whole_plans.key(plan)) not in self._timings and time and monotonic() < deadline:
                new[key] = self._timings[key] = time(plan)
            return ms if isinstance(ms := self._timings.get(key), float) else inf

        better = [plan for plan in plans if plan.timed]
        if self._gpu.overlaps_launches:
            better = [whole_plans.choose_overlaps(plan, timed) for plan in better]
        if len(better) > 1 and not self._graph.mixes_samples:
            better = [whole_plans.choose_slices(self._graph, plan, better, timed) for plan in better]
        if new:
            self._cache.add(new)
        return [plan for plan in better if plan.serialized or plan.slices > 1]

    def _tune(self, problems: Sequence[Problem]) -> Timings:
        if not (choices := schedule(problems, self._timings)):
            return {}

        def measure(problem: Problem, launch: Launch) -> Verdict | None:
            try:
                return profiler.measure(problem, launch)
            except DeviceError as error:
                if not launch.needs_timing:
                    raise
                # This process can no longer use the GPU. Ban the opt-in kernels, so that the next start survives.
                self._cache.add(
                    {p.key(unproven): "wrong" for p, unproven in choices if unproven.needs_timing}
                )
                raise DeviceError(
                    f"{error}, while trying {launch.label}; start again, and such kernels will be left out"
                ) from error

        # A separate Gpu handle frees the candidates' weights and buffers before the model allocates its arena.
        with closing(Gpu(self._gpu.index)) as gpu, gpu.active():
            profiler = LaunchProfiler(gpu, problems)
            with gpu.compiling(kernel for choice in choices for kernel in profiler.kernels(*choice)):
                return tune(choices, measure)
