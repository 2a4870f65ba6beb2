"""Devices, memory, streams, graphs and injected faults, through CuPy's own classes."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.emulator.support import Gemm, cupy, kernel, to_device

MACHINE_CODE = pytest.importorskip("tests.emulator.api").MACHINE_CODE
runtime = cupy.cuda.runtime
RuntimeFailure, DriverFailure = runtime.CUDARuntimeError, cupy.cuda.driver.CUDADriverError


def increment(array):
    kernel("threads", "increment")((1,), (array.size,), (array,))


def pinned(values):
    array = np.frombuffer(cupy.cuda.alloc_pinned_memory(4 * len(values)), np.int32, len(values))
    array[:] = values
    return array


def upload(array, host, stream):
    runtime.memcpyAsync(array.data.ptr, host.ctypes.data, host.nbytes, runtime.memcpyHostToDevice, stream.ptr)


def download(host, array, stream):
    runtime.memcpyAsync(host.ctypes.data, array.data.ptr, host.nbytes, runtime.memcpyDeviceToHost, stream.ptr)


@pytest.fixture
def stream(gpu):
    with cupy.cuda.Stream(non_blocking=True) as stream:
        yield stream


@pytest.mark.parametrize(("index", "sm", "kib"), [(0, "90", 227), (1, "86", 99), (2, "75", 64)])
def test_each_card_enforces_its_own_shared_memory_limit(emulator, index, sm, kib):
    with cupy.cuda.Device(index) as device:
        assert device.compute_capability == sm
        assert device.attributes["MaxSharedMemoryPerBlockOptin"] == kib * 1024
        assert b"emulated" in runtime.getDeviceProperties(index)["name"]
        gemm = Gemm()
        gemm.kernel.max_dynamic_shared_size_bytes = 48 * 1024
        with pytest.raises(DriverFailure, match="INVALID_VALUE"):
            gemm.launch(shared_bytes=48 * 1024 + 1)
        with pytest.raises(DriverFailure, match="INVALID_VALUE"):
            gemm.kernel.max_dynamic_shared_size_bytes = kib * 1024 + 1
        gemm.kernel.max_dynamic_shared_size_bytes = kib * 1024
        gemm.launch(shared_bytes=kib * 1024)
        assert gemm.is_right(gemm.c.get())


def test_a_block_beyond_the_launch_bounds_is_refused(gpu):
    gemm = Gemm()
    with pytest.raises(DriverFailure):
        gemm.kernel((1,), (256,), (gemm.problem,))


def test_allocations_are_counted_exactly(emulator):
    count, used = emulator.allocations(), emulator.memory_in_use()
    memory = cupy.cuda.Memory(1001)
    free, total = cupy.cuda.Device().mem_info
    assert (emulator.allocations(), emulator.memory_in_use(), total - free) == (
        count + 1,
        used + 1001,
        used + 1001,
    )
    del memory
    assert emulator.memory_in_use() == used


def test_a_copy_past_an_allocation_is_reported(emulator, stream):
    with emulator.expect_error("16 bytes at offset 0 of an allocation of 12"):
        upload(cupy.empty(3, np.int32), pinned([1, 2, 3, 4]), stream)


def test_pinned_memory_is_read_and_written_only_when_waited_for(emulator, stream):
    array, source, target = cupy.empty(1, np.int32), pinned([1]), pinned([0])
    upload(array, source, stream)
    increment(array)
    download(target, array, stream)
    source[0] = 10
    assert target == 0
    stream.synchronize()
    assert target == 11


def test_a_kernel_can_use_pinned_memory_in_place(stream):
    host = pinned([1, 2])
    kernel("threads", "increment")((1,), (2,), (np.uint64(host.ctypes.data),))
    stream.synchronize()
    assert host.tolist() == [2, 3]


@pytest.mark.parametrize(("waits", "seen"), [(True, 1), (False, 0)])
def test_a_stream_sees_anothers_work_only_up_to_an_event(emulator, stream, waits, seen):
    array, host, reader = to_device(np.zeros(1, np.int32)), pinned([-1]), cupy.cuda.Stream(non_blocking=True)
    increment(array)
    event = stream.record()
    increment(array)
    if waits:
        reader.wait_event(event)
    download(host, array, reader)
    reader.synchronize()
    assert host == seen


def test_the_default_stream_waits_for_blocking_streams(gpu):
    array = to_device(np.zeros(1, np.int32))
    with cupy.cuda.Stream():
        increment(array)
    assert array.get() == 1


def test_polling_an_event_ends_and_its_timing_repeats(emulator, stream):
    array, timings = to_device(np.zeros(1, np.int32)), []
    for _ in range(2):
        start = stream.record(cupy.cuda.Event())
        increment(array)
        end = stream.record(cupy.cuda.Event(block=True))
        with pytest.raises(RuntimeFailure, match="NotReady"):
            cupy.cuda.get_elapsed_time(start, end)
        assert [end.done, end.done] == [False, True]
        timings.append(cupy.cuda.get_elapsed_time(start, end))
    assert timings[0] == timings[1] > 0


def test_a_graph_runs_only_when_launched_and_reads_its_inputs_anew(stream):
    array, copy, source, target = (
        cupy.empty(2, np.int32),
        cupy.empty(2, np.int32),
        pinned([0]),
        pinned([9, 9]),
    )
    kernel("threads", "increment").compile()
    stream.begin_capture(runtime.streamCaptureModeThreadLocal)
    runtime.memsetAsync(array.data.ptr, 0, 8, stream.ptr)
    upload(array, source, stream)
    increment(array)
    runtime.memcpyAsync(copy.data.ptr, array.data.ptr, 8, runtime.memcpyDeviceToDevice, stream.ptr)
    download(target, copy, stream)
    graph = stream.end_capture()
    graph.upload(stream)
    stream.synchronize()
    assert target.tolist() == [9, 9]
    for value in 5, 2:
        source[0] = value
        graph.launch(stream)
        stream.synchronize()
        assert target.tolist() == [value + 1, 1]


@pytest.mark.parametrize("call", [lambda: cupy.cuda.Memory(8), runtime.deviceSynchronize])
def test_an_unsafe_call_breaks_a_capture(emulator, stream, call):
    stream.begin_capture(runtime.streamCaptureModeThreadLocal)
    with pytest.raises(RuntimeFailure, match="CaptureUnsupported"):
        call()
    with pytest.raises(RuntimeFailure, match="CaptureInvalidated"):
        stream.end_capture()


def test_another_thread_may_allocate_during_a_thread_local_capture(emulator, stream):
    stream.begin_capture(runtime.streamCaptureModeThreadLocal)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(lambda: cupy.cuda.Memory(8).size).result() == 8
    stream.end_capture()


def ptx_module(target, release="12.9"):
    return f"// Cuda compilation tools, release {release}\n.version 8.0\n.target {target}\n".encode()


def test_loading_a_module_during_another_threads_capture_is_an_error(emulator, stream):
    stream.begin_capture(runtime.streamCaptureModeRelaxed)
    with ThreadPoolExecutor(1) as pool, emulator.expect_error("another thread's capture"):
        pool.submit(cupy.cuda.Module().load, ptx_module("sm_90")).result()
    stream.end_capture()


@pytest.mark.parametrize(
    ("image", "refusal"),
    [
        (ptx_module("sm_90"), "UNSUPPORTED_PTX_VERSION"),
        (ptx_module("sm_100", "12.0"), "NO_BINARY"),
        (MACHINE_CODE + ptx_module("sm_80"), "NO_BINARY"),
        (MACHINE_CODE + ptx_module("sm_90a", "13.0"), "NO_BINARY"),
    ],
    ids=["newer PTX", "a later GPU's PTX", "another GPU's machine code", "machine code of a newer CUDA"],
)
def test_a_driver_refuses_code_that_is_not_for_it(emulator, gpu, image, refusal):
    with emulator.inject(driver=12000):
        cupy.cuda.Module().load(ptx_module("sm_80", "12.0"))
        cupy.cuda.Module().load(MACHINE_CODE + ptx_module("sm_90a"))
        with pytest.raises(DriverFailure, match=refusal):
            cupy.cuda.Module().load(image)


def test_threads_whose_streams_wait_for_each_other_lose_no_work(gpu):
    array, turn, last = to_device(np.zeros(1, np.int32)), threading.Lock(), [cupy.cuda.Event()]

    def work(_):
        with cupy.cuda.Stream(non_blocking=True) as own:
            for round_number in range(50):
                with turn:
                    own.wait_event(last[0])
                    increment(array)
                    last[0] = own.record()
                if round_number % 5 == 4:
                    own.synchronize()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert array.get() == 200


def test_kernels_compile_from_several_threads(gpu):
    kernels = [kernel("threads", "increment", f"-DCOPY={copy}") for copy in range(3)]
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(cupy.RawKernel.compile, kernels))
    array = to_device(np.zeros(1, np.int32))
    for compiled in kernels:
        compiled((1,), (1,), (array,))
    assert array.get() == 3


def test_an_illegal_address_fails_every_later_call(emulator, stream):
    array = cupy.empty(1, np.int32)
    with emulator.inject(illegal_address=True):
        increment(array)
        for call in stream.synchronize, stream.synchronize, stream.record, lambda: cupy.cuda.Memory(8):
            with pytest.raises(RuntimeFailure, match="cudaErrorIllegalAddress"):
                call()
        with pytest.raises(DriverFailure, match="CUDA_ERROR_ILLEGAL_ADDRESS"):
            increment(array)


def test_a_hang_holds_synchronize_until_it_is_lifted(emulator, stream):
    array = to_device(np.zeros(1, np.int32))
    waiter = threading.Thread(target=stream.synchronize)
    with emulator.inject(hang=True):
        increment(array)
        waiter.start()
        waiter.join(0.1)
        assert waiter.is_alive()
        assert [stream.done, stream.done] == [False, False]
    waiter.join()
    assert array.get() == 1


def test_running_out_of_memory_fails_only_that_allocation(emulator):
    with emulator.inject(out_of_memory=True), pytest.raises(RuntimeFailure, match="MemoryAllocation"):
        cupy.cuda.Memory(8)
    with pytest.raises(RuntimeFailure, match="MemoryAllocation"):
        cupy.cuda.Memory(cupy.cuda.Device().mem_info[1] + 1)
    assert cupy.cuda.Memory(8).ptr


def test_corruption_is_silent_finite_and_limited_to_the_named_kernel(emulator):
    gemm = Gemm()
    with emulator.inject(corrupt="^increment|shared=0"):
        assert gemm.is_right(gemm.run())
    with emulator.inject(corrupt="^gemm .* shared=24576"):
        assert gemm.is_right(-gemm.run())
    assert gemm.is_right(gemm.run())
