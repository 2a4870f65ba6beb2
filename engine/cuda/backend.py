"""Runs a graph on a GPU: one CUDA graph for each batch size and kind of input, all in one memory arena."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from itertools import pairwise, takewhile
from math import prod
from typing import Protocol, cast

import numpy as np
from numpy.typing import NDArray

from convserve.engine.backend import Backend, Options, PlanReport, Step, bucket_sizes, default_float_type
from convserve.engine.cuda import layout
from convserve.engine.cuda.device.lane import Capacity, Lane
from convserve.engine.cuda.device.picture_factory import picture_from_pixels
from convserve.engine.cuda.device.runtime import Gpu, OutOfMemoryError
from convserve.engine.cuda.kernels import jpeg, resample
from convserve.engine.cuda.launch import Spec
from convserve.engine.cuda.overflow_flags import OVERFLOW_FLAGS, apply_flags, apply_input_limits, input_limits
from convserve.engine.cuda.passes import fuse
from convserve.engine.cuda.planning.report import LaunchTime, configuration, report
from convserve.engine.cuda.tuning.planner import Planner
from convserve.engine.cuda.workspace import CapturedPlan, Workspace
from convserve.engine.decoded import DecodedPhoto
from convserve.engine.forking import ForkSafeLock
from convserve.engine.graph import Graph, Value
from convserve.engine.held import HeldResult
from convserve.engine.ops import Array
from convserve.engine.pictures import DECODE_FAILED, DecodeFailed, Normalization, Picture, PictureFactory
from convserve.engine.sharing import share_weights

Batch = Sequence[Picture] | Mapping[str, Array]


class Recovery(Protocol):
    """Recomputes the rows of a batch that overflowed fp16. `Fp32Rerun` implements it."""

    def rows_to_repair(self, results: Mapping[str, Array]) -> list[int]: ...

    def repair(self, batch: Batch, results: dict[str, Array], rows: Sequence[int]) -> dict[str, Array]: ...

    @property
    def device_bytes(self) -> int: ...

    @property
    def own_bytes(self) -> int: ...

    def close(self) -> None: ...


class CudaBackend(Backend):
    lanes = 2
    picture_factory = PictureFactory(picture_from_pixels, cuts_regions=True)

    def __init__(
        self,
        fused: Graph,
        normalization: Normalization | None,
        workspace: Workspace,
        planner: Planner,
        options: Options,
    ) -> None:
        self._workspace, self._gpu = workspace, (gpu := workspace.gpu)
        self.device, self.max_batch_size = f"cuda:{gpu.index}", options.max_batch_size
        self._graph, self._normalization, self._tune = fused, normalization, options.tune
        self.precision, self.fp32_layers = options.precision, options.fp32_layers
        self.layer_types = {layer: node.compute_type for node in fused.nodes for layer in node.layers}
        self._planner = planner
        self._input_limits = input_limits(fused)
        self._recovery: Recovery | None = None
        self._open_size: Callable[[Graph], Backend] | None = None
        smaller = () if fused.mixes_samples else options.batch_sizes or bucket_sizes(self.max_batch_size)
        self._buckets = sorted({*smaller, self.max_batch_size})
        self._check: Callable[[int, bool], None] | None = None
        self._passed: set[tuple[int, bool]] = set()
        self._building, self._checking = ForkSafeLock(), ForkSafeLock()
        self._last_source, self._own_bytes = normalization, 0

    @classmethod
    def at_sizes(
        cls,
        graphs: Sequence[Graph],
        normalization: Normalization | None,
        gpu: Gpu,
        options: Options,
        lanes: int = lanes,
    ) -> list["CudaBackend"]:
        """Opens a backend for each input size of one network. They share one workspace.

        They take ownership of `gpu`: closing any of them, or a failure here, closes them all and `gpu` too.
        """
        with ExitStack() as on_failure, gpu.active():
            on_failure.callback(gpu.close)
            default = default_float_type(options.precision)
            fused = share_weights([fuse(graph, default, options.fp32_layers) for graph in graphs])
            sources = {graph: [normalization] for graph in fused}
            sources[fused[0]] = list(dict.fromkeys([normalization, None]))
            capacity = Capacity.covering(
                Capacity.of(graph, Spec(gpu.target, options.max_batch_size, source))
                for graph in fused
                for source in sources[graph]
            )
            workspace, planner = Workspace(gpu, fused, capacity, lanes), Planner(fused[0], gpu)
            backends = [
                cls(graph, normalization, workspace, planner.at_size(graph), options) for graph in fused
            ]
            for graph, backend in zip(fused, backends, strict=True) if options.buckets == "all" else ():
                backend._build(
                    [Spec(gpu.target, size, source) for source in sources[graph] for size in backend._buckets]
                )
            if normalization:
                gpu.function(resample.kernel(len(normalization.mean)))
            on_failure.pop_all()
        return backends

    def at_size(self, graph: Graph) -> Backend:
        assert self._open_size, "only the backends from `startup.open_backends` can open other sizes"
        return self._open_size(graph)

    def open_sizes_with(self, open_size: Callable[[Graph], Backend]) -> None:
        """Sets what `at_size` calls: a function that makes a `sibling`, and attaches its check and its recovery."""
        self._open_size = open_size

    def sibling(self, graph: Graph, options: Options) -> "CudaBackend":
        """A backend with no plans yet, for another input size in the same workspace. Closing it closes no other."""
        fused = fuse(graph, default_float_type(options.precision), options.fp32_layers)
        fused = share_weights([self._workspace.graphs[0], fused])[1]
        backend = CudaBackend(
            fused,
            self._normalization,
            self._workspace,
            self._planner.at_size(fused, prefer_loaded=True),
            options,
        )
        backend.picture_factory = self.picture_factory
        return backend

    def make_plans(self, batch_size: int, pictures: bool) -> None:
        largest = self._bucket(min(batch_size, self.max_batch_size))
        for size in (*(size for size in self._buckets if size < largest), largest):
            self._require_plan(self._spec(size, pictures))
            self._require_check(size, pictures)

    def largest_planned(self, pictures: bool) -> int:
        def is_ready(size: int) -> bool:
            is_built = (self._graph, self._spec(size, pictures)) in self._workspace.captured_plans
            return is_built and (not self._check or (size, pictures) in self._passed)

        return max(takewhile(is_ready, self._buckets), default=0)

    @property
    def own_bytes(self) -> int:
        return self._own_bytes + (self._recovery.own_bytes if self._recovery else 0)

    def run(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        return self.results(inputs, self._graph.outputs)

    def run_pictures(
        self,
        pictures: Sequence[Picture],
        extras: Collection[str] = (),
        outputs: Collection[str] | None = None,
    ) -> dict[str, Array]:
        return self.results(pictures, [*(self._graph.outputs if outputs is None else outputs), *extras])

    @contextmanager
    def borrow_results(
        self, pictures: Sequence[Picture], extras: Collection[str], outputs: Collection[str]
    ) -> Iterator[dict[str, Array]]:
        self._require_check(self._bucket(len(pictures)), pictures=True)
        with self._lane(pictures) as lane:
            results = self._run_on(lane, pictures, [*outputs, *extras], layout.view_of_storage)
            if not (self._recovery and self._recovery.rows_to_repair(results)):
                yield results
                return
            # A repair may have to make a plan, so it must not hold the lane.
            results = {name: array.copy() for name, array in results.items()}
        yield self._repaired(pictures, results)

    @contextmanager
    def hold_results(
        self,
        pictures: Sequence[Picture],
        extras: Collection[str],
        outputs: Collection[str],
        held: Collection[str],
    ) -> Iterator[tuple[dict[str, Array], dict[str, HeldResult]]]:
        self._require_check(self._bucket(len(pictures)), pictures=True)
        names = [name for name in (*outputs, *extras) if name not in held]
        with self._lane(pictures) as lane:
            results = self._run_on(lane, pictures, names, layout.from_storage, held=held)
            yield results, {name: lane.held[name] for name in held}

    def decode_photos(self, jpegs: Sequence[Picture]) -> list[DecodedPhoto | None]:
        try:
            photos = [self._workspace.photo_memory.new_photo(each.input_size) for each in jpegs]
        except OutOfMemoryError:
            self._gpu.warn_once("the GPU has no memory to keep a photo, so the host decodes it")
            return [None] * len(jpegs)
        with self._workspace.lane(self._graph) as lane:
            lane.cropper.crop_each(jpegs, [photo.address for photo in photos])
            lane.stream.finish()  # and not `mark_end`, whose event may still guard the arena
            failed = lane.cropper.decode_failed()
        assert failed is not None
        return [None if has_failed else photo for photo, has_failed in zip(photos, failed, strict=True)]

    def results(self, batch: Batch, names: Collection[str]) -> dict[str, Array]:
        self._require_check(self._bucket(_count(batch)), pictures=not isinstance(batch, Mapping))
        return self._repaired(batch, self._results(batch, names))

    def recover_with(self, recovery: Recovery) -> None:
        """Passes every batch's results through `recovery`, which this backend then owns."""
        self._recovery = recovery

    def _repaired(self, batch: Batch, results: dict[str, Array]) -> dict[str, Array]:
        if self._recovery and (rows := self._recovery.rows_to_repair(results)):
            return self._recovery.repair(batch, results, rows)
        return results

    def check_plans(self, check: Callable[[int, bool], None]) -> None:
        """Calls `check(batch_size, pictures)` for the smallest plan and those already built. Others wait until used."""
        self._check = check
        self._require_check(self._buckets[0], pictures=self._normalization is not None)
        for spec in [spec for graph, spec in self._workspace.captured_plans if graph is self._graph]:
            self._require_check(spec.batch_size, pictures=spec.normalization is not None)
        self._last_source = self._normalization

    def run_for_check(self, batch: Batch, names: Collection[str]) -> dict[str, Array]:
        """Runs a batch for the CPU check. The arena is first filled with NaN, to expose unwritten values."""
        return self._results(batch, names, wipe=True)

    def _require_check(self, size: int, pictures: bool) -> None:
        if not self._check or (size, pictures) in self._passed:
            return
        with self._checking:
            if (size, pictures) not in self._passed:
                self._check(size, pictures)
                self._passed.add((size, pictures))

    def _results(self, batch: Batch, names: Collection[str], wipe: bool = False) -> dict[str, Array]:
        with self._lane(batch) as lane:
            return self._run_on(lane, batch, names, layout.from_storage, wipe)

    def _run_on(
        self,
        lane: Lane,
        batch: Batch,
        names: Collection[str],
        read: Callable[[NDArray[np.uint8], Value], Array],
        wipe: bool = False,
        held: Collection[str] = (),
    ) -> dict[str, Array]:
        """Runs a batch on the lane. `read` converts each named result's downloaded bytes to an array."""
        stored = self._graph.results
        values = {name: stored[name] for name in (*names, *stored.keys() & {OVERFLOW_FLAGS})}
        with self._loaded(lane, batch, wipe) as captured:
            lane.stream.replay(captured.graph)
            for name in held:
                lane.held[name].hold(stored[name], captured.address(stored[name]), _count(batch))
            fetched = {
                name: lane.fetch(name, captured.address(v), _count(batch)) for name, v in values.items()
            }
        lane.wait_for_end()
        results = {name: read(data, values[name]) for name, data in fetched.items()}
        apply_flags(results)
        if isinstance(batch, Mapping):
            apply_input_limits(results, batch, self._input_limits)
            return results
        decode_failed = lane.cropper.decode_failed()
        return results if decode_failed is None else {**results, DECODE_FAILED: cast(Array, decode_failed)}

    def time_crops(self, pictures: Sequence[Picture]) -> tuple[NDArray[np.uint8] | None, float]:
        """Decodes and resizes the pictures. Returns the crops, or None if a JPEG failed, and the milliseconds taken."""
        shape = (len(pictures), *pictures[0].input_size, pictures[0].header.channels)
        with self._workspace.lane(self._graph) as lane:
            address, start = self._gpu.allocate(prod(shape)), lane.stream.mark(timed=True)
            lane.cropper.crop(pictures, address)
            ms = lane.stream.mark(timed=True).ms_since(start)
            crops = lane.stream.read(address, prod(shape)).reshape(shape)
            self._gpu.free(address)
            return None if np.any(lane.cropper.decode_failed()) else crops, ms

    def _trace_decoding(self, picture: Picture) -> list[Step]:
        """Times the kernels that decode a JPEG. The reported shapes cover only the region that the crop reads."""
        header, marks = picture.header, []
        with self._workspace.lane(self._graph) as lane:
            lane.cropper.crop(
                [picture], lane.crops, lambda each: marks.append((each, lane.stream.mark(timed=True)))
            )
            lane.stream.finish()
            if np.any(lane.cropper.decode_failed()):
                raise DecodeFailed
            return [
                Step(
                    layers=[each.label],
                    input_shapes=[],
                    output_shapes=[(1, header.channels, header.lines, header.columns)]
                    * (each.kernel == jpeg.COLOUR),
                    start_ms=start.ms_since(marks[0][1]),
                    ms=end.ms_since(start),
                    macs=0,
                    bytes=header.scan_bytes if each.kernel == jpeg.HUFFMAN else header.decoder_scratch,
                    kernel=each.kernel.name,
                    config={},
                )
                for (each, start), (_, end) in pairwise(marks)
                if each.kernel in jpeg.KERNELS
            ]

    def trace(self, picture: Picture) -> list[Step]:
        steps = self._trace_decoding(picture) if picture.is_jpeg else []
        decoded_ms = steps[-1].start_ms + steps[-1].ms if steps else 0
        with self._lane([picture]) as lane, self._loaded(lane, [picture]) as captured:
            lane.stream.replay(captured.graph)  # keeps the GPU busy while the host queues the steps
            marks = [lane.stream.mark(timed=True)]
            for call in captured.calls[0]:
                lane.stream.run(call)
                marks.append(lane.stream.mark(timed=True))
            times = [(start.ms_since(marks[0]), end.ms_since(start)) for start, end in pairwise(marks)]
        for (problem, launch), (start_ms, ms) in zip(captured.plan.choices, times, strict=True):
            made = [node.output for node in problem.span]
            step = Step(
                layers=problem.layers,
                input_shapes=[value.shape for value in launch.values if value not in made],
                output_shapes=[value.shape for value in made if value in launch.values],
                start_ms=decoded_ms + start_ms,
                ms=ms,
                macs=sum(node.macs for node in problem.span),
                bytes=launch.activation_bytes(1) + self._gpu.constant_bytes(launch.constants),
                kernel=launch.kernel.name,
                config=configuration(launch),
                compute_type=problem.span[0].compute_type,
            )
            steps.append(step)
        return steps

    def activations(self, batch: Batch, row: int) -> dict[Value, Array]:
        """For one row of the batch, every value that the plan stores in memory, in order."""
        stored = {}
        with self._lane(batch) as lane, self._loaded(lane, batch, wipe=True) as captured:
            slice_index, row = divmod(row, captured.plan.spec.batch_size)
            for (problem, launch), call in zip(
                captured.plan.choices, captured.calls[slice_index], strict=True
            ):
                lane.stream.run(call)
                for value in (node.output for node in problem.span if node.output in launch.values):
                    size = layout.image_bytes(buffer := value.buffer or value)
                    first = captured.arena + captured.plan.offset(buffer, slice_index)
                    data = lane.stream.read(first + row * size, size)
                    stored[value.traced] = layout.from_storage(data, value)
        return stored

    def time_batch(self, batch_size: int, repeats: int) -> list[float]:
        self._require_plan(spec := Spec(self._gpu.target, self._bucket(batch_size), self._last_source))
        with self._workspace.paused():
            return self._gpu.stream.time(self._workspace.captured_plans[self._graph, spec].graph, repeats)

    def time_launches(self, batch: Batch, repeats: int) -> list[LaunchTime]:
        """Times each launch of the batch's plan, repeated in a CUDA graph so that launch overhead is left out."""
        times = []
        with self._lane(batch) as lane, self._loaded(lane, batch) as captured:
            for (problem, launch), call in zip(captured.plan.choices, captured.calls[0], strict=True):
                ms = min(lane.stream.time(lane.stream.capture([call] * repeats), 3)) / repeats
                times.append(LaunchTime(ms, problem.estimates[launch]))
        return times

    def plan(self, batch_size: int) -> PlanReport:
        size = self._bucket(batch_size) if batch_size <= self.max_batch_size else batch_size
        spec = Spec(self._gpu.target, size, self._normalization)
        captured = self._workspace.captured_plans.get((self._graph, spec))
        return report(captured.plan if captured else self._planner.preview(spec))

    @property
    def device_bytes(self) -> int:
        return self._gpu.allocated_bytes + (self._recovery.device_bytes if self._recovery else 0)

    def close(self) -> None:
        if self._recovery:
            self._recovery.close()
        self._check = self._recovery = self._open_size = None
        if self._graph in self._workspace.graphs:
            self._workspace.close()
        else:
            self._workspace.remove(self._graph)

    def _bucket(self, count: int) -> int:
        """The batch size of the plan for `count` samples. A graph that mixes its samples cannot be padded."""
        if self._graph.mixes_samples:
            return count
        return next(size for size in self._buckets if size >= count)

    def _spec(self, count: int, pictures: bool) -> Spec:
        return Spec(self._gpu.target, self._bucket(count), self._normalization if pictures else None)

    def _lane(self, batch: Batch) -> AbstractContextManager[Lane]:
        """A lane for the batch. Its plan is made first, so that no other batch waits for that."""
        self._require_plan(self._spec(_count(batch), pictures=not isinstance(batch, Mapping)))
        return self._workspace.lane(self._graph)

    @contextmanager
    def _loaded(self, lane: Lane, batch: Batch, wipe: bool = False) -> Iterator[CapturedPlan]:
        """Uploads the batch into the arena, and yields its plan. Other lanes wait for the work queued in the block."""
        spec = self._spec(_count(batch), pictures=not isinstance(batch, Mapping))
        staged = lane.stage_tensors(batch) if isinstance(batch, Mapping) else lane.stage_pictures(batch)
        with self._workspace.arena_lock:
            captured, self._last_source = (
                self._workspace.captured_plans[self._graph, spec],
                spec.normalization,
            )
            lane.stream.wait_for(self._workspace.arena_free)
            if wipe:
                lane.stream.fill(captured.arena, 0xFF, captured.plan.arena_bytes)
            for value, address in staged.items():
                size = _count(batch) * captured.plan.spec.input_bytes(value)
                lane.stream.copy(captured.address(value), address, size)
            try:
                yield captured
            finally:
                self._workspace.arena_free = lane.mark_end()

    def _require_plan(self, spec: Spec) -> None:
        if (self._graph, spec) in self._workspace.captured_plans:
            return
        with self._gpu.active(), self._building:
            if (self._graph, spec) not in self._workspace.captured_plans:
                self._build([spec])

    def _build(self, specs: Sequence[Spec]) -> None:
        """Only tuning makes other batches wait, since they would spoil its timings."""
        workspace = self._workspace
        workspace.fit_lanes(self._graph, specs)
        with workspace.paused() if self._tune else nullcontext():
            workspace.add(self._graph, plans := self._planner.plans(specs, self._tune))
            time = partial(workspace.time, self._graph) if self._tune else None
            if better := self._planner.refine(plans, time):
                workspace.add(self._graph, better)
        self._own_bytes = workspace.own_bytes(self._graph)


def _count(batch: Batch) -> int:
    return len(next(iter(batch.values())) if isinstance(batch, Mapping) else batch)
