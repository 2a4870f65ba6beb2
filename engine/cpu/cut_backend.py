"""Runs a graph that is cut: its device's part, then its host's part, and last the nodes that a task has appended."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from time import perf_counter

import numpy as np

from convserve.engine import cut
from convserve.engine.backend import Backend, PlanReport, Step
from convserve.engine.cpu.backend import CpuBackend
from convserve.engine.decoded import DecodedPhoto
from convserve.engine.errors import InputError, ModelError
from convserve.engine.graph import Graph, Value
from convserve.engine.ops import Array
from convserve.engine.pictures import DECODE_FAILED, Normalization, Picture


def open_on_cpu(graph: Graph, normalization: Normalization | None, max_batch_size: int) -> Backend:
    """A backend on the CPU for any graph, cut or not."""
    part = cut.device_part(graph)
    backend = CpuBackend(part, normalization, max_batch_size) if part else None
    return with_host_part(graph, backend, normalization, max_batch_size)


def with_host_part(
    graph: Graph, device: Backend | None, normalization: Normalization | None, max_batch_size: int
) -> Backend:
    """The backend for a whole graph, from the one that runs its `device_part`."""
    if device and not cut.host_part(graph):
        return device
    return CutBackend(graph, device, normalization, max_batch_size)


class CutBackend(Backend):
    """The device is free again before the host's part begins, so one more lane keeps both busy.

    The host's outputs keep the file's types. If its part is not `batched`, `run` takes one whole request of any
    size, and returns the file's own shapes.
    """

    def __init__(
        self, graph: Graph, device: Backend | None, normalization: Normalization | None, max_batch_size: int
    ) -> None:
        self._graph, self._device, self._normalization = graph, device, normalization
        self._before, self._appended = cut.device_part(graph), cut.appended_part(graph)
        nodes, part = cut.host_nodes(graph), cut.host_part(graph)
        assert part, "only a graph that is cut needs this backend"
        self._host, self._host_inputs = part, nodes[0].inputs
        self._host_outputs = {n.op.name: n.output for n in nodes if isinstance(n.op, cut.HostOutput)}
        self._after = self._appended and CpuBackend(self._appended, None, max_batch_size)
        read = {*self._host_inputs, *(self._appended.inputs if self._appended else ())}
        stored = {value: name for name, value in (self._before.results if self._before else {}).items()}
        self._device_names = stored
        self._crossing = [value for value in stored if value in read]
        self._reads_input = not read.isdisjoint(graph.inputs)

        # A sample that never leaves a loop must not take others with it.
        self.max_batch_size = 1 if part.may_not_end else device.max_batch_size if device else max_batch_size
        self.device, self.lanes = "cpu", 2
        if device:
            self.device, self.lanes, self.precision = device.device, device.lanes + 1, device.precision
            self.fp32_layers, self.layer_types = device.fp32_layers, device.layer_types
            if not self._reads_input:  # otherwise the host needs the cropped pixels too
                self.picture_factory = device.picture_factory

    def run_pictures(
        self,
        pictures: Sequence[Picture],
        extras: Collection[str] = (),
        outputs: Collection[str] | None = None,
    ) -> dict[str, Array]:
        names = [*(self._graph.outputs if outputs is None else outputs), *extras]
        wanted = {name: self._graph.results[name] for name in names}
        values, flags = self._before_the_host(pictures, wanted.values())
        values |= self._on_host(values)
        if self._after and self._appended and not all(value in values for value in wanted.values()):
            results = self._after.run({x.name: values[x] for x in self._appended.inputs})
            values |= {self._appended.outputs[name]: array for name, array in results.items()}
        return {name: values[value] for name, value in wanted.items()} | flags

    def decode_photos(self, jpegs: Sequence[Picture]) -> list[DecodedPhoto | None]:
        return self._device.decode_photos(jpegs) if self._device else super().decode_photos(jpegs)

    def run(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        return self._run_tensors(
            inputs, self._host.run_samples if self._host.batched else self._host.run_whole
        )

    def run_samples(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """Like `run`, but always with a row for each sample, as for pictures."""
        return self._run_tensors(inputs, self._host.run_samples)

    def _run_tensors(
        self, inputs: Mapping[str, Array], run_host: Callable[[Sequence[Array]], dict[str, Array]]
    ) -> dict[str, Array]:
        values = {x: inputs[x.name] for x in self._graph.inputs}
        if self._device and self._before:
            values |= self._tensors_on_device(self._device, self._before, inputs)
        results = run_host([values[x] for x in self._host_inputs])
        values |= {value: results[name] for name, value in self._host_outputs.items()}
        return {name: values[value] for name, value in self._graph.outputs.items()}

    def _tensors_on_device(
        self, device: Backend, graph: Graph, inputs: Mapping[str, Array]
    ) -> dict[Value, Array]:
        fed = {x.name: np.asarray(inputs[x.name], np.float32) for x in graph.inputs}
        if len(counts := {len(array) for array in fed.values()}) > 1 or 0 in counts:
            raise InputError(f"the inputs {list(fed)} must have one batch size above 0, not {sorted(counts)}")
        step = device.max_batch_size
        parts = [
            device.run({name: array[start : start + step] for name, array in fed.items()})
            for start in range(0, counts.pop(), step)
        ]
        values = {
            value: np.concatenate([part[name] for part in parts]) if len(parts) > 1 else parts[0][name]
            for name, value in graph.outputs.items()
        }
        if rows := self._overflowed(values):
            raise InputError(f"the samples {rows} hold NaN, or overflow the GPU's fp16: try --precision fp32")
        return values

    def _before_the_host(
        self, pictures: Sequence[Picture], wanted: Collection[Value] = ()
    ) -> tuple[dict[Value, Array], dict[str, Array]]:
        """What the host reads, and those of `wanted` that the device computes. Then its `DECODE_FAILED`, if any."""
        values = {}
        if self._reads_input:
            if self._normalization is None:
                raise InputError("this model has no preprocessing, so it takes tensors but no images")
            pixels = np.stack([picture.pixels for picture in pictures])
            values[self._graph.inputs[0]] = self._normalization.apply(pixels)
        if not (self._device and self._before):
            return values, {}
        named = {self._device_names[x]: x for x in (*self._crossing, *wanted) if x in self._device_names}
        extras, outputs = (
            named.keys() - self._before.outputs.keys(),
            named.keys() & self._before.outputs.keys(),
        )
        results = self._device.run_pictures(pictures, sorted(extras), sorted(outputs))
        values |= {value: results[name] for name, value in named.items()}
        return values, {name: results[name] for name in results.keys() & {DECODE_FAILED}}

    def _on_host(self, values: Mapping[Value, Array]) -> dict[Value, Array]:
        """The host's outputs for photos. One that overflowed gets NaN, which a sort or a threshold would have lost."""
        inputs = [values[x] for x in self._host_inputs]
        rows = self._overflowed(values)
        results = self._host.run_samples([np.nan_to_num(x) for x in inputs] if rows else inputs)
        return {value: _for_a_task(results[name], value, rows) for name, value in self._host_outputs.items()}

    def _overflowed(self, values: Mapping[Value, Array]) -> list[int]:
        """The samples for which a GPU gave the host NaN. The CPU's NaN is the file's own, which it may handle."""
        if self.precision == "fp32":
            return []
        maxima = (values[x].reshape(len(values[x]), -1).max(1) for x in self._crossing)
        return sorted({int(row) for largest in maxima for row in np.flatnonzero(np.isnan(largest))})

    def trace(self, picture: Picture) -> list[Step]:
        steps = self._device.trace(picture) if self._device else []
        values, _ = self._before_the_host([picture])
        began = perf_counter()
        results = self._on_host(values)
        ms = (perf_counter() - began) * 1000
        inputs, outputs = [values[x] for x in self._host_inputs], [np.asarray(y[0]) for y in results.values()]
        on_host = Step(
            layers=[self._host.cause.layer],
            input_shapes=[x.shape for x in inputs],
            output_shapes=[(1, *y.shape) for y in outputs],
            start_ms=steps[-1].start_ms + steps[-1].ms if steps else 0.0,
            ms=ms,
            macs=self._host.macs,
            bytes=sum(array.nbytes for array in (*inputs, *outputs, *self._host.weights)),
            kernel="onnxruntime",
            compute_type="fp32",
            cut=cut.describe_cut(self._graph),
        )
        return [*steps, on_host]

    def close(self) -> None:
        for backend in (self._device, self._after):
            if backend:
                backend.close()

    def at_size(self, graph: Graph) -> Backend:
        part = cut.device_part(graph)
        device = self._device.at_size(part) if self._device and part else None
        sized = (
            with_host_part(graph, device, self._normalization, self.max_batch_size)
            if device or not part
            else None
        )
        if not sized or (sized.device, sized.picture_factory) != (self.device, self.picture_factory):
            if device:
                device.close()
            raise ModelError("at that size, it would be cut in another place")
        return sized

    def make_plans(self, batch_size: int, pictures: bool) -> None:
        if self._device:
            self._device.make_plans(batch_size, pictures)

    def largest_planned(self, pictures: bool) -> int:
        planned = self._device.largest_planned(pictures) if self._device else self.max_batch_size
        return min(planned, self.max_batch_size)

    def time_batch(self, batch_size: int, repeats: int) -> list[float] | None:
        return self._device.time_batch(batch_size, repeats) if self._device else None

    def plan(self, batch_size: int) -> PlanReport | None:
        report = self._device.plan(batch_size) if self._device else None
        return report and replace(report, cut=report.cut or cut.describe_cut(self._graph))

    @property
    def own_bytes(self) -> int:
        return self._host.own_bytes + (self._device.own_bytes if self._device else 0)

    @property
    def device_bytes(self) -> int:
        return self._device.device_bytes if self._device else 0


def _for_a_task(rows: Array, value: Value, overflowed: Sequence[int]) -> Array:
    """A host's output with its floats as float32, and with NaN in the rows that overflowed."""
    if cut.OPEN in value.shape:
        for index, row in enumerate(rows):
            rows[index] = row.astype(np.float32, copy=False) if row.dtype.kind == "f" else row
        for index in overflowed:
            rows[index] = np.full([size or 1 for size in value.shape[1:]], np.nan, np.float32)
    elif overflowed or rows.dtype.kind == "f":
        rows = rows.astype(np.float32, copy=bool(overflowed))
        rows[list(overflowed)] = np.nan
    return rows
