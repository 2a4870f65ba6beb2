"""Chooses the device for a graph, and opens its backend."""

import logging
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from convserve.engine import cut
from convserve.engine.backend import Backend, Options, PlanReport, Precision, default_float_type
from convserve.engine.cpu.backend import CpuBackend
from convserve.engine.cpu.cut_backend import with_host_part
from convserve.engine.cpu.graph_part import cut_before
from convserve.engine.cuda.checking.check import CheckReport, with_logits
from convserve.engine.cuda.device import visibility
from convserve.engine.cuda.launch import Spec
from convserve.engine.cuda.passes import fuse
from convserve.engine.cuda.planning.plan import make_plan
from convserve.engine.cuda.planning.problems import NoKernel, find_problems
from convserve.engine.cuda.planning.report import report
from convserve.engine.cuda.targets import named_target
from convserve.engine.errors import ModelError
from convserve.engine.graph import Graph
from convserve.engine.pictures import Normalization

if TYPE_CHECKING:
    from convserve.engine.cuda.device.runtime import Gpu

__all__ = ["Options", "check", "gpu_count", "hide_other_gpus", "open_backend", "open_backends", "plan"]

log = logging.getLogger(__name__)

DEFAULT_ARCH = "sm_90"


def open_backend(graph: Graph, normalization: Normalization | None, options: Options) -> Backend:
    """A backend for the graph. It takes pictures as well as tensors if there is a `normalization`."""
    return open_backends([graph], normalization, options)[0]


def open_backends(
    graphs: Sequence[Graph], normalization: Normalization | None, options: Options
) -> Sequence[Backend]:
    """A backend for one network's graph at each input size. They share weights, working memory and lanes.

    They must be closed together. Any call on a GPU's backend raises DeviceError after
    a fault that CUDA cannot recover from, and only a new process can then use that GPU.
    """
    parts = [part for graph in graphs if (part := cut.device_part(graph))]
    backends: Sequence[Backend | None] = [None] * len(graphs)
    if len(parts) == len(graphs):
        backends = _open_uncut(parts, normalization, _for_the_cut(graphs[0], options))
    elif parts:
        raise ModelError("onnxruntime has to run all of it at one of its sizes, but not at the others")
    else:
        _require_device_name(options.device)
    if where := cut.describe_cut(graphs[0]):
        wants_gpu = options.device.startswith("cuda") or (backends[0] and backends[0].device != "cpu")
        if wants_gpu and where.device_share < 0.5:
            log.warning("most of this model runs on the CPU, although a GPU was chosen. %s", where)
        else:
            log.info("%s", where)
    return [
        with_host_part(graph, backend, normalization, options.max_batch_size)
        for graph, backend in zip(graphs, backends, strict=True)
    ]


def _open_uncut(
    graphs: Sequence[Graph], normalization: Normalization | None, options: Options
) -> Sequence[Backend]:
    gpu = _choose_gpu(options.device)
    if gpu is None:
        cpu_backends = CpuBackend.at_sizes(graphs, normalization, options.max_batch_size)
        if options.buckets == "all":
            for cpu_backend in cpu_backends:
                cpu_backend.warm_up()
        return cpu_backends
    from convserve.engine.cuda.checking import startup  # imports CuPy

    return startup.open_backends(graphs, normalization, gpu, options)


def check(graph: Graph, normalization: Normalization | None, options: Options) -> CheckReport:
    """A GPU's results against the CPU's, with the plans for a batch of `options.max_batch_size`."""
    options = _for_the_cut(graph, options)
    while True:
        part = _for_a_gpu(graph)
        gpu = _choose_gpu("cuda" if options.device == "auto" else options.device)
        if gpu is None:
            raise ModelError("the check compares a GPU with the CPU, so it needs --device cuda")
        from convserve.engine.cuda.checking import startup  # imports CuPy

        try:
            return startup.check(part, normalization, gpu, options)
        except NoKernel as error:
            graph = cut_before(part, error.layers)
            log.warning("%s", cut.describe_cut(graph))


def plan(
    graph: Graph,
    normalization: Normalization | None,
    batch_size: int,
    arch: str | None = None,
    backend: Backend | None = None,
    precision: Precision = "fp16",
) -> PlanReport:
    """The launches that a CUDA `backend` runs. Without one, or with an `arch`, those that the cost model expects."""
    if backend and not arch and (actual := backend.plan(batch_size)):
        return actual
    fp32_layers = cut.decoding_layers(graph) | (backend.fp32_layers if backend else frozenset())
    spec = Spec(named_target(arch or DEFAULT_ARCH), batch_size, normalization)
    while True:
        part = _for_a_gpu(graph)
        fused = fuse(with_logits(part), default_float_type(precision), fp32_layers)
        try:
            problems = find_problems(fused, spec)
        except NoKernel as error:
            graph = cut_before(part, error.layers)
        else:
            return replace(report(make_plan(fused, problems, timings={})), cut=cut.describe_cut(graph))


def _for_the_cut(graph: Graph, options: Options) -> Options:
    return replace(options, fp32_layers=options.fp32_layers | cut.decoding_layers(graph))


def _for_a_gpu(graph: Graph) -> Graph:
    if not (part := cut.device_part(graph)):
        raise ModelError(f"no layer of it runs on a GPU. {cut.describe_cut(graph)}")
    return part


def hide_other_gpus(device: str) -> None:
    """Keeps this process from taking memory on any GPU but `device`. Call it before the first use of CUDA."""
    if device != "cpu":
        visibility.keep_only(_gpu_index(device))


def _gpu_index(device: str) -> int:
    return int(device.partition(":")[2] or 0)


def _require_device_name(device: str) -> None:
    if not re.fullmatch(r"auto|cpu|cuda(:[0-9]+)?", device):
        raise ModelError(f"unknown device {device!r}: use auto, cpu, cuda or cuda:N")


def _choose_gpu(device: str) -> "Gpu | None":
    _require_device_name(device)
    if device == "cpu":
        return None
    try:
        gpu = _open_gpu(_gpu_index(device))
    except ModelError as error:
        if device != "auto":
            raise ModelError(f"cannot use {device}: {error}") from None
        log.warning("using the CPU, because %s", error)
        return None
    log.info("using cuda:%d, %s (%s)", gpu.index, gpu.name, gpu.target.arch)
    return gpu


# These import CuPy, which a machine without a GPU need not have.


def gpu_count() -> int:
    """The number of usable GPUs. This starts the CUDA driver, so a process forked afterwards cannot use a GPU."""
    try:
        from convserve.engine.cuda.device.runtime import device_count

        return device_count()
    except (ImportError, ModelError, OSError, RuntimeError):
        return 0


def _open_gpu(index: int) -> "Gpu":
    try:
        from convserve.engine.cuda.device.runtime import Gpu, device_count

        if visibility.ordinal(index) != index and not gpu_count():
            raise ModelError("this machine has no such GPU")
        if not (count := device_count()):
            raise ModelError("this machine has no NVIDIA GPU")
        if visibility.ordinal(index) >= count:
            raise ModelError(f"this machine has {count} GPU{'' if count == 1 else 's'}")
        return Gpu(index)
    except (ImportError, OSError, RuntimeError) as error:  # a missing library is a RuntimeError
        raise ModelError(f"CuPy cannot be used ({' '.join(str(error).split())[:200]})") from None
