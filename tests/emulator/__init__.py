"""Emulated GPUs under the real CuPy, running the PTX that NVRTC really emits. It needs Linux and g++.

    python -m tests.emulator [--sm 90,86,75] [--faults FILE] (SCRIPT | -m MODULE | -c PROGRAM) ARGS...

is `python` with one device for each compute capability named (see cards.py). `install` does the same inside
a process, and tests/conftest.py calls it on a machine without a GPU. A fork gets a copy; a new program nothing.

What it catches
    Each of these is an `EmulatorError` that names the kernel, thread and instruction. It is raised by the
    call that waits for the work, and fails the test or the process even if it is caught.
    - An access that is out of bounds, misaligned, to freed memory or to another device's.
    - A read and a write of the same shared memory by two threads that no barrier orders. Any chain of
      `__syncthreads`, named barriers and mbarriers will do, and within a warp `__syncwarp` or any other
      collective. A lane that arrives or waits for its whole warp needs such a collective too.
    - A barrier or collective that only some threads reach, an endless loop, an unknown opcode.
    - A deadlock. The message says what each warp waits for.
    - A kernel loaded while another thread captures a graph.
    - Arguments whose sizes differ from the kernel's parameters, in a launch through CuPy.
    Other bugs show as wrong numbers. Fresh memory, and the target of an asynchronous copy until it is waited
    for, hold NaN. Blocks and warps run in random order (set EMULATOR_SEED for another). Streams run only what
    something waits for, so pinned memory that is reused early or read early holds the wrong data.
    What CUDA itself refuses (too much shared memory, a call that breaks a capture) raises CuPy's own error.

mma
    It knows m16n8k16 and m16n8k8 of fp16, and m16n8k32 and m8n8k16 of u8 by s8, whose sums are exact.
    test_fragments.py proves their layouts on CuTe's.

wgmma
    It knows m64nNk16.f32.f16.f16, and m64nNk32.s32 of u8 or s8 by s8 with both in shared memory, in PTX for
    sm_90a. test_triton.py proves its layouts on Triton's PTX.
    It refuses a swizzled matrix with a base offset, or one that starts past the first row of its pattern.
    Shared memory is aligned no better than declared, so the 128-byte swizzle needs `__align__(1024)`.
    These are errors too:
    - Using a wgmma's registers before the wait that covers it, or between it and its `wgmma.fence`. A plain
      `mov` between registers only renames one; whether ptxas can coalesce the two is for ptxas to say.
    - Writing to its matrices before each of the four warps has waited for it and then arrived at a barrier.
    - Reading a write with no barrier between them, or no `fence.proxy.async`: either the writer's, after the
      write (or the wait for its `cp.async`) and before the barrier, or each reading warp's, after the barrier.
      A bulk copy needs no fence.
    - A warpgroup whose warps differ in the wgmma instructions that they run, or in their descriptors.

Warp specialisation
    It knows `mbarrier` (init, inval, arrive, arrive.expect_tx, try_wait.parity), `bar.sync` and `bar.arrive`
    with a count, `elect.sync`, `setmaxnreg`, and bulk copies to shared memory: of bytes, of 2d to 4d tiles, and
    4d im2col. It takes the least convenient course that PTX allows. `elect.sync` picks the last lane. A
    `try_wait` for an unfinished phase fails once, and then blocks. A copy lands only when a thread is stuck
    waiting for its phase. These are errors:
    - Touching a bulk copy's target without following a wait for its phase, or ending the block before one.
    - Starting a bulk copy over memory that a thread, a wgmma or another copy may still be using.
    - Arriving in a phase, copying in it or waiting for it, without following a wait for the phase before.
    - More arrivals or bytes than a phase expects. Fewer are a deadlock.
    - A `setmaxnreg` that part of a warpgroup skips, or that ptxas would ignore for want of launch bounds.
      Asking for more registers than the block has is a deadlock.

The driver's own calls
    `driver_library()` stands for libcuda, and convserve's `driver.library()` returns it. Its calls return the
    driver's statuses, and need sm_90 for any of the following.
    - `cuTensorMapEncodeTiled` and `cuTensorMapEncodeIm2col`, for uint8 or fp16 with no interleave and zero
      fill. Rows must be as wide as their swizzle.
    - `cuLaunchKernelEx` with programmatic stream serialization. Until its own `griddepcontrol.wait`, a thread
      may write no global memory, and may only prefetch from an allocation that any kernel has written to.
      Some thread of every block must wait.

Contexts
    `contexts()` gives the cards on which the process has a context. Choosing a device makes one there. On a
    thread that has chosen none, any runtime call but a query about devices makes one on device 0, even a call
    that only frees or destroys. CUDA_VISIBLE_DEVICES (indices) is read at a process's first call. A fork
    starts with no contexts, and reads it anew. Until that call, the driver's own calls and `ctxGetCurrent`
    fail with CUDA_ERROR_NOT_INITIALIZED.

What it can't tell
    - Anything about time or ptxas: event timings and `num_regs` are made up, and `local_size_bytes` counts
      local arrays but no spills. It doesn't see ptxas move a load, or run short of registers after `setmaxnreg`.
    - Races in global memory. Blocks and launches run one after another, so a missing `__threadfence` passes.
    - A write that races with any but the latest read of a word, or a wait that a later phase can overtake,
      unless the warps happen to run in an order that shows it.
    - A missing proxy fence between a bulk copy and an earlier store or `mbarrier.init`, or a missing barrier
      between two `setmaxnreg`s.
    - Whether the copy engine does as its manual says. The tests of results in test_bulk_copies.py check that
      when they run on an H100.
    - That a real driver is of no use in a fork of a process that has already used it.
    - The last bit of an approximate instruction's result, which it computes exactly.

Counting
    with counting() as launches:
        ...
    launches[0].mma_macs, .sites, .read.bytes(address, size), .written.bytes()    # see counters.py
    Bulk copies count the bytes that they read, and not the zeros that they fill in.
    `allocations` and `memory_in_use` report on device memory. CuPy's pool is off, so they are exact.
    `with listing_calls() as names` gives the name of each call into CUDA.

Faults
    with inject(hang=True): ...    # or illegal_address=True, out_of_memory=True, corrupt=REGEX, and more in faults.py
    From outside, put the same as JSON in the `--faults` file, by renaming a finished file over it. A missing
    or empty file means no faults.

How it works
    hooks.py routes CuPy's CUDA calls to api.py, which keeps devices.py, memory.py, streams.py and kernel.py.
    libcuda.py adds the calls made through ctypes. When a kernel first runs, ptx.py parses it and translate.py
    turns it into instructions for the interpreter in runtime/, which executes each for a whole warp at once;
    watched.py adds checks around wgmma's registers. The race checks rest on runtime/ordering.h. The interpreter
    is built once, and is cached with the PTX under ~/.cache/convserve-emulator. To add an opcode, add a line to
    a table in runtime/.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tests.emulator import counters
from tests.emulator.cards import Card
from tests.emulator.counters import listing_calls
from tests.emulator.errors import EmulatorError, expect_error, take_errors
from tests.emulator.faults import inject

__all__ = [
    "EmulatorError",
    "active",
    "allocations",
    "contexts",
    "counting",
    "driver_library",
    "expect_error",
    "finish",
    "inject",
    "install",
    "listing_calls",
    "memory_in_use",
]

_api = None


def install(sms: Sequence[int | Card] = (90,)) -> None:
    """Gives this process one emulated device for each compute capability or card. Call it before importing cupy."""
    global _api
    from tests.emulator import api, hooks

    emulated = api.Api(sms)
    hooks.attach(emulated)
    _api = emulated


def active() -> bool:
    return _api is not None


def driver_library():
    """What stands for `ctypes.CDLL("libcuda.so.1")`. It has only the calls in libcuda.py."""
    from tests.emulator.libcuda import Library

    return Library(_api)


def finish() -> list[str]:
    """Runs whatever nothing has waited for, and returns the errors since the last call."""
    _api.finish_work()
    return take_errors()


def allocations(device: int = 0) -> int:
    """How many device allocations have ever been made."""
    return _api.memory.allocations[device]


def memory_in_use(device: int = 0) -> int:
    return _api.memory.in_use(device)


def contexts() -> set[int]:
    """The cards on which this process has a context, numbered as without CUDA_VISIBLE_DEVICES."""
    return set(_api.devices.cards_with_context)


@contextmanager
def counting() -> Iterator[list[counters.LaunchRecord]]:
    """Gives a list with a record of each launch made inside the block, complete when the block ends."""
    _api.finish_work()
    with counters.listening() as records:
        yield records
        _api.finish_work()
