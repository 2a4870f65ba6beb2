"""Compares a GPU's results with the CPU backend's, which shares no pass and no kernel with it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from math import prod
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from convserve.engine.backend import Precision
from convserve.engine.cpu.backend import CpuBackend
from convserve.engine.cuda.checking.overflow import OVERFLOW
from convserve.engine.cuda.checking.yardstick import TOLERANCE, Yardstick
from convserve.engine.cuda.layout import LARGEST
from convserve.engine.dynamic_quantization import expand_dynamic_quantization
from convserve.engine.errors import ModelError
from convserve.engine.graph import Graph, Node, Value
from convserve.engine.ops import (
    Activation,
    Array,
    Concat,
    Quantize,
    Reshape,
    Shape,
    Slice,
    Softmax,
)
from convserve.engine.pictures import Normalization, Picture
from convserve.engine.selections import LEVELS, Levels, Selection

if TYPE_CHECKING:
    from convserve.engine.cuda.backend import Batch, CudaBackend

SAMPLES = 8
"""The number of test samples. The CPU computes them once, whatever the number of plans and their batch sizes."""

AUTO_TARGET = 1e-2
"""The largest error that `--precision auto` leaves to fp16."""
MAX_QUANTIZED_LIMIT = 0.5
"""However unstable a quantised network is, a wrong kernel's error of about 1 must fail."""

_LOGITS = "logits of "


@dataclass(frozen=True)
class CheckReport:
    device: str
    errors: Mapping[str, float]
    """Each output's error on its worst sample, as `Yardstick` measures it. Infinite if a value is NaN."""
    first_layer_off: str | None = None
    plan: str = ""
    """The plan that failed, in words."""
    precision: Precision = "fp16"
    limit: float = TOLERANCE

    @property
    def passed(self) -> bool:
        return max(self.errors.values()) <= self.limit

    def __str__(self) -> str:
        errors = ", ".join(
            f"{name!r} {'is not finite' if np.isinf(error) else f'differs by {error:.1e}'}"
            for name, error in self.errors.items()
        )
        where = f"; the first layer that is off is {self.first_layer_off!r}" if self.first_layer_off else ""
        limit = np.format_float_scientific(self.limit, precision=1, trim="-")
        verdict = "agrees" if self.passed else "disagrees"
        overflows = self.precision != "fp32" and np.inf in self.errors.values()
        cause = f" The likeliest cause is {OVERFLOW}." if overflows else ""
        return (
            f"{self.device} {verdict} with the CPU: output {errors} (the limit is {limit})"
            f"{self.plan}{where}.{cause}"
        )


def with_logits(graph: Graph) -> Graph:
    """Adds as extras the inputs of each final softmax, sigmoid or selection, which the check compares instead."""
    inner = [x for value in _answers(graph).values() for x in _stages(graph, value)]
    extras = {
        _LOGITS + value.name: value
        for value in inner
        if value not in graph.results.values() and not graph.output_holding(value)
    }
    return replace(graph, extras={**graph.extras, **extras})


def _answers(graph: Graph) -> dict[str, Value]:
    """The results that the check judges: the outputs, and the selections and flat copies that a task has added."""
    selected = {
        node.output for node in graph.nodes if isinstance(node.op, Selection) or _copies_output(graph, node)
    }
    return {**graph.outputs, **{name: value for name, value in graph.extras.items() if value in selected}}


def _copies_output(graph: Graph, node: Node) -> bool:
    """Whether the node only reshapes an output, for a task to fetch in its place."""
    return (
        isinstance(node.op, Reshape)
        and node.inputs[0] in graph.outputs.values()
        and not graph.readers[node.output]
        and node.output not in graph.outputs.values()
    )


def _tail(graph: Graph, value: Value) -> tuple[Node, ...]:
    """The nodes from a final softmax, sigmoid or selection up to `value`. Such a tail can hide or magnify errors."""
    match node := graph.producers.get(value):
        case Node(Activation("Sigmoid"), (logits,)) if moves := _joining_levels(graph, logits):
            return (*moves, node)
        case Node(Softmax() | Activation("Sigmoid") | Selection()):
            return (node,)
        case Node() if _copies_output(graph, node):
            return (node,)
        case Node(Reshape() | Slice() as op, (before,)) if tail := _tail(graph, before):
            return (*tail, node) if isinstance(op, Reshape) or isinstance(tail[0].op, Selection) else ()
    return ()


def _joining_levels(graph: Graph, value: Value) -> tuple[Node, ...]:
    """The moves that make `value`, if all they do is flatten and join several feature maps, as a detector's levels.

    The check then keeps those maps instead, so that a plan need not store them joined.
    """
    sources, moves = {value}, list[Node]()
    for node in reversed(graph.nodes):
        if (
            node.output in sources
            and len(node.output.shape) == 3
            and isinstance(node.op, Concat | Reshape | Slice)
        ):
            sources = sources - {node.output} | set(node.inputs)
            moves.insert(0, node)
    return tuple(moves) if len(sources) > 1 and all(len(x.shape) == 4 for x in sources) else ()


