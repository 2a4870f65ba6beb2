"""Lists every way to launch each node of a fused graph, and each run of nodes that one kernel could cover."""

from dataclasses import dataclass, fields, is_dataclass
from functools import cached_property
from operator import itemgetter

import numpy as np

from convserve.engine.cuda import kernels, layout
from convserve.engine.cuda.launch import Launch, Span, Spec
from convserve.engine.cuda.ops import Ingest, View
from convserve.engine.cuda.planning.cost import estimate_cycles
from convserve.engine.errors import ModelError, require
from convserve.engine.graph import Graph, Node, Value
from convserve.engine.ops import Activation, Quantize

LONGEST_SPAN = 3
MAX_ELEMENTS = 2**31 - 2**20  # kernels index with 32 bits, and a last block may overshoot
MAX_GRID = 65535  # in a grid's second and third dimensions, where some kernels put the batch


class NoKernel(ModelError):
    """No kernel can compute a node on this GPU, as for attention in more windows than a grid has rows."""

    def __init__(self, node: Node) -> None:
        super().__init__(
            f"layer {node.name} is too large for the GPU kernels' grid or shared memory. Use --device cpu"
        )
        self.layers = {node.name, *node.layers}


@dataclass(frozen=True, eq=False)
class Problem:
    """A span of nodes, and the launches that each compute all of it."""

    span: Span
    spec: Spec
    estimates: dict[Launch, float]
    """Each candidate launch with the cycles that the cost model expects of it, cheapest first."""

    @cached_property
    def signature(self) -> str:
        """Describes the problem by its shapes and not its weights, so that similar layers share their timings."""
        source = " from bytes" if self.spec.normalization and isinstance(self.span[0].op, Ingest) else ""
        layers = (f"{_describe(node.op)} of {node.input_shapes}{_storage(node)}" for node in self.span)
        return f"batch {self.spec.batch_size}{source}: {', '.join(layers)}"

    @cached_property
    def established(self) -> list[Launch]:
        """The launches that may be chosen without a timing, cheapest estimate first."""
        return [launch for launch in self.estimates if not launch.needs_timing]

    def key(self, launch: Launch) -> str:
        return f"{self.signature}; {launch.label}"

    @property
    def layers(self) -> list[str]:
        return [layer for node in self.span for layer in node.layers]


def find_problems(graph: Graph, spec: Spec) -> list[Problem]:
    """Every span that some kernel can compute, with its candidates, in the order of their first nodes."""
    _require_addressable(graph, spec.batch_size)
    nodes = [node for node in graph.nodes if not isinstance(node.op, View)]
    problems = []
    for start in range(len(nodes)):
        span: Span = ()
        for node in nodes[start : start + LONGEST_SPAN]:
            made = {earlier.output for earlier in span}
            if span and (node.inputs[0] is not span[-1].output or made.intersection(node.inputs[1:])):
                break
            if span and (node.compute_type == "fp32") != (span[0].compute_type == "fp32"):
                break
            span += (node,)
            needed = {node.output, *(value for value in made if not graph.sole_reader(value))}
            estimates = {
                launch: estimate_cycles(launch, spec)
                for launch in kernels.launches(span, spec)
                if launch.shared_bytes <= spec.target.shared_bytes
                and max(launch.grid[1:], default=1) <= MAX_GRID
                and needed <= launch.values.keys()
            }
            if not estimates and len(span) == 1:
                raise NoKernel(node)
            if estimates:
                problems.append(Problem(span, spec, dict(sorted(estimates.items(), key=itemgetter(1)))))
    return problems


def _require_addressable(graph: Graph, batch_size: int) -> None:
    largest = max((node.output for node in graph.nodes), key=_stored_elements)
    limit = min(MAX_ELEMENTS // _stored_elements(largest), MAX_GRID)
    require(
        batch_size <= limit,
        f"a batch of {batch_size} is too large for the GPU kernels: layer {largest.name} allows at most {limit}",
    )


def _stored_elements(value: Value) -> int:
    return layout.pixels(value.shape) * layout.aligned_pitch(value) * layout.CHUNK


def _storage(node: Node) -> str:
    """The types and spacings of a node's values, unless all are dense fp16."""
    values = *node.inputs, node.output
    if all(v.dtype == "float16" and layout.spacing(v) == layout.pitch(v.shape) for v in values):
        return ""
    return f" as {', '.join(f'{_describe(v.quantization or v.dtype)} every {layout.spacing(v)}' for v in values)}"


def _describe(item: object) -> str:
    if isinstance(item, np.ndarray):
        return str(list(item.shape))
    if isinstance(item, Quantize):  # only whether its zero point is 0 affects the timing
        return f"Quantize({'signed' if item.zero_point else 'unsigned'})"
    if isinstance(item, Activation):  # its constants don't affect the timing
        return item.function
    if isinstance(item, tuple):
        return f"({', '.join(map(_describe, item))})"
    if is_dataclass(item):
        return type(item).__name__ + _describe(
            tuple(getattr(item, field.name) for field in fields(item) if field.repr)
        )
    return str(item)
