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
from convserve.engine.cuda.checking.error_metric import TOLERANCE, ErrorMetric
from convserve.engine.cuda.checking.overflow import OVERFLOW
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
"""The number of test inputs. The CPU computes their outputs once, for all plans and batch sizes."""

AUTO_TARGET = 1e-2
"""If fp16's error exceeds this, `--precision auto` moves layers to fp32."""
MAX_QUANTIZED_LIMIT = 0.5
"""Caps the tolerance of a quantised network, so that a broken kernel, whose error is about 1, always fails."""

_LOGITS = "logits of "


class CheckFailed(ModelError):
    """A plan's results differ from the CPU's."""


@dataclass(frozen=True)
class CheckReport:
    device: str
    errors: Mapping[str, float]
    """Each output's error on its worst sample, as `ErrorMetric` measures it. Infinite if a value is NaN."""
    first_layer_off: str | None = None
    plan: str = ""
    """Which plan failed, as a phrase for the message."""
    precision: Precision = "fp16"
    limit: float = TOLERANCE
    cpu_gives_nan: bool = False
    """Whether the model itself computes NaN for the test input, so that there is nothing to compare."""

    @property
    def passed(self) -> bool:
        return max(self.errors.values()) <= self.limit

    def __str__(self) -> str:
        if self.cpu_gives_nan:
            where = f", from layer {self.first_layer_off!r} on" if self.first_layer_off else ""
            return (
                f"{self.device} cannot be checked: the model gives NaN for the synthetic test input on the "
                f"CPU too{where}."
            )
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
    """Adds the inputs of each final softmax, sigmoid or selection as extra results, for the check to compare."""
    inner = [x for value in _answers(graph).values() for x in _stages(graph, value)]
    extras = {
        _LOGITS + value.name: value
        for value in inner
        if value not in graph.results.values() and not graph.output_holding(value)
    }
    return replace(graph, extras={**graph.extras, **extras})


def _answers(graph: Graph) -> dict[str, Value]:
    """The results to check: the outputs, and the selections (such as top-k) and flattened outputs that a task added."""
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
    """The nodes from a final softmax, sigmoid or selection up to `value`, or none.

    Such a "tail" can hide or magnify errors, so its inputs and the tail itself are checked separately.
    """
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
    """The nodes that compute `value`, if they only flatten and concatenate feature maps, such as a detector's levels.

    The check then compares the separate maps, so that a plan need not store their concatenation.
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
    """Synthetic test inputs that resemble photos. On white noise, many networks' outputs are almost constant."""

    def __init__(self, graph: Graph, normalization: Normalization | None, count: int = SAMPLES) -> None:
        scenes = {x.name: np.concatenate([_scene(x.shape, n) for n in range(count)]) for x in graph.inputs}
        self._tensors = {name: 2 * scene - 1 for name, scene in scenes.items()}
        if normalization:  # so that pictures and tensors have the same expected outputs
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
    """For each run, yields which sample goes in each row of the batch.

    Run k uses digit k of the row's index in base SAMPLES. So any two rows differ in some run, which exposes a mix-up.
    """
    place = 1
    while place == 1 or place < batch_size:
        yield np.arange(batch_size) // place % SAMPLES
        place *= SAMPLES


def _with_nudged_scales(graph: Graph) -> Graph:
    """A copy of a quantised graph with each activation's scale perturbed by ±2⁻¹⁰, like fp16's rounding error."""
    random = np.random.default_rng(0)
    nodes = (
        replace(node, op=replace(op, scale=op.scale * (1 + float(random.choice((-1, 1))) * 2**-10)))
        if isinstance(op := node.op, Quantize)
        else node
        for node in expand_dynamic_quantization(graph).nodes
    )
    return replace(graph, nodes=tuple(nodes))


