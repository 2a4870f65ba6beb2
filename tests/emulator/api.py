"""The CUDA runtime and driver calls that CuPy makes. hooks.py finds each by its CuPy name."""

import ctypes
import functools
import itertools
import re
import threading
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from cupy_backends.cuda.api import driver, runtime

from tests.emulator import errors, faults
from tests.emulator.cards import Card
from tests.emulator.devices import Devices
from tests.emulator.errors import EmulatorError, driver_error, runtime_error
from tests.emulator.kernel import Kernel, Shape, load_variables
from tests.emulator.memory import LARGEST_ALLOCATION, Memory
from tests.emulator.ptx import parse_module
from tests.emulator.streams import Action, Capture, Event, Position, Stream, this_thread

_ATTRIBUTES = vars(runtime) | {
    "cudaDevAttrComputeCapabilityMajor": 75,
    "cudaDevAttrComputeCapabilityMinor": 76,
}
MACHINE_CODE = b"// in place of machine code\n"
_OLDEST_DRIVER = (
    13000  # a machine that runs PyTorch's current wheels has no older, and may have only their NVRTC
)
_COPY_MILLISECONDS = 0.001
_REGISTERS_PER_THREAD = 64  # made up: PTX doesn't say


def _pageable(address: int, size: int) -> np.ndarray:
    return np.frombuffer((ctypes.c_char * size).from_address(address), np.uint8)


