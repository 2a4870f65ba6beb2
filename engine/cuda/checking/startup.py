"""Opens a network on a GPU: chooses its layers' types, has its plans checked, and prepares for overflows."""

import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial

from convserve.engine.backend import Backend, Options, batch_size_at
from convserve.engine.cpu.cut_backend import with_host_part
from convserve.engine.cpu.graph_part import cut_before
from convserve.engine.cuda.backend import CudaBackend
from convserve.engine.cuda.checking.batches import checker_for
from convserve.engine.cuda.checking.check import (
    SAMPLES,
    Checker,
    CheckFailed,
    CheckReport,
    Probes,
    with_logits,
)
from convserve.engine.cuda.checking.fp32_layers import choose_fp32_layers
from convserve.engine.cuda.checking.held import prepare_held_kernels
from convserve.engine.cuda.checking.jpeg import device_decodes
from convserve.engine.cuda.checking.later_sizes import require_at_later_size
from convserve.engine.cuda.checking.launches import LaunchChecker
from convserve.engine.cuda.checking.rerun import Fp32Network, Fp32Rerun
from convserve.engine.cuda.device.picture_factory import picture_from_jpeg
from convserve.engine.cuda.device.runtime import Gpu
from convserve.engine.cuda.launch import Spec
from convserve.engine.cuda.passes import fuse
from convserve.engine.cuda.planning.problems import NoKernel
from convserve.engine.cuda.tuning.planner import Planner
from convserve.engine.cut import describe_cut, device_part
from convserve.engine.errors import ModelError
from convserve.engine.graph import Graph
from convserve.engine.pictures import Normalization
from convserve.engine.sharing import share_weights

log = logging.getLogger(__name__)

_ONE_SAMPLE = Options(max_batch_size=1, tune=False, buckets="on demand")
"""For the backends that try a choice of types, or rerun a sample."""


def open_backends(
    graphs: Sequence[Graph], normalization: Normalization | None, gpu: Gpu, options: Options
) -> Sequence[Backend]:
    """A backend for one network's graph at each input size. They own `gpu`, which is closed if this fails."""

    def open_whole(parts: Sequence[Graph]) -> list[CudaBackend]:
        return _open_whole(parts, normalization, gpu if parts is graphs else Gpu(gpu.index), options)

    return _cutting_if_needed(graphs, open_whole, normalization, options)


def _cutting_if_needed(
    graphs: Sequence[Graph],
    open_whole: Callable[[Sequence[Graph]], Sequence[Backend]],
    normalization: Normalization | None,
    options: Options,
) -> Sequence[Backend]:
    """Opens the graphs. If this GPU has no kernel for a layer, the CPU runs them from that layer on."""
    try:
        return open_whole(graphs)
    except NoKernel as error:
        if options.check_each_launch:  # it is the launches that are wanted
            raise
        graphs = [cut_before(graph, error.layers) for graph in graphs]
    log.warning("%s", describe_cut(graphs[0]))
    parts = [part for graph in graphs if (part := device_part(graph))]
    heads = _cutting_if_needed(parts, open_whole, normalization, options)
    return [
        with_host_part(graph, head, normalization, options.max_batch_size)
        for graph, head in zip(graphs, heads, strict=True)
    ]


def _open_whole(
    graphs: Sequence[Graph], normalization: Normalization | None, gpu: Gpu, options: Options
) -> list[CudaBackend]:
    network = _Network(graphs, normalization, gpu.index, options)
    backends = network.open(gpu)
    with ExitStack() as on_failure:
        on_failure.callback(backends[0].close)
        network.attach_checks(backends)
        prepare_held_kernels(graphs[0], gpu.index, options.check)
        fp32 = network.attach_rerun(backends) if backends[0].precision == "auto" else None
        network.attach_later_sizes(backends, fp32)
        if normalization and device_decodes(backends[0], len(normalization.mean), options):
            for backend in backends:
                backend.picture_factory = replace(backend.picture_factory, jpeg=picture_from_jpeg)
        on_failure.pop_all()
    return backends


