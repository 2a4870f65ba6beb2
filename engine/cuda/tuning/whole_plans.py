"""The choices that need a whole plan to be timed: which launches overlap, and whether to split the batch."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise
from math import inf

from convserve.engine.cuda.planning.plan import Plan, arrange
from convserve.engine.graph import Graph

Timer = Callable[[Plan], float]
"""A plan's milliseconds, or infinity if they are not known."""

BUDGET_SECONDS = 10.0
LONGEST_OVERLAP_MS = 2.0
"""Overlaps are tuned only in plans up to this long. In a longer one, timing noise hides the effect of each."""
LEAST_OVERLAP_GAIN = 0.003
LEAST_SLICE_GAIN = 0.03
"""The margin by which slices must win. Timed alone, a small batch finds its input in L2, which a slice does not."""


def key(plan: Plan) -> str:
    """The plan's key in the cache of timings."""
    launches = "\n".join(problem.key(launch) for problem, launch in plan.choices)
    return f"plan {hashlib.sha256(launches.encode()).hexdigest()[:32]} {sorted(plan.serialized)}"


def choose_overlaps(plan: Plan, time: Timer) -> Plan:
    """Turns programmatic dependent launch off for the launches that it slows down.

    Blocks that start early crowd onto the first free multiprocessors, and can leave the others idle later.
    """
    alike = defaultdict(set)
    for index, ((before, _), (problem, _)) in enumerate(pairwise(plan.choices), 1):
        alike[before.signature, problem.signature].add(index)
    if (best := time(plan)) <= LONGEST_OVERLAP_MS:
        for indices in alike.values():
            trial = replace(plan, serialized=plan.serialized | indices)
            if (ms := time(trial)) < (1 - LEAST_OVERLAP_GAIN) * best:
                plan, best = trial, ms
    return plan


def choose_slices(graph: Graph, plan: Plan, others: Sequence[Plan], time: Timer) -> Plan:
    """The plan, or a smaller batch's plan repeated if that is faster, as it can be when its tensors stay in L2."""
    size = plan.spec.batch_size
    parts = [
        part
        for part in others
        if replace(part.spec, batch_size=size) == plan.spec and size % part.spec.batch_size == 0
    ]
    best = min(parts, key=lambda part: time(part) / part.spec.batch_size)
    slices = size // best.spec.batch_size
    if not slices * time(best) < (1 - LEAST_SLICE_GAIN) * time(plan) < inf:
        return plan
    return replace(arrange(graph, best.choices, timed=True, slices=slices), serialized=best.serialized)