class Api:
    def __init__(self, sms: Sequence[int | Card]) -> None:
        self.devices = Devices(sms)
        self.memory = Memory()
        self._default_streams = [Stream(device, blocking=True) for device in range(len(sms))]
        self._streams: dict[int, Stream] = {}
        self._objects: dict[int, object] = {}  # events, graphs, modules and kernels
        self._handles = itertools.count(0x1000, 16)
        self._postponed: list = []
        self.argument_sizes = threading.local()

    def _add(self, thing: object) -> int:
        handle = next(self._handles)
        self._objects[handle] = thing
        return handle

    def _get(self, handle: int):
        if handle not in self._objects:
            raise runtime_error(errors.INVALID_HANDLE)
        return self._objects[handle]

    # Devices

    def driverGetVersion(self):
        return faults.current().driver or max(driver.get_build_version(), _OLDEST_DRIVER)

    def runtimeGetVersion(self):
        return driver.get_build_version()

    def getDeviceCount(self):
        return len(self.devices.visible())

    def getDevice(self):
        self.devices.visible()
        return self.devices.current or 0

    ctxGetDevice = getDevice

    def setDevice(self, device):
        self.devices.choose(device)

    def _ensure_context(self):
        self.devices.ensure_context()

    def ctxGetCurrent(self):
        if not self.devices.driver_started:
            raise driver_error(errors.NOT_INITIALIZED)
        return 0 if self.devices.current is None else 1 + self.devices.current

    def deviceGetAttribute(self, attribute, device):
        for name, _, value in self.devices.card(device).figures():
            if _ATTRIBUTES[f"cudaDevAttr{name}"] == attribute:
                return value
        raise runtime_error(errors.INVALID_VALUE)

    def getDeviceProperties(self, device):
        card = self.devices.card(device)
        return {
            "name": f"NVIDIA {card.model} (emulated)".encode(),
            "totalGlobalMem": card.memory_bytes,
            **{name: value for _, name, value in card.figures()},
        }

    def deviceCanAccessPeer(self, device, peer):
        return 0

    def deviceSynchronize(self):
        streams = self._streams_of(self.getDevice())
        self._refuse_during([stream.capture for stream in streams if stream.capture])
        for stream in streams:
            stream.end().wait()

    # Memory

    def memGetInfo(self):
        total = faults.current().memory_bytes or self.devices.card(self.getDevice()).memory_bytes
        return total - self.memory.in_use(self.getDevice()), total

    def malloc(self, size):
        self._refuse_if_capturing()
        if faults.current().out_of_memory or size > min(self.memGetInfo()[0], LARGEST_ALLOCATION):
            raise runtime_error(errors.OUT_OF_MEMORY)
        return self.memory.allocate(size, self.getDevice()) if size else 0

    def free(self, address):
        if address:
            self._release(self.memory.free, address, self.memory.device_of(address))

    def hostAlloc(self, size, flags):
        self._refuse_if_capturing()
        return self.memory.allocate_pinned(size)

    def freeHost(self, address):
        self._release(self.memory.free_pinned, address, None)

    def _release(self, release, address: int, device: int | None) -> None:
        """Freeing waits for queued work, unless the garbage collector has interrupted that very work."""
        self._postponed.append((release, address, device))
        if this_thread.working or faults.current().hang or faults.context_lost:
            return
        self._refuse_if_capturing()
        due, self._postponed = self._postponed, []
        for release, address, device in due:
            for stream in self._streams_of(device):
                stream.end().wait()
            release(address)

    def pointerGetAttributes(self, address):
        device = self.memory.device_of(address)
        kind = self.pointerGetMemoryType(address)
        host = address if kind == runtime.memoryTypeHost else 0
        return runtime.PointerAttributes(device or 0, address if kind else 0, host, kind)

    def pointerGetMemoryType(self, address):
        if self.memory.device_of(address) is not None:
            return runtime.memoryTypeDevice
        pinned = self.memory.view(address, 0) is not None
        return runtime.memoryTypeHost if pinned else runtime.memoryTypeUnregistered

    def memcpyAsync(self, target, source, size, kind, stream):
        if size == 0:
            return
        on_device = [self.memory.device_of(address) is not None for address in (source, target)]
        to, data = self.memory.view(target, size), self.memory.view(source, size)
        if kind not in (runtime.memcpyDefault, 2 * on_device[0] + on_device[1]):
            raise EmulatorError(f"a copy of kind {kind} from {source:#x} to {target:#x}")
        if to is None or data is None:
            self._refuse_during([capture] if (capture := self._stream(stream).capture) else [])
        # Ordinary host memory is read before the call returns, and written before it returns.
        staged = _pageable(source, size).copy() if data is None else None

        def copy() -> float:
            destination = _pageable(target, size) if to is None else self.memory.view(target, size)
            values = self.memory.view(source, size) if staged is None else staged
            if destination is None or values is None:
                raise EmulatorError("a copy uses pinned memory that was freed")
            destination[:] = values
            return _COPY_MILLISECONDS

        if to is None:
            self.streamSynchronize(stream)
            copy()
        else:
            self._submit(stream, copy)

    def memcpy2DAsync(self, target, target_pitch, source, source_pitch, width, height, kind, stream):
        if width > min(target_pitch, source_pitch):
            raise runtime_error(errors.INVALID_VALUE)
        for row in range(height):
            self.memcpyAsync(target + row * target_pitch, source + row * source_pitch, width, kind, stream)

    def memcpy(self, target, source, size, kind):
        # From ordinary memory to the device, CUDA returns once the data is staged, not once it has arrived.
        staged = self.pointerGetMemoryType(source) == runtime.memoryTypeUnregistered
        self.streamSynchronize(0)
        self.memcpyAsync(target, source, size, kind, 0)
        if not staged and runtime.memoryTypeHost in map(self.pointerGetMemoryType, (source, target)):
            self.streamSynchronize(0)

    def memsetAsync(self, address, value, size, stream):
        def fill() -> float:
            self.memory.view(address, size)[:] = value & 0xFF
            return _COPY_MILLISECONDS

        if size:
            if self.memory.view(address, size) is None:
                raise runtime_error(errors.INVALID_VALUE)
            self._submit(stream, fill)

    def memset(self, address, value, size):
        self.memsetAsync(address, value, size, 0)

    # Streams

    def _stream(self, handle: int) -> Stream:
        if handle in (0, runtime.streamLegacy):
            return self._default_streams[self.getDevice()]
        if handle not in self._streams:
            raise runtime_error(errors.INVALID_HANDLE)
        return self._streams[handle]

    def _streams_of(self, device: int | None = None) -> list[Stream]:
        streams = [*self._default_streams, *self._streams.copy().values()]
        return [stream for stream in streams if device in (None, stream.device)]

    def _submit(self, handle: int, action: Action, after: Sequence[Position] = ()) -> Position | None:
        stream = self._stream(handle)
        if stream.capture:
            if stream.capture.invalidated:
                raise runtime_error(errors.CAPTURE_INVALIDATED)
            stream.capture.actions.append(action)
            return None
        # The default stream and the blocking streams wait for each other.
        default = self._default_streams[stream.device]
        others = self._streams_of(stream.device) if stream is default else [default] * stream.blocking
        return stream.enqueue(action, [*after, *(o.end() for o in others if o.blocking and o is not stream)])

    def finish_work(self, abandon: bool = False) -> None:
        """Runs or drops whatever is still queued. Errors are recorded, not raised."""
        for stream in self._streams_of():
            injected = faults.current()
            if abandon or injected.hang or injected.illegal_address or faults.context_lost:
                stream.abandon()
            try:
                stream.end().wait()
            except EmulatorError:
                abandon = True
                stream.abandon()

    def streamCreateWithFlags(self, flags):
        handle = next(self._handles)
        self._streams[handle] = Stream(self.getDevice(), blocking=not flags & runtime.streamNonBlocking)
        return handle

    def streamCreate(self):
        return self.streamCreateWithFlags(0)

    def streamCreateWithPriority(self, flags, priority):
        return self.streamCreateWithFlags(flags)

    def streamGetFlags(self, stream):
        return 0 if self._stream(stream).blocking else runtime.streamNonBlocking

    def streamDestroy(self, stream):
        if self._stream(stream).end().reached():  # otherwise its work must still run
            del self._streams[stream]

    def streamSynchronize(self, stream):
        self._refuse_during([capture] if (capture := self._stream(stream).capture) else [])
        self._submit(stream, float).wait()

    def streamQuery(self, stream):
        return self._poll(self._stream(stream).end())

    def _poll(self, position: Position | None) -> int:
        """Unfinished work is reported so once, and then runs, so that polling ends."""
        if position is None or position.reached():
            return 0
        if not faults.current().hang:
            position.wait()
        return errors.NOT_READY

    def streamWaitEvent(self, stream, event, flags=0):
        waiter, event = self._stream(stream), self._get(event)
        if event.capture and event.capture.origin.capture is event.capture:
            waiter.capture = event.capture
        elif event.position and waiter.capture:
            waiter.capture.invalidated = True
            raise runtime_error(errors.CAPTURE_ISOLATION)
        elif event.position:
            self._submit(stream, float, [event.position])

    # Events

    def eventCreateWithFlags(self, flags):
        return self._add(Event(self.getDevice(), timed=not flags & runtime.eventDisableTiming))

    def eventCreate(self):
        return self.eventCreateWithFlags(0)

    def eventDestroy(self, handle):
        self._objects.pop(handle, None)

    def eventRecord(self, event, stream):
        event, recorder = self._get(event), self._stream(stream)
        if event.device != recorder.device:
            raise runtime_error(errors.INVALID_HANDLE)

        def stamp() -> float:
            event.milliseconds = recorder.milliseconds
            return 0.0

        event.capture = recorder.capture
        event.position = None if recorder.capture else self._submit(stream, stamp)

    def _recorded(self, handle: int) -> Position | None:
        if self._get(handle).capture:
            raise runtime_error(errors.CAPTURED_EVENT)
        return self._get(handle).position

    def eventSynchronize(self, event):
        if position := self._recorded(event):
            position.wait()

    def eventQuery(self, event):
        return self._poll(self._recorded(event))

    def eventElapsedTime(self, start, end):
        for event in start, end:
            if not (self._get(event).timed and self._recorded(event)):
                raise runtime_error(errors.INVALID_HANDLE)
            if not self._recorded(event).reached():
                raise runtime_error(errors.NOT_READY)
        return max(self._get(end).milliseconds - self._get(start).milliseconds, _COPY_MILLISECONDS)

    # Graphs

    def _refuse_during(self, captures: list[Capture]) -> None:
        for capture in captures:
            capture.invalidated = True
        if captures:
            raise runtime_error(errors.CAPTURE_UNSUPPORTED)

    def _refuse_if_capturing(self) -> None:
        """For the calls that CUDA deems unsafe while a capture is open."""
        captures = [stream.capture for stream in self._streams_of() if stream.capture]
        own = [c for c in captures if c.thread == threading.get_ident()]
        strict = [c for c in own if c.mode != runtime.streamCaptureModeRelaxed]
        self._refuse_during(strict + [c for c in captures if c.mode == runtime.streamCaptureModeGlobal])

    def streamBeginCapture(self, stream, mode=runtime.streamCaptureModeRelaxed):
        origin = self._stream(stream)
        if origin in self._default_streams:
            raise runtime_error(errors.CAPTURE_UNSUPPORTED)
        if origin.capture:
            raise runtime_error(errors.ILLEGAL_STATE)
        origin.capture = Capture(threading.get_ident(), mode, origin)

    def streamIsCapturing(self, stream):
        return self._stream(stream).capture is not None

    def streamEndCapture(self, stream):
        capture = self._stream(stream).capture
        if capture is None:
            raise runtime_error(errors.ILLEGAL_STATE)
        for member in self._streams_of():
            if member.capture is capture:
                member.capture = None
        if capture.invalidated:
            raise runtime_error(errors.CAPTURE_INVALIDATED)
        return self._add(capture.actions)

    def graphInstantiate(self, graph):
        return self._add(self._get(graph))

    def graphUpload(self, graph, stream):
        self._get(graph)

    def graphLaunch(self, graph, stream):
        actions = self._get(graph)
        self._submit(stream, lambda: sum(action() for action in actions))

    graphDestroy = graphExecDestroy = eventDestroy

    # Kernels

    def _refuse_during_anothers_capture(self) -> None:
        captures = [stream.capture for stream in self._streams_of(self.getDevice())]
        if any(capture and capture.thread != threading.get_ident() for capture in captures):
            raise EmulatorError(
                "a kernel was loaded during another thread's capture, which may invalidate it"
            )

    def _refuse_incompatible(self, image: bytes) -> None:
        """NVIDIA's rules for which code loads on which card and, if a version is injected, which driver."""
        machine_code, sm = image.startswith(MACHINE_CODE), self.devices.card(self.getDevice()).sm
        if target := re.search(rb"\.target sm_(\d+)(a?)", image):
            built_for = int(target[1])
            if (
                not built_for
                <= sm
                <= (built_for if target[2] else built_for // 10 * 10 + 9 if machine_code else sm)
            ):
                raise driver_error(errors.NO_BINARY_FOR_GPU)
        if (version := faults.current().driver) and (release := re.search(rb"release (\d+)\.(\d+)", image)):
            needed = 1000 * int(release[1]) + (0 if machine_code else 10 * int(release[2]))
            if version < needed:
                raise driver_error(
                    errors.NO_BINARY_FOR_GPU if machine_code else errors.UNSUPPORTED_PTX_VERSION
                )

    def moduleLoad(self, filename):
        return self.moduleLoadData(Path(filename).read_bytes())

    def moduleLoadData(self, image):
        self._refuse_during_anothers_capture()
        self._refuse_incompatible(image)
        if image.startswith(b"\x7fELF"):
            raise EmulatorError("a module was loaded as machine code; the emulator runs only PTX")
        entries, device = parse_module(image.decode()), self.getDevice()
        variables = load_variables(entries, self.memory, device)
        kernels = {
            name: self._add(Kernel(entry, variables, self.memory, device, self.devices.card(device)))
            for name, entry in entries.items()
        }
        return self._add(SimpleNamespace(kernels=kernels, variables=variables))

    def moduleUnload(self, module):
        for handle in self._objects.pop(module).kernels.values():
            del self._objects[handle]

    def moduleGetFunction(self, module, name):
        self._refuse_during_anothers_capture()  # by default, CUDA puts off the loading until now
        if name not in self._get(module).kernels:
            raise driver_error(errors.NOT_FOUND, name)
        return self._get(module).kernels[name]

    def moduleGetGlobal(self, module, name):
        if name not in self._get(module).variables:
            raise driver_error(errors.NOT_FOUND, name)
        return self._get(module).variables[name]

    def funcGetAttribute(self, attribute, function):
        kernel = self._get(function)
        starved = faults.current().starved == kernel.name
        return {
            driver.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK: 0 if starved else kernel.entry.max_threads,
            driver.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES: kernel.static_shared_bytes,
            driver.CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES: kernel.local_bytes,
            driver.CU_FUNC_ATTRIBUTE_NUM_REGS: _REGISTERS_PER_THREAD,
            driver.CU_FUNC_ATTRIBUTE_PTX_VERSION: kernel.card.sm,
            driver.CU_FUNC_ATTRIBUTE_BINARY_VERSION: kernel.card.sm,
            driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES: kernel.dynamic_shared_limit,
        }.get(attribute, 0)

    def funcSetAttribute(self, function, attribute, value):
        if attribute == driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES:
            self._get(function).allow_dynamic_shared(value)

    def launchKernel(self, function, gx, gy, gz, bx, by, bz, shared_bytes, stream, arguments, extra):
        self.launch(function, (gx, gy, gz), (bx, by, bz), shared_bytes, stream, arguments, starts_early=False)

    def launch(
        self,
        function: int,
        grid: Shape,
        block: Shape,
        shared_bytes: int,
        stream: int,
        arguments: int,
        starts_early: bool,
    ) -> None:
        """`starts_early` makes it a programmatic dependent launch."""
        kernel = self._get(function)
        if not kernel.device == self.getDevice() == self._stream(stream).device:
            raise driver_error(errors.INVALID_HANDLE, "the kernel, stream and thread differ in their device")
        if faults.current().starved == kernel.name:
            raise driver_error(errors.OUT_OF_RESOURCES)
        kernel.check_launch(grid, block, shared_bytes)
        if (sizes := vars(self.argument_sizes).pop("sizes", None)) is not None:
            kernel.check_arguments(sizes)
        values = kernel.copy_arguments(arguments)
        self._submit(stream, functools.partial(kernel.run, grid, block, shared_bytes, values, starts_early))
