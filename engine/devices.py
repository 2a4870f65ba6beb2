"""Chooses the device for a graph, and opens its backend."""

import logging
import re
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING

from convserve.engine.backend import Backend, Options
from convserve.engine.check import CheckReport, compare, probe, with_logits
from convserve.engine.cpu import CpuBackend
from convserve.engine.cuda.launch import Job
from convserve.engine.cuda.passes import fuse
from convserve.engine.cuda.plan import make_plan
from convserve.engine.cuda.problems import find_problems
from convserve.engine.cuda.report import PlanReport, report
from convserve.engine.cuda.targets import named_target
from convserve.engine.errors import ModelError
from convserve.engine.graph import Graph
from convserve.engine.pictures import Normalization

if TYPE_CHECKING:
    from convserve.engine.cuda.backend import CudaBackend
    from convserve.engine.cuda.runtime import Gpu

__all__ = ["Options", "check", "open_backend", "plan"]

log = logging.getLogger(__name__)

DEFAULT_ARCH = "sm_90"


def open_backend(graph: Graph, normalization: Normalization | None, options: Options) -> Backend:
    """A warmed-up backend. It takes pictures as well as tensors if there is a `normalization`."""
    gpu = _choose_gpu(options.device)
    if gpu is None:
        return CpuBackend(graph, normalization, options.max_batch_size)
    graph = with_logits(graph)
    with ExitStack() as on_failure:
        on_failure.callback(gpu.close)
        backend = _cuda_backend(graph, normalization, gpu, options)
        if not options.check:
            backend.results(probe(graph, normalization), graph.outputs)
        elif not (verdict := compare(graph, normalization, backend)).passed:
            raise ModelError(f"{verdict} Use --device cpu, or --no-check to run it anyway.")
        on_failure.pop_all()
    return backend


def check(graph: Graph, normalization: Normalization | None, options: Options) -> CheckReport:
    """A GPU's results against the CPU's, with the kernels for a batch of `options.max_batch_size`."""
    gpu = _choose_gpu("cuda" if options.device == "auto" else options.device)
    if gpu is None:
        raise ModelError("the check compares a GPU with the CPU, so it needs --device cuda")
    graph = with_logits(graph)
    with closing(gpu):
        backend = _cuda_backend(graph, normalization, gpu, options)
        return compare(graph, normalization, backend, options.max_batch_size)


def plan(
    graph: Graph,
    normalization: Normalization | None,
    batch_size: int,
    arch: str | None = None,
    backend: Backend | None = None,
) -> PlanReport:
    """What a CUDA backend runs, or else what the cost model would choose for a common card of `arch`."""
    if backend and not arch and (actual := backend.plan(batch_size)):
        return actual
    fused = fuse(with_logits(graph))
    job = Job(named_target(arch or DEFAULT_ARCH), batch_size, normalization)
    return report(make_plan(fused, find_problems(fused, job), timings={}))


def _choose_gpu(device: str) -> "Gpu | None":
    if not re.fullmatch(r"auto|cpu|cuda(:[0-9]+)?", device):
        raise ModelError(f"unknown device {device!r}: use auto, cpu, cuda or cuda:N")
    if device == "cpu":
        return None
    try:
        gpu = _open_gpu(int(device.partition(":")[2] or 0))
    except ModelError as error:
        if device != "auto":
            raise ModelError(f"cannot use {device}: {error}") from None
        log.warning("using the CPU, because %s", error)
        return None
    log.info("using cuda:%d, %s (%s)", gpu.index, gpu.name, gpu.target.arch)
    return gpu


# These two import CuPy, which a machine without a GPU need not have.


def _open_gpu(index: int) -> "Gpu":
    try:
        from convserve.engine.cuda.runtime import Gpu, device_count

        if index >= (count := device_count()):
            raise ModelError(f"this machine has {count} GPU{'' if count == 1 else 's'}")
        return Gpu(index)
    except (ImportError, OSError, RuntimeError) as error:  # a missing library is a RuntimeError
        raise ModelError(f"CuPy cannot be used ({' '.join(str(error).split())[:200]})") from None


def _cuda_backend(
    graph: Graph, normalization: Normalization | None, gpu: "Gpu", options: Options
) -> "CudaBackend":
    from convserve.engine.cuda.backend import CudaBackend

    return CudaBackend(graph, normalization, gpu, options)
