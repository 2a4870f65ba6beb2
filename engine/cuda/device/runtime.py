"""A thin layer over CUDA's memory, streams, kernels and graphs. No other module imports CuPy."""

import logging
import os
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convserve.engine.cores import available_cores
from convserve.engine.cuda.device import driver, visibility
from convserve.engine.cuda.device.compiler import FOLDER, Compiler
from convserve.engine.cuda.launch import Launch, Packed, Pointer, Region, Scratch, TensorMap, fill_struct
from convserve.engine.cuda.source import Kernel, struct_type
from convserve.engine.cuda.targets import device_target
from convserve.engine.errors import DeviceError, ModelError
from convserve.engine.forking import ForkSafeLock, never_free_in_forks
from convserve.engine.graph import Value

# CuPy cannot be imported unless it can create its cache, which a read-only home would prevent.
os.environ["CUPY_CACHE_DIR"] = str(FOLDER)

import cupy

log = logging.getLogger(__name__)

_cuda, _driver = cupy.cuda.runtime, cupy.cuda.driver
_CUDA_ERRORS = (_cuda.CUDARuntimeError, _driver.CUDADriverError)
_OUT_OF_MEMORY, _NO_DEVICE = 2, 100  # in both APIs

# Freeing memory or loading a kernel may synchronise the device, which could invalidate another thread's capture.
_no_capture = ForkSafeLock()


class _LoadedKernels:
    """Loaded kernels, by device and kernel. Models share them, so reloading a model compiles and loads nothing."""

    def __init__(self) -> None:
        self.functions: dict[tuple[int, Kernel], Any] = {}


_loaded = never_free_in_forks(_LoadedKernels())
_compiler = cache(Compiler)

Bytes = NDArray[np.uint8]
Locate = Callable[[Value | Scratch], int]


class OutOfMemoryError(ModelError):
    """An allocation on the GPU failed. A later one may succeed."""


def _check(status: int) -> None:
    if status:
        raise _driver.CUDADriverError(status)


def device_count() -> int:
    """Zero on a machine with no NVIDIA driver or no GPU. Raises ModelError if there is a driver that does not work."""
    try:
        return int(_cuda.getDeviceCount())
    except _CUDA_ERRORS as error:
        if error.status == _NO_DEVICE or not _cuda.driverGetVersion():
            return 0
        raise ModelError(f"CUDA cannot start ({error})") from None


@dataclass(frozen=True)
class BoundLaunch:
    """A launch with its kernel loaded and its addresses filled in."""

    launch: Launch
    function: Any
    params: NDArray[np.void]
    starts_early: bool = False
    """Whether it overlaps with the end of the launch before it."""


class Event:
    """A reusable CUDA event. A thread that waits for it sleeps or, with `spins`, busy-waits."""

    def __init__(self, timed: bool = False, spins: bool = False) -> None:
        self.handle = cupy.cuda.Event(block=not spins, disable_timing=not timed)

    def wait(self) -> None:
        self.handle.synchronize()

    def ms_since(self, earlier: "Event") -> float:
        self.wait()
        return float(cupy.cuda.get_elapsed_time(earlier.handle, self.handle))


class Stream:
    """A CUDA stream, whose methods queue work and return at once. Host memory must not change until it is copied."""

    def __init__(self) -> None:
        self.handle = cupy.cuda.Stream(non_blocking=True)

    def upload(self, to: int, data: Bytes) -> None:
        _cuda.memcpyAsync(to, data.ctypes.data, data.size, _cuda.memcpyHostToDevice, self.handle.ptr)

    def download(self, to: Bytes, source: int) -> None:
        _cuda.memcpyAsync(to.ctypes.data, source, to.size, _cuda.memcpyDeviceToHost, self.handle.ptr)

    def copy(self, to: int, source: int, size: int) -> None:
        _cuda.memcpyAsync(to, source, size, _cuda.memcpyDeviceToDevice, self.handle.ptr)

    def fill(self, to: int, byte: int, size: int) -> None:
        _cuda.memsetAsync(to, byte, size, self.handle.ptr)

    def run(self, call: BoundLaunch) -> None:
        launch = call.launch
        if call.starts_early:
            _check(driver.launch_early(call.function.kernel.ptr, launch, call.params, self.handle.ptr))
            return
        with self.handle:
            call.function(launch.grid, (launch.threads,), (call.params,), shared_mem=launch.shared_bytes)

    def capture(self, calls: Iterable[BoundLaunch]) -> Any:
        """Captures the launches as a CUDA graph, without running them. The caller must keep their memory alive."""

        def queue() -> None:
            for call in calls:
                self.run(call)

        return self.capture_work(queue)

    def capture_work(self, queue: Callable[[], object]) -> Any:
        """Captures whatever `queue` puts on this stream, which may include copies from and to pinned memory."""
        with _no_capture:
            # Relaxed, because the garbage collector may free some other memory on this thread meanwhile.
            self.handle.begin_capture(_cuda.streamCaptureModeRelaxed)
            try:
                queue()
            finally:
                graph = self.handle.end_capture()
        graph.upload(self.handle)
        return graph

    def replay(self, graph: Any) -> None:
        graph.launch(self.handle)

    def time(self, graph: Any, repeats: int) -> list[float]:
        """The milliseconds of each replay of a CUDA graph. An extra one runs first, to give the host a head start."""
        marks = []
        for _ in range(repeats + 1):
            self.replay(graph)
            marks.append(self.mark(timed=True))
        return [end.ms_since(start) for start, end in pairwise(marks)]

    def mark(self, timed: bool = False) -> Event:
        return self.record(Event(timed))

    def record(self, event: Event) -> Event:
        event.handle.record(self.handle)
        return event

    def wait_for(self, event: Event) -> None:
        self.handle.wait_event(event.handle)

    def finish(self) -> None:
        self.mark().wait()

    def read(self, source: int, size: int) -> Bytes:
        data = np.empty(size, np.uint8)
        self.download(data, source)
        self.finish()
        return data

    def read_rows(self, source: int, pitch: int, rows: int, size: int) -> Bytes:
        """[rows, size], from rows that begin `pitch` bytes apart."""
        data, kind = np.empty((rows, size), np.uint8), _cuda.memcpyDeviceToHost
        _cuda.memcpy2DAsync(data.ctypes.data, size, source, pitch, size, rows, kind, self.handle.ptr)
        self.finish()
        return data


