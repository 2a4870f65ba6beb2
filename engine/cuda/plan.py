"""Chooses the launches for one batch size, and where their activations lie. It needs no device."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from convserve.engine.cuda import layout
from convserve.engine.cuda.arena import Lifetime, place
from convserve.engine.cuda.launch import Job, Launch, Scratch
from convserve.engine.cuda.ops import View
from convserve.engine.cuda.problems import Problem
from convserve.engine.graph import Graph, Value

Verdict = float | Literal["spills", "wrong"]
"""A candidate's time in milliseconds, or why it has none."""

Timings = Mapping[str, Mapping[str, Verdict]]
"""By problem signature, then by launch label."""

Choice = tuple[Problem, Launch]

# Penalties that rank the last resorts. If even a wrong launch is chosen, the check refuses the model.
_UNTIMED, _SPILLS, _WRONG = 1e8, 1e10, 1e12


@dataclass(frozen=True)
class Plan:
    job: Job
    choices: Sequence[Choice]
    offsets: Mapping[Value | Scratch, int]
    arena_bytes: int
    timed: bool
    """Whether timings chose the launches, rather than the cost model."""

    @property
    def launches(self) -> list[Launch]:
        return [launch for _, launch in self.choices]


def make_plan(graph: Graph, problems: Sequence[Problem], timings: Timings) -> Plan:
    """The plan for a fused graph, from its problems for one job."""
    # Cycles and milliseconds do not compare, so one or the other decides the whole plan.
    timed = all(problem.signature in timings for problem in problems)
    choices = _cheapest_cover(problems, timings, timed)
    return arrange(graph, choices, timed)


def _cheapest_cover(problems: Sequence[Problem], timings: Timings, timed: bool) -> list[Choice]:
    """Problems are edges between positions in the list of nodes, and this is the shortest path along it."""
    nodes = dict.fromkeys(problem.span[0] for problem in problems)
    positions = {node: position for position, node in enumerate(nodes)}
    paths: dict[int, tuple[float, list[Choice]]] = {0: (0.0, [])}
    for problem in problems:
        start = positions[problem.span[0]]
        end = start + len(problem.span)
        verdicts = timings.get(problem.signature, {})
        for launch, estimate in problem.estimates.items():
            match verdict := verdicts.get(launch.label):
                case "wrong":
                    cost = _WRONG + estimate
                case "spills":
                    cost = _SPILLS + estimate
                case _ if timed:
                    cost = _UNTIMED + estimate if verdict is None else verdict
                case _:
                    cost = estimate
            total = paths[start][0] + cost
            if end not in paths or total < paths[end][0]:
                paths[end] = total, [*paths[start][1], (problem, launch)]
    return paths[len(nodes)][1]


def arrange(graph: Graph, choices: Sequence[Choice], timed: bool = False) -> Plan:
    """Gives the chosen launches their memory."""
    job = choices[0][0].job
    owners: dict[Value, Value] = {}  # a view lies in the memory of the value that it reshapes
    for node in graph.nodes:
        if isinstance(node.op, View):
            owners[node.output] = owners.get(node.inputs[0], node.inputs[0])

    end = len(choices)
    # Inputs stay intact, so that a graph can be replayed for timing.
    lifetimes: dict[Value | Scratch, Lifetime] = {
        value: Lifetime(job.batch_size * job.input_bytes(value), 0, end) for value in graph.inputs
    }

    def keep(value: Value, until: int) -> None:
        value = owners.get(value, value)
        life = lifetimes.get(value) or Lifetime(
            job.batch_size * layout.image_bytes(value.shape), until, until
        )
        lifetimes[value] = Lifetime(life.size, life.first, max(life.last, until))

    for index, (_, launch) in enumerate(choices):
        for value in launch.values:
            keep(value, index)
        lifetimes |= {scratch: Lifetime(scratch.size, index, index) for scratch in launch.scratch}
    for value in graph.results.values():
        keep(value, end)

    offsets = place(lifetimes)
    size = max(offset + lifetimes[buffer].size for buffer, offset in offsets.items())
    offsets.update((view, offsets[owner]) for view, owner in owners.items())
    return Plan(job, choices, offsets, size, timed)
