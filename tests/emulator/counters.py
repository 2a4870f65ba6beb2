"""Exact counts of what each launch did, and of the calls into CUDA. They say nothing of time."""

import ctypes
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

import numpy as np

from tests.emulator import native
from tests.emulator.translate import Program

SECTOR_BYTES = 32


@dataclass(frozen=True)
class Site:
    """One memory instruction of the PTX, summed over a launch."""

    opcode: str
    text: str
    space: str  # "global", "shared", "global->shared" (any cp.async), "local", "const" or "generic"
    bytes_per_thread: int  # for a bulk copy 16, the unit that it moves
    in_loop: bool
    in_main_loop: bool  # some loop around it contains an mma or a wgmma
    requests: int  # one each time a warp runs it with any lane active, or a thread starts a bulk copy
    wavefronts: int  # of shared memory
    ideal_wavefronts: int
    sectors: int  # of global memory, distinct within each request
    bytes_used: int  # of those sectors

    @property
    def bank_conflicts(self) -> int:
        return self.wavefronts - self.ideal_wavefronts

    @property
    def bytes_fetched(self) -> int:
        return self.sectors * SECTOR_BYTES


@dataclass(frozen=True)
class Footprint:
    """A set of global addresses, as sorted rows of (start, stop)."""

    ranges: np.ndarray

    def bytes(self, start: int = 0, size: int = 2**62) -> int:
        """How many distinct bytes it holds, in all or among the `size` bytes at address `start`."""
        return int(np.diff(self.ranges.clip(start, start + size)).sum())


@dataclass(frozen=True)
class LaunchRecord:
    name: str
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    shared_bytes: int
    started_early: bool  # as a programmatic dependent launch
    mma_macs: int
    read: Footprint
    written: Footprint
    sites: list[Site]  # those that ran, parameter loads aside


_listeners: dict[int, list[LaunchRecord]] = {}
_call_lists: dict[int, list[str]] = {}


@contextmanager
def _collecting(registry: dict[int, list]) -> Iterator[list]:
    """A new list, which is in the registry for the block."""
    items: list = []
    registry[id(items)] = items
    try:
        yield items
    finally:
        del registry[id(items)]


def listing_calls() -> AbstractContextManager[list[str]]:
    """Gives a list of the calls into CUDA that any thread makes inside the block, by their names in CuPy."""
    return _collecting(_call_lists)


def note_call(name: str) -> None:
    for names in list(_call_lists.values()):
        names.append(name)


def listening() -> AbstractContextManager[list[LaunchRecord]]:
    return _collecting(_listeners)


@contextmanager
def recording(name: str, program: Program, launch: native.Launch) -> Iterator[None]:
    """Counts the launch that runs inside the block, if anyone is listening."""
    listeners = list(_listeners.values())
    if not listeners:
        yield
        return
    counts = np.zeros(len(program.origins), [(field, np.uint64) for field in native.SITE_COUNTS])
    launch.sites = counts.ctypes.data
    launch.read, launch.written = native.runtime().new_footprint(), native.runtime().new_footprint()
    try:
        yield
    finally:
        read, written = _finish(launch.read), _finish(launch.written)
    shape = tuple(launch.grid), tuple(launch.block), launch.shared_bytes, bool(launch.starts_early)
    record = LaunchRecord(name, *shape, int(counts["macs"].sum()), read, written, [*_sites(program, counts)])
    for records in listeners:
        records.append(record)


def _finish(footprint: int) -> Footprint:
    edges = bytearray()
    receive = native.RECEIVE_EDGES(lambda address, count: edges.extend(ctypes.string_at(address, 8 * count)))
    native.runtime().finish_footprint(footprint, receive)
    return Footprint(np.frombuffer(edges, np.int64).reshape(-1, 2))


def _sites(program: Program, counts: np.ndarray) -> Iterator[Site]:
    for instruction, block, space, bytes_per_thread in program.accesses:
        requests, *costs, _ = counts[instruction].tolist()
        if requests and space != "param":
            opcode, _, _, text = program.origins[instruction]
            space = "global->shared" if opcode.startswith("cp.async") else space
            yield Site(
                opcode, text, space, bytes_per_thread, block.in_loop, block.in_main_loop, requests, *costs
            )
