"""What the planner knows about a GPU."""

from dataclasses import dataclass

from convserve.engine.errors import ModelError

KIB = 1024


@dataclass(frozen=True)
class Target:
    sm: int
    multiprocessors: int
    shared_bytes: int
    """The most shared memory that one block may have."""
    macs_per_cycle: int
    """One multiprocessor's fp16 rate with mma.sync."""
    memory_bytes_per_cycle: int

    @property
    def arch(self) -> str:
        return f"sm_{self.sm}"


# One common GPU for each architecture. The rates are rough: they only rank candidates that were not timed.
TARGETS = (
    Target(75, 40, 64 * KIB, 512, 200),  # T4
    Target(80, 108, 163 * KIB, 1024, 1100),  # A100
    Target(86, 72, 99 * KIB, 512, 350),  # A10
    Target(89, 142, 99 * KIB, 512, 350),  # L40S
    Target(90, 132, 227 * KIB, 1300, 1700),  # H100
    Target(100, 148, 227 * KIB, 1300, 4000),  # B200
    Target(120, 188, 99 * KIB, 512, 700),  # RTX PRO 6000
)


def instruction_set(sm: int) -> str:
    """What the kernels are compiled for. 90a adds wgmma, and runs on compute capability 9.0 alone."""
    return "90a" if sm == 90 else str(sm)


def named_target(arch: str) -> Target:
    for target in TARGETS:
        if target.arch == arch:
            return target
    raise ModelError(f"unknown architecture {arch!r}: use one of {', '.join(t.arch for t in TARGETS)}")


def device_target(sm: int, multiprocessors: int, shared_bytes: int, memory_bytes_per_cycle: int) -> Target:
    """The target for a real GPU: its own figures, with the tensor-core rate of the nearest earlier entry in `TARGETS`.

    If the GPU reports no bandwidth, that entry's is used too, scaled by the number of multiprocessors.
    """
    if sm < TARGETS[0].sm:
        raise ModelError(f"this GPU is sm_{sm}, and the kernels need {TARGETS[0].arch} or later")
    closest = [target for target in TARGETS if target.sm <= sm][-1]
    share = closest.memory_bytes_per_cycle * multiprocessors // closest.multiprocessors
    return Target(sm, multiprocessors, shared_bytes, closest.macs_per_cycle, memory_bytes_per_cycle or share)