class Checker:
    """Compares a GPU's plans with the CPU's outputs on the test inputs. `graph` must come from `with_logits`."""

    _can_widen = True
    """Whether a failure's message may suggest `--precision fp32`."""

    def __init__(self, graph: Graph, normalization: Normalization | None, samples: int = SAMPLES) -> None:
        self._graph, self.probes = graph, Probes(graph, normalization, samples)
        self._takes_pictures = normalization is not None
        self._stages = {name: _stages(graph, value) for name, value in _answers(graph).items()}
        self._stored = {value: name for name, value in graph.results.items()}
        self._names = {
            value: self._stored.get(value, _LOGITS + value.name)
            for stages in self._stages.values()
            for value in stages
        }
        self.logits = {name: value for value, name in self._names.items() if not _tail(graph, value)}
        """The values that are compared with the CPU's: each result before its final softmax, sigmoid or selection."""
        self.expected = self._reference(samples)
        self._use(np.arange(samples))
        noise = self._quantization_noise()
        self.limit = max(TOLERANCE, noise)
        """The largest error that passes the check."""
        self.target = max(AUTO_TARGET, noise)
        """The largest error that `--precision auto` accepts without moving layers to fp32."""

    def _reference(self, samples: int) -> dict[str, Array]:
        return self._on_cpu(self._graph.ending_at(self.logits), range(samples))

    def _use(self, seeds: NDArray[np.intp]) -> None:
        self._seeds = seeds
        self._metrics = {name: ErrorMetric(answers[seeds]) for name, answers in self.expected.items()}

    def _quantization_noise(self) -> float:
        """The tolerance that a correct GPU needs, in a graph that quantises its activations.

        A value near a rounding boundary can round either way, by a whole step, and that flips more roundings in every
        later layer. The growth depends on the network. So the CPU measures it against a copy of the graph with slightly
        perturbed scales, and the tolerance is twice the worst sample's error.
        """
        if not self._graph.rounds_activations:
            return 0.0
        samples = [sample for sample in range(SAMPLES) if self.has_answer(sample)]
        with closing(CpuBackend(_with_nudged_scales(self._graph.ending_at(self.logits)), None, 1)) as cpu:
            distances = [self.distance(cpu.run(self.probes.tensors([n])), n) for n in samples]
        return min(max([2 * distance for distance in distances] + [TOLERANCE]), MAX_QUANTIZED_LIMIT)

    def has_answer(self, sample: int) -> bool:
        """Whether the CPU's outputs for the sample are free of NaN."""
        return not any(np.isnan(answers[sample]).any() for answers in self.expected.values())

    def distance(self, logits: Mapping[str, Array], sample: int) -> float:
        """The largest error among `logits`, which were computed for a batch of just this sample."""
        return max(self._metrics[name].error(logits[name][0], sample) for name in self.logits)

    def measure(self, backend: "CudaBackend", sample: int) -> float:
        """The error of the backend's smallest plan on one sample."""
        batch = self.probes.batch([sample], self._takes_pictures)
        return self.distance(self._run_stages(backend, batch), sample)

    def require(self, backend: "CudaBackend", batch_size: int, pictures: bool) -> None:
        """Raises ModelError unless the plan passes."""
        if not (report := self.check(backend, batch_size, pictures)).passed:
            may_help = self._can_widen and backend.precision == "fp16" and not report.cpu_gives_nan
            wider = "--precision fp32 or " if may_help else ""
            raise CheckFailed(f"{report} Use {wider}--device cpu, or --no-check to run it anyway.")

    def worst_error(self, backend: "CudaBackend", batch_size: int, pictures: bool) -> float:
        """The largest error in any row of a plan, with no search for its cause."""
        runs = (
            self._errors(self._run_stages(backend, self.probes.batch(samples.tolist(), pictures)), samples)
            for samples in arrangements(batch_size)
        )
        return max(float(errors.max()) for by_row in runs for errors in by_row.values())

    def check(self, backend: "CudaBackend", batch_size: int, pictures: bool) -> CheckReport:
        """Checks every row of the plan for one batch size and one kind of input."""
        errors = dict.fromkeys(self._graph.outputs, 0.0)
        for samples in arrangements(batch_size):
            seeds = self._seeds[samples].tolist()
            batch = self.probes.batch(seeds, pictures)
            by_row = self._errors(self._run_stages(backend, batch), samples)
            for name, found in by_row.items():
                if name in errors or found.max() > self.limit:  # a task's extras are listed only if they fail
                    errors[name] = max(errors.get(name, 0.0), float(found.max()))
            if max(errors.values()) <= self.limit:
                continue
            row = int(np.max(list(by_row.values()), 0).argmax())
            layers = self._on_cpu(
                self._graph.ending_at({n.name: n.output for n in self._graph.nodes}), [seeds[row]]
            )
            # A synthetic sample may overflow where no photo would. Replace it with sample 0, the mildest, and retry.
            largest = LARGEST if backend.precision != "fp32" else np.finfo(np.float32).max
            overflows = not all((np.abs(layer) <= largest).all() for layer in layers.values())
            if seeds[row] and overflows and np.inf in errors.values():
                self._use(np.where(self._seeds == seeds[row], 0, self._seeds))
                return self.check(backend, batch_size, pictures)
            if not self.has_answer(seeds[row]):
                first = next((name for name, layer in layers.items() if np.isnan(layer).any()), None)
                return CheckReport(backend.device, errors, first, limit=self.limit, cpu_gives_nan=True)
            off = (
                value.name
                for value, actual in backend.activations(batch, row).items()
                if value in self._graph.producers
                and ErrorMetric(layers[value.name], by_channel=False).error(actual[0], 0) > self.limit
            )
            plan = f" for {'pictures' if pictures else 'tensors'} at batch {batch_size}"
            return CheckReport(backend.device, errors, next(off, None), plan, backend.precision, self.limit)
        return CheckReport(backend.device, errors, limit=self.limit)

    def _run_stages(self, backend: "CudaBackend", batch: "Batch") -> dict[str, Array]:
        """The GPU's values before and after each tail. One that is stored inside an output is sliced from it."""
        actual = backend.run_for_check(
            batch, [name for value, name in self._names.items() if value in self._stored]
        )
        for value, name in self._names.items():
            if name not in actual and (found := self._graph.output_holding(value)):
                output, channels = found
                actual[name] = actual[self._names[output]][:, channels]
        return actual

    def _errors(
        self, actual: Mapping[str, Array], samples: NDArray[np.intp]
    ) -> dict[str, NDArray[np.float64]]:
        """Each result's error in each row. A tail's reference uses the GPU's own inputs, so ties break alike."""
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
                errors[value] = self._metrics[name].errors(actual[name], samples)
        return {name: np.max([errors[x] for x in stages], 0) for name, stages in self._stages.items()}

    def _on_cpu(self, graph: Graph, seeds: Sequence[int]) -> dict[str, Array]:
        with closing(CpuBackend(graph, None, 1)) as cpu:
            runs = [cpu.run(self.probes.tensors([seed])) for seed in seeds]
        return {name: np.concatenate([run[name] for run in runs]) for name in graph.outputs}
