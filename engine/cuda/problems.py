"""Lists every way to launch each node of a fused graph, and each run of nodes that one kernel could cover."""

from dataclasses import dataclass, fields, is_dataclass
from functools import cached_property

import numpy as np

from convserve.engine.cuda import layout
from convserve.engine.cuda.cost import estimate_cycles
from convserve.engine.cuda.kernels import LAUNCHERS
from convserve.engine.cuda.launch import Job, Launch, Span
from convserve.engine.cuda.ops import Ingest, View
from convserve.engine.graph import Graph
from convserve.engine.ops import require

LONGEST_SPAN = 3
MAX_ELEMENTS = 2**31 - 2**20  # kernels index with 32 bits, and a last block may overshoot
MAX_GRID = 65535  # in a grid's second and third dimensions, where some kernels put the batch


@dataclass(frozen=True, eq=False)
class Problem:
    """A span of nodes, and the launches that each compute all of it."""

    span: Span
    job: Job
    estimates: dict[Launch, float]
    """The cost model's cycles, cheapest first."""

    @cached_property
    def signature(self) -> str:
        """Equal for problems that take equally long: it has their shapes, and not their weights."""
        source = " from bytes" if self.job.normalization and isinstance(self.span[0].op, Ingest) else ""
        layers = (f"{_describe(node.op)} of {node.input_shapes}" for node in self.span)
        return f"batch {self.job.batch_size}{source}: {', '.join(layers)}"

    @property
    def layers(self) -> list[str]:
        return [layer for node in self.span for layer in node.layers]


def find_problems(graph: Graph, job: Job) -> list[Problem]:
    """In the order of their first nodes."""
    _require_addressable(graph, job.batch_size)
    nodes = [node for node in graph.nodes if not isinstance(node.op, View)]
    problems = []
    for start in range(len(nodes)):
        span: Span = ()
        for node in nodes[start : start + LONGEST_SPAN]:
            made = {earlier.output for earlier in span}
            if span and (node.inputs[0] is not span[-1].output or made.intersection(node.inputs[1:])):
                break
            span += (node,)
            needed = {node.output, *(value for value in made if not graph.sole_reader(value))}
            estimates = {
                launch: estimate_cycles(launch, job)
                for launcher in LAUNCHERS
                for launch in launcher(span, job)
                if launch.shared_bytes <= job.target.shared_bytes
                and max(launch.grid[1:], default=1) <= MAX_GRID
                and needed <= launch.values.keys()
            }
            if estimates:
                problems.append(Problem(span, job, dict(sorted(estimates.items(), key=lambda item: item[1]))))
    return problems


def _require_addressable(graph: Graph, batch_size: int) -> None:
    largest = max((node.output for node in graph.nodes), key=lambda value: layout.image_bytes(value.shape))
    limit = min(MAX_ELEMENTS // (layout.image_bytes(largest.shape) // 2), MAX_GRID)
    require(
        batch_size <= limit,
        f"a batch of {batch_size} is too large for the GPU kernels: layer {largest.name} allows at most {limit}",
    )


def _describe(item: object) -> str:
    if isinstance(item, np.ndarray):
        return str(list(item.shape))
    if isinstance(item, tuple):
        return f"({', '.join(map(_describe, item))})"
    if is_dataclass(item):
        return type(item).__name__ + _describe(tuple(getattr(item, field.name) for field in fields(item)))
    return str(item)
