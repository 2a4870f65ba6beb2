"""The GPU itself: memory, streams, kernels and graphs. Nothing else imports CuPy."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convserve.engine.cores import available_cores
from convserve.engine.cuda.cache import writable_folder
from convserve.engine.cuda.launch import Launch, Packed, Pointer, Region, Scratch, fill_struct
from convserve.engine.cuda.source import COMPILER_OPTIONS, Kernel, struct_type
from convserve.engine.cuda.targets import device_target
from convserve.engine.errors import DeviceError, ModelError
from convserve.engine.graph import Value

# CuPy cannot be imported unless it can create its cache, which a read-only home would prevent.
if "CUPY_CACHE_DIR" not in os.environ:
    os.environ["CUPY_CACHE_DIR"] = str(writable_folder("kernels"))

import cupy

_cuda = cupy.cuda.runtime
_CUDA_ERRORS = (_cuda.CUDARuntimeError, cupy.cuda.driver.CUDADriverError)
_OUT_OF_MEMORY = 2  # in both APIs

# Freeing memory synchronises the device, which could invalidate another thread's capture.
_no_capture = threading.Lock()
# By device. Models share their kernels, so reloading one compiles and loads nothing.
_functions: dict[tuple[int, Kernel], Any] = {}
_compiling: dict[tuple[int, Kernel], threading.Lock] = {}

Bytes = NDArray[np.uint8]
Locate = Callable[[Value | Scratch], int]


def device_count() -> int:
    try:
        return int(_cuda.getDeviceCount())
    except _CUDA_ERRORS as error:
        raise ModelError(f"CUDA found no driver or no GPU ({error})") from None


@dataclass(frozen=True)
class Call:
    """A launch with its kernel loaded and its addresses filled in."""

    launch: Launch
    function: Any
    params: NDArray[np.void]


class Event:
    """A point in a stream's work."""

    def __init__(self, stream: "Stream", timed: bool) -> None:
        # A blocking event puts the waiting thread to sleep, where the default would spin on a core.
        self.handle = cupy.cuda.Event(block=True, disable_timing=not timed)
        self.handle.record(stream.handle)

    def wait(self) -> None:
        self.handle.synchronize()

    def ms_since(self, earlier: "Event") -> float:
        self.wait()
        return float(cupy.cuda.get_elapsed_time(earlier.handle, self.handle))


class Stream:
    """Queues work, and returns at once. Host memory must stay as it is until its copy has run."""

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

    def run(self, call: Call) -> None:
        launch = call.launch
        with self.handle:
            call.function(launch.grid, (launch.threads,), (call.params,), shared_mem=launch.shared_bytes)

    def capture(self, calls: Iterable[Call]) -> Any:
        """A CUDA graph of the calls, which are not run. It holds addresses, and keeps nothing alive."""
        with _no_capture:
            # Relaxed, because the garbage collector may free some other memory on this thread meanwhile.
            self.handle.begin_capture(_cuda.streamCaptureModeRelaxed)
            try:
                for call in calls:
                    self.run(call)
            finally:
                graph = self.handle.end_capture()
        graph.upload(self.handle)
        return graph

    def replay(self, graph: Any) -> None:
        graph.launch(self.handle)

    def time(self, graph: Any, repeats: int) -> list[float]:
        """Milliseconds for each replay. One more runs first, to give the host a head start."""
        marks = []
        for _ in range(repeats + 1):
            self.replay(graph)
            marks.append(self.mark(timed=True))
        return [end.ms_since(start) for start, end in pairwise(marks)]

    def mark(self, timed: bool = False) -> Event:
        return Event(self, timed)

    def wait_for(self, event: Event) -> None:
        self.handle.wait_event(event.handle)

    def finish(self) -> None:
        self.mark().wait()

    def read(self, source: int, size: int) -> Bytes:
        data = np.empty(size, np.uint8)
        self.download(data, source)
        self.finish()
        return data