def _inputs(nodes: Sequence[Node]) -> tuple[Value, ...]:
    """The values that the nodes read from outside the group."""
    made = {node.output for node in nodes}
    return tuple(dict.fromkeys(x for node in nodes for x in node.inputs if x not in made))


def _stages(graph: Graph, value: Value) -> list[Value]:
    """`value`, then the inputs of its tail, and so on recursively."""
    return [value, *(stage for x in _inputs(_tail(graph, value)) for stage in _stages(graph, x))]


class Probes:
    """Test inputs that resemble photos. On white noise, many networks answer next to nothing."""

    def __init__(self, graph: Graph, normalization: Normalization | None, count: int = SAMPLES) -> None:
        scenes = {x.name: np.concatenate([_scene(x.shape, n) for n in range(count)]) for x in graph.inputs}
        self._tensors = {name: 2 * scene - 1 for name, scene in scenes.items()}
        if normalization:  # both kinds of input then have the same answers
            ((name, scene),) = scenes.items()
            self._pixels = (255 * scene).astype(np.uint8).transpose(0, 2, 3, 1)
            self._tensors = {name: normalization.apply(self._pixels)}

    def tensors(self, samples: Sequence[int]) -> dict[str, Array]:
        return {name: tensor[samples] for name, tensor in self._tensors.items()}

    def batch(self, samples: Sequence[int], pictures: bool) -> "Batch":
        return [Picture(self._pixels[sample]) for sample in samples] if pictures else self.tensors(samples)