class Gpu:
    """A handle on a device, which owns all that it allocates until `close`. Call its methods inside `active`."""

    def __init__(self, index: int) -> None:
        self.index, self._ordinal = index, visibility.ordinal(index)
        self._pid = os.getpid()
        never_free_in_forks(self)
        self._memory: dict[int, Any] = {}
        self._pinned: dict[int, Any] = {}
        self._constants: dict[Packed, int] = {}
        self.warn_once: Callable[[str], None] = cache(log.warning)
        device_count()  # initialises the driver, which `active` needs in order to read the current device
        with self.active():
            device = cupy.cuda.Device(self._ordinal)
            self.name: str = _cuda.getDeviceProperties(self._ordinal)["name"].decode()
            figures = device.attributes
            # Double data rate times the bus width. A MIG slice reports its own part of the bus.
            bytes_per_ms = 2 * figures["MemoryClockRate"] * figures["GlobalMemoryBusWidth"] // 8
            self.target = device_target(
                int(device.compute_capability),
                figures["MultiProcessorCount"],
                figures["MaxSharedMemoryPerBlockOptin"],
                bytes_per_ms // max(figures["ClockRate"], 1),
            )
            version = _cuda.driverGetVersion()
            self.compiler = _compiler(self.target.sm, (version // 1000, version % 1000 // 10))
            # CUDA graphs support programmatic dependent launch from CUDA 12.3 on.
            self.overlaps_launches = self.compiler.sm >= 90 and version >= 12030
            self.software = f"driver {version}, {self.compiler}"
            self.stream = Stream()

    @property
    def inherited(self) -> bool:
        """Whether this process is a fork of the one that opened the device. If so, it must not use or free it."""
        return os.getpid() != self._pid

    @contextmanager
    def _selected(self) -> Iterator[None]:
        previous = _cuda.getDevice() if _driver.ctxGetCurrent() else None
        if previous != self._ordinal:
            _cuda.setDevice(self._ordinal)
        try:
            yield
        finally:
            if previous not in (None, self._ordinal):
                _cuda.setDevice(previous)

    @contextmanager
    def releasing(self) -> Iterator[None]:
        """Selects this device, unless it has failed. Freeing with none selected would create a context on device 0."""
        with ExitStack() as stack:
            with suppress(*_CUDA_ERRORS):
                stack.enter_context(self._selected())
            yield

    @contextmanager
    def active(self) -> Iterator[None]:
        """Makes this the thread's device, and turns CUDA's errors into ours."""
        if self.inherited:
            raise DeviceError(
                f"the model was loaded on cuda:{self.index} before this process was forked, and CUDA does not "
                "survive a fork: load it only after forking, or start processes with multiprocessing's 'spawn'"
            )
        try:
            with self._selected():
                yield
        except _CUDA_ERRORS as error:
            if error.status == _OUT_OF_MEMORY:
                raise OutOfMemoryError(
                    f"cuda:{self.index} is out of memory; a smaller batch size needs less"
                ) from None
            if self._still_works():
                raise ModelError(f"cuda:{self.index} cannot run the model: {error}") from error
            raise DeviceError(f"cuda:{self.index} failed: {error}") from error

    def _still_works(self) -> bool:
        """Whether the device still answers. After a fault, such as an illegal address, every call fails."""
        try:
            with _no_capture:  # waiting for a stream is an error while another thread captures on it
                self.stream.handle.synchronize()
        except (AttributeError, *_CUDA_ERRORS):  # there is no stream if the device failed from the start
            return False
        return True

    def allocate(self, size: int) -> int:
        memory = cupy.cuda.Memory(size)
        self._memory[memory.ptr] = memory
        return int(memory.ptr)

    def allocate_pinned(self, size: int) -> Bytes:
        """Page-locked host memory, for asynchronous copies."""
        memory = cupy.cuda.PinnedMemoryPointer(cupy.cuda.PinnedMemory(size), 0)
        self._pinned[memory.ptr] = memory
        return np.frombuffer(memory, np.uint8, size)

    def free(self, address: int) -> None:
        """Frees device or pinned memory. Pinned memory outlives this call if an array still refers to it."""
        with _no_capture:
            del (self._memory if address in self._memory else self._pinned)[address]

    def keep_constants(self, kept: Collection[Packed]) -> None:
        """Frees all other constants. No launch that reads one of those may run again."""
        for packed in [packed for packed in self._constants if packed not in kept]:
            self.free(self._constants.pop(packed))

    def free_all(self) -> None:
        with _no_capture:
            self._memory.clear()
            self._pinned.clear()
        self._constants.clear()

    def close(self) -> None:
        if self.inherited:
            return
        with self.releasing():
            self.free_all()
            vars(self).pop("stream", None)

    @property
    def allocated_bytes(self) -> int:
        return sum(memory.size for memory in list(self._memory.values()))

    def put(self, data: Bytes) -> int:
        address = self.allocate(data.size)
        self.stream.upload(address, data)
        self.stream.finish()
        return address

    def function(self, kernel: Kernel) -> Any:
        """The kernel, compiled and loaded, as a CuPy RawKernel."""
        if (key := (self.index, kernel)) not in _loaded.functions:
            code = self.compiler.code(kernel)
            with self.active(), _no_capture:
                if key not in _loaded.functions:
                    _loaded.functions[key] = self._load(code, kernel.name)
        return _loaded.functions[key]

    def _load(self, code: bytes, name: str) -> Any:
        with tempfile.TemporaryDirectory(dir=FOLDER) as folder:  # CuPy takes compiled code only from a file
            (path := Path(folder, name)).write_bytes(code)
            function = cupy.RawModule(path=str(path)).get_function(name)
        function.max_dynamic_shared_size_bytes = self.target.shared_bytes - function.shared_size_bytes
        return function

    @contextmanager
    def compiling(self, kernels: Iterable[Kernel]) -> Iterator[None]:
        """Compiles the kernels in the background, in order, on every core. Leaving the block cancels the rest."""
        pool = ThreadPoolExecutor(available_cores(), "compile")
        try:
            for kernel in dict.fromkeys(kernels):
                pool.submit(self.compiler.code, kernel)  # a failure is raised where the kernel is needed
            yield
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def spills(self, kernel: Kernel) -> bool:
        return bool(self.function(kernel).local_size_bytes)

    def can_run(self, launch: Launch) -> bool:
        """Whether the kernel compiles and loads, and a block has the resources for it. If not, the log says why."""
        try:
            function = self.function(launch.kernel)
            threads, shared = function.max_threads_per_block, function.max_dynamic_shared_size_bytes
            if launch.threads > threads or launch.shared_bytes > shared:
                raise ModelError(f"{launch.kernel} needs more registers or shared memory than a block has")
        except OutOfMemoryError:
            raise
        except ModelError as error:
            self.warn_once(f"dropped a candidate: {error}")
            return False
        return True

    def call(self, launch: Launch, locate: Locate | None = None) -> BoundLaunch:
        """Loads the kernel, uploads new weights and fills in the parameters. `locate` gives activations' addresses."""

        def bind(pointer: Pointer) -> int | bytes:
            if isinstance(pointer, Packed):
                if pointer not in self._constants:
                    self._constants[pointer] = self.put(pointer.data())
                return self._constants[pointer]
            assert locate
            address = locate(pointer.value if isinstance(pointer, Region) else pointer)
            if isinstance(pointer, TensorMap):
                status, encoded = driver.encode_tensor_map(pointer, address)
                _check(status)
                return encoded
            return address

        params = fill_struct(struct_type(launch.kernel.name, "Params"), launch.params, bind)
        starts_early = self.overlaps_launches and launch.kernel.starts_early
        return BoundLaunch(launch, self.function(launch.kernel), params, starts_early)

    def constant_bytes(self, constants: Iterable[Packed]) -> int:
        """The size of these constants, which must already have been uploaded."""
        return sum(self._memory[self._constants[packed]].size for packed in constants)


class Allocations:
    """Some of a `Gpu`'s memory, which can be freed together and before the rest."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self._addresses: set[int] = set()

    def allocate(self, size: int) -> int:
        self._addresses.add(address := self.gpu.allocate(size))
        return address

    def allocate_pinned(self, size: int) -> Bytes:
        array = self.gpu.allocate_pinned(size)
        self._addresses.add(array.ctypes.data)
        return array

    def free(self, address: int) -> None:
        self._addresses.remove(address)
        self.gpu.free(address)

    def free_all(self) -> None:
        for address in list(self._addresses):
            self.free(address)