class Gpu:
    """One owner's use of a device. It holds what it allocates until `close`. Use it inside `active`."""

    def __init__(self, index: int) -> None:
        self.index = index
        self._memory: dict[int, Any] = {}
        self._pinned: list[Any] = []
        self._constants: dict[Packed, int] = {}
        with self.active():
            device = cupy.cuda.Device(index)
            self.name: str = _cuda.getDeviceProperties(index)["name"].decode()
            self.target = device_target(
                int(device.compute_capability),
                device.attributes["MultiProcessorCount"],
                device.attributes["MaxSharedMemoryPerBlockOptin"],
            )
            self.software = f"driver {_cuda.driverGetVersion()}, NVRTC {cupy.cuda.nvrtc.getVersion()}"
            self.stream = Stream()

    @contextmanager
    def active(self) -> Iterator[None]:
        """Makes this the thread's device, and turns CUDA's errors into ours."""
        try:
            # Selecting a device takes memory on it, so device 0 is put back only if the thread was using it.
            previous = _cuda.getDevice() if cupy.cuda.driver.ctxGetCurrent() else self.index
            _cuda.setDevice(self.index)
            try:
                yield
            finally:
                _cuda.setDevice(previous)
        except _CUDA_ERRORS as error:
            if error.status == _OUT_OF_MEMORY:
                raise ModelError(
                    f"cuda:{self.index} is out of memory; a smaller batch size needs less"
                ) from None
            if self._still_works():
                raise ModelError(f"cuda:{self.index} cannot run the model: {error}") from error
            raise DeviceError(f"cuda:{self.index} failed: {error}") from error

    def _still_works(self) -> bool:
        """After a fault, such as an illegal address, every call fails."""
        try:
            self.stream.handle.synchronize()
        except (AttributeError, *_CUDA_ERRORS):  # there is no stream if the device failed from the start
            return False
        return True

    def allocate(self, size: int) -> int:
        memory = cupy.cuda.Memory(size)
        self._memory[memory.ptr] = memory
        return int(memory.ptr)

    def allocate_pinned(self, size: int) -> Bytes:
        """Host memory that copies without the CPU's help."""
        self._pinned.append(cupy.cuda.PinnedMemoryPointer(cupy.cuda.PinnedMemory(size), 0))
        return np.frombuffer(self._pinned[-1], np.uint8, size)

    def free(self, address: int) -> None:
        with _no_capture:
            del self._memory[address]

    def close(self) -> None:
        with _no_capture:
            self._memory.clear()
            self._pinned.clear()
        self._constants.clear()

    @property
    def allocated_bytes(self) -> int:
        return sum(memory.size for memory in list(self._memory.values()))

    def put(self, data: Bytes) -> int:
        address = self.allocate(data.size)
        self.stream.upload(address, data)
        self.stream.finish()
        return address

    def function(self, kernel: Kernel) -> Any:
        """Compiled and loaded. A kernel that another thread is compiling is waited for."""
        with _compiling.setdefault((self.index, kernel), threading.Lock()):
            if (self.index, kernel) not in _functions:
                _functions[self.index, kernel] = self._compile(kernel)
        return _functions[self.index, kernel]

    def _compile(self, kernel: Kernel) -> Any:
        function = cupy.RawKernel(kernel.source, kernel.name, COMPILER_OPTIONS)
        with self.active():
            try:
                function.compile()
            except cupy.cuda.compiler.CompileException as error:
                reason = " ".join(str(error).split())
                raise ModelError(f"{kernel} does not compile for {self.target.arch}: {reason}") from None
            function.max_dynamic_shared_size_bytes = self.target.shared_bytes - function.shared_size_bytes
        return function

    @contextmanager
    def compiling(self, kernels: Iterable[Kernel]) -> Iterator[None]:
        """Compiles ahead of need, in order and on every core, until the block ends."""
        pool = ThreadPoolExecutor(available_cores(), "compile")
        try:
            for kernel in dict.fromkeys(kernels):
                pool.submit(
                    self.function, kernel
                )  # a failure recurs, and is raised, where the kernel is needed
            yield
        finally:
            pool.shutdown(cancel_futures=True)

    def spills(self, kernel: Kernel) -> bool:
        return bool(self.function(kernel).local_size_bytes)

    def call(self, launch: Launch, locate: Locate | None = None) -> Call:
        """Uploads the launch's weights, unless they are here already. `locate` places its activations."""

        def address(pointer: Pointer) -> int:
            if not isinstance(pointer, Packed):
                assert locate
                return locate(pointer.value if isinstance(pointer, Region) else pointer)
            if pointer not in self._constants:
                self._constants[pointer] = self.put(pointer.data())
            return self._constants[pointer]

        params = fill_struct(struct_type(launch.kernel.name, "Params"), launch.params, address)
        return Call(launch, self.function(launch.kernel), params)

    def constant_bytes(self, launch: Launch) -> int:
        """The size of the weights of a launch that has been made a call."""
        packed = {pointer for pointer in launch.pointers if isinstance(pointer, Packed)}
        return sum(self._memory[self._constants[pointer]].size for pointer in packed)