def check(graph: Graph, normalization: Normalization | None, gpu: Gpu, options: Options) -> CheckReport:
    """Checks the picture plan and the tensor plan for `max_batch_size`, and returns the worse report. Closes `gpu`."""
    network = _Network([graph], normalization, gpu.index, options)
    with closing(network.open(gpu)[0]) as backend:
        prepare_held_kernels(graph, gpu.index, check=True)
        kinds = dict.fromkeys([bool(normalization), False])
        reports = (network.checker(0).check(backend, options.max_batch_size, kind) for kind in kinds)
        return max(reports, key=lambda report: max(report.errors.values()))


class _Network:
    """One network's graph at each input size, with the checkers that all its backends share."""

    def __init__(
        self, graphs: Sequence[Graph], normalization: Normalization | None, gpu_index: int, options: Options
    ) -> None:
        if options.precision == "auto" and graphs[0].mixes_samples:
            options = replace(options, precision="fp16")  # a batch's statistics have no kernels in fp32
        self._graphs = [with_logits(graph) for graph in graphs]
        self._normalization, self._gpu_index, self._options = normalization, gpu_index, options
        self._checkers: dict[int, Checker] = {}

    def checker(self, size_index: int) -> Checker:
        if size_index not in self._checkers:
            self._checkers[size_index] = self._new_checker(self._graphs[size_index])
        return self._checkers[size_index]

    def open(self, gpu: Gpu) -> list[CudaBackend]:
        """Opens the network as the options say. With `auto`, opens it again if some layers turn out to need fp32."""
        options = self._options
        backends = CudaBackend.at_sizes(self._graphs, self._normalization, gpu, options)
        if options.precision != "auto" or not options.check or options.check_each_launch:
            return backends
        with ExitStack() as stack:
            stack.callback(backends[0].close)
            too_large = {
                index: errors
                for index, backend in enumerate(backends)
                if (errors := self._errors_if_too_large(index, backend))
            }
            if not too_large:
                stack.pop_all()
                return backends
        layers = options.fp32_layers.union(
            *(
                choose_fp32_layers(
                    self._graphs[index], self.checker(index), errors, partial(self._trial, index)
                )
                for index, errors in too_large.items()
            )
        )
        options = replace(options, fp32_layers=layers)
        return CudaBackend.at_sizes(self._graphs, self._normalization, Gpu(self._gpu_index), options)

    def attach_checks(self, backends: Sequence[CudaBackend]) -> None:
        """Arranges for each plan to be checked before its first use. With the check off, just runs one sample."""
        for index, (graph, backend) in enumerate(zip(self._graphs, backends, strict=True)):
            if self._options.check:
                backend.check_plans(partial(self.checker(index).require, backend))
            else:
                sample = Probes(graph, self._normalization, 1).batch([0], bool(self._normalization))
                backend.results(sample, graph.outputs)

    def attach_rerun(self, backends: Sequence[CudaBackend]) -> Fp32Network:
        fp32 = Fp32Network(self._graphs, self._open_in_fp32, self._open_later_size_in_fp32)
        for graph, backend in zip(self._graphs, backends, strict=True):
            backend.recover_with(Fp32Rerun(graph, fp32))
        if self._options.buckets == "all":
            # A server compiles the fp32 kernels now, so that no request waits for the compiler. The weights are
            # uploaded only when an input overflows, and any failure is reported then.
            with closing(Gpu(self._gpu_index)) as gpu, suppress(ModelError):
                for graph in self._graphs:
                    specs = [Spec(gpu.target, 1, source) for source in {self._normalization, None}]
                    Planner(fuse(graph, "fp32"), gpu).plans(specs, may_tune=False)
        return fp32

    def attach_later_sizes(self, backends: Sequence[CudaBackend], fp32: Fp32Network | None) -> None:
        def open_size(first: CudaBackend, graph: Graph) -> Backend:
            def open_whole(graphs: Sequence[Graph]) -> list[CudaBackend]:
                return [self._open_later_size(first, fp32, graphs[0])]

            return _cutting_if_needed([graph], open_whole, self._normalization, self._options)[0]

        for backend in backends:
            backend.open_sizes_with(partial(open_size, backend))

    def _open_later_size(self, first: CudaBackend, fp32: Fp32Network | None, graph: Graph) -> CudaBackend:
        """Opens another input size with the types that were chosen at start-up, or if `auto` must, all in fp32."""
        graph = with_logits(share_weights([self._graphs[0], graph])[1])
        options = replace(
            self._options,
            max_batch_size=batch_size_at(graph, self._graphs[0], first.max_batch_size),
            batch_sizes=(),
            tune=False,
            precision=first.precision,
            fp32_layers=first.fp32_layers,
        )
        try:
            backend = self._checked_sibling(first, graph, options)
        except CheckFailed:
            if not fp32:
                raise
            backend = self._checked_sibling(first, graph, replace(options, precision="fp32"))
            size = "x".join(map(str, graph.inputs[0].shape[2:]))
            log.warning("fp16 overflows or is too inaccurate at %s, so that size runs in fp32", size)
            return backend
        if fp32:
            backend.recover_with(rerun := Fp32Rerun(graph, fp32))
            if fp32.backends:  # inputs do overflow, so spare the first at this size the wait
                with suppress(ModelError):
                    rerun.open()
        return backend

    def _open_later_size_in_fp32(self, first: CudaBackend, graph: Graph) -> CudaBackend:
        return self._checked_sibling(
            first, graph, replace(_ONE_SAMPLE, precision="fp32", check=self._options.check)
        )

    def _checked_sibling(self, first: CudaBackend, graph: Graph, options: Options) -> CudaBackend:
        backend = first.sibling(graph, options)
        with ExitStack() as on_failure:
            on_failure.callback(backend.close)
            if not options.check:
                backend.make_plans(1, pictures=self._normalization is not None)
            elif options.check_each_launch or graph.mixes_samples:
                backend.check_plans(partial(self._new_checker(graph).require, backend))
            else:
                limit = self.checker(0).limit
                backend.check_plans(
                    partial(require_at_later_size, graph, self._normalization, limit, backend)
                )
            on_failure.pop_all()
        return backend

    def _new_checker(self, graph: Graph) -> Checker:
        return (
            LaunchChecker(graph)
            if self._options.check_each_launch
            else checker_for(graph, self._normalization)
        )

    def _errors_if_too_large(self, size_index: int, backend: CudaBackend) -> dict[int, float]:
        """Each sample's error if any exceeds the checker's target, and otherwise an empty dict."""
        checker = self.checker(size_index)
        errors = {
            sample: checker.measure(backend, sample)
            for sample in range(SAMPLES)
            if checker.has_answer(sample)
        }
        return errors if any(error > checker.target for error in errors.values()) else {}

    def _trial(self, size_index: int, fp32_layers: frozenset[str]) -> CudaBackend:
        options = replace(_ONE_SAMPLE, fp32_layers=fp32_layers)
        graphs = [self._graphs[size_index]]
        return CudaBackend.at_sizes(graphs, self._normalization, Gpu(self._gpu_index), options, lanes=1)[0]

    def _open_in_fp32(self) -> list[CudaBackend]:
        options = replace(_ONE_SAMPLE, precision="fp32")
        backends = CudaBackend.at_sizes(
            self._graphs, self._normalization, Gpu(self._gpu_index), options, lanes=1
        )
        with ExitStack() as on_failure:
            on_failure.callback(backends[0].close)
            self.attach_checks(backends)
            on_failure.pop_all()
        return backends