def _scene(shape: Shape, seed: int) -> Array:
    """Values in [0, 1]: flat patches with sharp edges, at every scale, the large ones strongest.

    Each seed has its own contrast and tint as well, since patches alone average out in a global pool.
    """
    random = np.random.default_rng(seed)
    scene = np.zeros(shape)
    for size in (1, 3, 8, 21, 55):
        patches = np.ix_(*(np.arange(n) // (size if axis > 1 else 1) for axis, n in enumerate(shape)))
        scene += size**0.5 * random.random(shape)[patches]
    scene = (scene - scene.min()) / (np.ptp(scene) or 1) if prod(shape) > 1 else random.random(shape)
    tint = random.random([n if axis < 2 else 1 for axis, n in enumerate(shape)])
    return np.asarray(scene + 0.8 * seed / SAMPLES * (tint - scene), np.float32)


def arrangements(batch_size: int) -> Iterator[NDArray[np.intp]]:
    """Yields each run's sample for each row. Run k uses digit k of the row's index, so any two rows differ in a run."""
    place = 1
    while place == 1 or place < batch_size:
        yield np.arange(batch_size) // place % SAMPLES
        place *= SAMPLES


def _with_nudged_scales(graph: Graph) -> Graph:
    """The quantised graph with each activation's scale changed by 2⁻¹⁰, up or down, as fp16 might change its values."""
    random = np.random.default_rng(0)
    nodes = (
        replace(node, op=replace(op, scale=op.scale * (1 + float(random.choice((-1, 1))) * 2**-10)))
        if isinstance(op := node.op, Quantize)
        else node
        for node in expand_dynamic_quantization(graph).nodes
    )
    return replace(graph, nodes=tuple(nodes))


class Checker:
    """Compares any number of plans with the CPU's answers to the samples. `graph` is from `with_logits`."""

    _can_widen = True
    """Whether the plans that it checks could be in fp32 instead."""

    def __init__(self, graph: Graph, normalization: Normalization | None) -> None:
        self._graph, self.probes = graph, Probes(graph, normalization)
        self._takes_pictures = normalization is not None
        self._stages = {name: _stages(graph, value) for name, value in _answers(graph).items()}
        self._stored = {value: name for name, value in graph.results.items()}
        self._names = {
            value: self._stored.get(value, _LOGITS + value.name)
            for stages in self._stages.values()
            for value in stages
        }
        self.logits = {name: value for value, name in self._names.items() if not _tail(graph, value)}
        """The values that are compared with the CPU's: each answer as it is before its tail."""
        self.expected = self._on_cpu(graph.ending_at(self.logits), range(SAMPLES))
        self._use(np.arange(SAMPLES))
        noise = self._quantization_noise()
        self.limit = max(TOLERANCE, noise)
        """The largest error with which a plan may answer."""
        self.target = max(AUTO_TARGET, noise)
        """The largest error with which `--precision auto` keeps no layer in fp32."""

    def _use(self, seeds: NDArray[np.intp]) -> None:
        self._seeds = seeds
        self._yardsticks = {name: Yardstick(answers[seeds]) for name, answers in self.expected.items()}

    def _quantization_noise(self) -> float:
        """How far a right GPU may be from the CPU, in a graph that rounds its activations to eight bits.

        A value near a tie rounds either way, by a whole step, and that tips more ties in every later layer. How much
        this grows depends on the network. So the CPU measures it, against a copy of the graph in which other ties
        tip, and twice its worst sample's distance is allowed.
        """
        if not self._graph.rounds_activations:
            return 0.0
        samples = [sample for sample in range(SAMPLES) if self.has_answer(sample)]
        with closing(CpuBackend(_with_nudged_scales(self._graph.ending_at(self.logits)), None, 1)) as cpu:
            distances = [self.distance(cpu.run(self.probes.tensors([n])), n) for n in samples]
        return min(max([2 * distance for distance in distances] + [TOLERANCE]), MAX_QUANTIZED_LIMIT)

    def has_answer(self, sample: int) -> bool:
        """Whether the CPU's answer to the sample is free of NaN."""
        return not any(np.isnan(answers[sample]).any() for answers in self.expected.values())

    def distance(self, logits: Mapping[str, Array], sample: int) -> float:
        """The error of the worst of `logits`, which are a batch of this one sample."""
        return max(self._yardsticks[name].error(logits[name][0], sample) for name in self.logits)

    def measure(self, backend: "CudaBackend", sample: int) -> float:
        """The error of the backend's smallest plan on one sample."""
        batch = self.probes.batch([sample], self._takes_pictures)
        return self.distance(self._audit_stages(backend, batch), sample)

    def require(self, backend: "CudaBackend", batch_size: int, pictures: bool) -> None:
        """Raises ModelError unless the plan passes."""
        if not (report := self.check(backend, batch_size, pictures)).passed:
            wider = "--precision fp32 or " if self._can_widen and backend.precision == "fp16" else ""
            raise ModelError(f"{report} Use {wider}--device cpu, or --no-check to run it anyway.")

    def check(self, backend: "CudaBackend", batch_size: int, pictures: bool) -> CheckReport:
        """Judges every row of the plan for one bucket and one kind of input."""
        errors = dict.fromkeys(self._graph.outputs, 0.0)
        for samples in arrangements(batch_size):
            seeds = self._seeds[samples].tolist()
            batch = self.probes.batch(seeds, pictures)
            by_row = self._errors(self._audit_stages(backend, batch), samples)
            for name, found in by_row.items():
                if name in errors or found.max() > self.limit:  # a task's extras are listed only if they fail
                    errors[name] = max(errors.get(name, 0.0), float(found.max()))
            if max(errors.values()) <= self.limit:
                continue
            row = int(np.max(list(by_row.values()), 0).argmax())
            layers = self._on_cpu(
                self._graph.ending_at({n.name: n.output for n in self._graph.nodes}), [seeds[row]]
            )
            # A tinted sample may overflow where no photo does. It is then replaced by the first, which must not.
            largest = LARGEST if backend.precision != "fp32" else np.finfo(np.float32).max
            overflows = not all((np.abs(layer) <= largest).all() for layer in layers.values())
            if seeds[row] and overflows and np.inf in errors.values():
                self._use(np.where(self._seeds == seeds[row], 0, self._seeds))
                return self.check(backend, batch_size, pictures)
            off = (
                value.name
                for value, actual in backend.activations(batch, row).items()
                if value in self._graph.producers
                and Yardstick(layers[value.name], by_channel=False).error(actual[0], 0) > self.limit
            )
            plan = f" for {'pictures' if pictures else 'tensors'} at batch {batch_size}"
            return CheckReport(backend.device, errors, next(off, None), plan, backend.precision, self.limit)
        return CheckReport(backend.device, errors, limit=self.limit)

    def _audit_stages(self, backend: "CudaBackend", batch: "Batch") -> dict[str, Array]:
        """The GPU's value for every stage. A stage that is stored inside an output is sliced from that output."""
        actual = backend.audit(batch, [name for value, name in self._names.items() if value in self._stored])
        for value, name in self._names.items():
            if name not in actual and (found := self._graph.output_holding(value)):
                output, channels = found
                actual[name] = actual[self._names[output]][:, channels]
        return actual

    def _errors(
        self, actual: Mapping[str, Array], samples: NDArray[np.intp]
    ) -> dict[str, NDArray[np.float64]]:
        """Each answer's error in each row. A tail is judged on the GPU's own inputs, so that near ties agree."""
        errors = {}
        for value, name in self._names.items():
            if tail := _tail(self._graph, value):
                inputs = {x.name: actual[self._names[x]] for x in _inputs(tail)}
                with closing(
                    CpuBackend(Graph(_inputs(tail), tail, {name: value}), None, len(samples))
                ) as cpu:
                    exact = np.asarray(cpu.run(inputs)[name], np.float32)
                off = np.abs(actual[name] - exact) / (LEVELS if isinstance(tail[0].op, Levels) else 1)
                off = np.where(np.isnan(exact) & np.isnan(actual[name]), 0, off)
                errors[value] = np.nan_to_num(off, nan=np.inf, posinf=np.inf).reshape(len(off), -1).max(1)
            else:
                errors[value] = self._yardsticks[name].errors(actual[name], samples)
        return {name: np.max([errors[x] for x in stages], 0) for name, stages in self._stages.items()}

    def _on_cpu(self, graph: Graph, seeds: Sequence[int]) -> dict[str, Array]:
        with closing(CpuBackend(graph, None, 1)) as cpu:
            runs = [cpu.run(self.probes.tensors([seed])) for seed in seeds]
        return {name: np.concatenate([run[name] for run in runs]) for name in graph.outputs}
