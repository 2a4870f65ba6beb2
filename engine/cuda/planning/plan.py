"""Chooses the launches for one batch size, and assigns memory to their activations. It needs no device."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

from convserve.engine.cuda import layout
from convserve.engine.cuda.launch import Launch, Packed, Scratch, Spec
from convserve.engine.cuda.planning.arena import Lifetime, place
from convserve.engine.cuda.planning.problems import Problem
from convserve.engine.cuda.source import Kernel
from convserve.engine.graph import Graph, Value

Verdict = float | Literal["spills", "wrong", "fails"]
"""A candidate's time in milliseconds, or why it has none. One that "fails" does not compile or launch."""

Timings = dict[str, Verdict]
"""The tuner's verdicts, by `Problem.key`."""

Choice = tuple[Problem, Launch]

# Costs that rank the last resorts. If a "wrong" launch has to be chosen, the CPU check then refuses the model.
_UNTIMED, _PENALTIES = 1e8, {"spills": 1e10, "wrong": 1e12, "fails": 1e14}

NEW_KERNEL_FACTOR = 1.25
"""Where a request would wait for the compiler, a new kernel must be this much faster, by estimate, than a loaded one.

The cost model is no more accurate than that.
"""


@dataclass(frozen=True)
class Plan:
    spec: Spec
    choices: Sequence[Choice]
    offsets: Mapping[Value | Scratch, int]
    arena_bytes: int
    timed: bool
    """Whether timings chose the launches, rather than the cost model."""
    slices: int = 1
    """How many times the launches run, each on the next `spec.batch_size` samples."""
    strides: Mapping[Value | Scratch, int] = field(default_factory=dict)
    """For the inputs and results, the bytes from one slice to the next. All slices reuse the other buffers."""
    serialized: frozenset[int] = frozenset()
    """The indices of the launches for which programmatic dependent launch is turned off."""

    @property
    def whole(self) -> Spec:
        """The spec of the whole batch, which the slices compute between them."""
        return replace(self.spec, batch_size=self.slices * self.spec.batch_size)

    def offset(self, buffer: Value | Scratch, slice_index: int = 0) -> int:
        return self.offsets[buffer] + slice_index * self.strides.get(buffer, 0)

    @property
    def launches(self) -> list[Launch]:
        return [launch for _, launch in self.choices]

    @cached_property
    def constants(self) -> set[Packed]:
        return {packed for launch in self.launches for packed in launch.constants}

    def without_rivals(self) -> "Plan":
        """The same plan without the candidates that lost, which are most of its memory."""
        choices = [
            (replace(p, estimates={launch: p.estimates[launch]}), launch) for p, launch in self.choices
        ]
        return replace(self, choices=choices)


def make_plan(
    graph: Graph, problems: Sequence[Problem], timings: Timings, preferred: Collection[Kernel] = ()
) -> Plan:
    """The plan for a fused graph, from its problems for one spec. Among close estimates, `preferred` kernels win."""
    # Cycles and milliseconds do not compare, so one or the other decides the whole plan.
    timed = all(any(p.key(launch) in timings for launch in p.established) for p in problems if p.established)
    return arrange(graph, _cheapest_cover(problems, timings, timed, preferred), timed)


def _cheapest_cover(
    problems: Sequence[Problem], timings: Timings, timed: bool, preferred: Collection[Kernel]
) -> list[Choice]:
    """The cheapest launches that cover all nodes: a shortest path, on which each problem is an edge over its span."""
    nodes = dict.fromkeys(problem.span[0] for problem in problems)
    positions = {node: position for position, node in enumerate(nodes)}
    paths: dict[int, tuple[float, list[Choice]]] = {0: (0.0, [])}
    for problem in problems:
        start = positions[problem.span[0]]
        end = start + len(problem.span)
        for launch, estimate in problem.estimates.items():
            verdict = timings.get(problem.key(launch))
            if launch.needs_timing and not (timed and isinstance(verdict, float)):
                continue
            match verdict:
                case str():
                    cost = _PENALTIES[verdict] + estimate
                case _ if timed:
                    cost = _UNTIMED + estimate if verdict is None else verdict
                case _:
                    cost = estimate / NEW_KERNEL_FACTOR if launch.kernel in preferred else estimate
            total = paths[start][0] + cost
            if end not in paths or total < paths[end][0]:
                paths[end] = total, [*paths[start][1], (problem, launch)]
    return paths[len(nodes)][1]


def arrange(graph: Graph, choices: Sequence[Choice], timed: bool = False, slices: int = 1) -> Plan:
    """Makes a plan of the chosen launches, by giving each of their buffers an offset in the arena."""
    spec = choices[0][0].spec
    end = len(choices)
    # Inputs stay intact, so that a graph can be replayed for timing.
    lifetimes: dict[Value | Scratch, Lifetime] = {
        value: Lifetime(spec.batch_size * spec.input_bytes(value), 0, end) for value in graph.inputs
    }

    def keep(value: Value, until: int) -> None:
        value = value.buffer or value
        size = spec.batch_size * layout.image_bytes(value)
        life = lifetimes.get(value, Lifetime(size, until, until))
        lifetimes[value] = Lifetime(life.size, life.first, max(life.last, until))

    for index, (_, launch) in enumerate(choices):
        for value in launch.values:
            keep(value, index)
        lifetimes |= {scratch: Lifetime(scratch.size, index, index) for scratch in launch.scratch}
    for value in graph.results.values():
        keep(value, end)
    strides: dict[Value | Scratch, int] = {}
    if slices > 1:
        for buffer in {*graph.inputs, *(value.buffer or value for value in graph.results.values())}:
            strides[buffer] = lifetimes[buffer].size
            lifetimes[buffer] = Lifetime(slices * strides[buffer], 0, end)
        strides |= {v: strides[v.buffer] for v in graph.producers if v.buffer and v.buffer in strides}

    offsets = place(lifetimes)
    size = max(offset + lifetimes[buffer].size for buffer, offset in offsets.items())
    offsets.update((v, offsets[v.buffer] + layout.offset(v)) for v in graph.producers if v.buffer)
    return Plan(spec, choices, offsets, size, timed, slices, strides)
