"""Estimates a launch's duration, to rank the candidates that have not been timed.

The constants are round figures for recent NVIDIA GPUs, and have not been fitted to measurements.
"""

from math import prod

from convserve.engine.cuda.launch import Launch, Spec
from convserve.engine.cuda.layout import ceil_div

LAUNCH_CYCLES = 3000  # between dependent nodes of a CUDA graph
ROUND_TRIP_CYCLES = 600

# The limits of one multiprocessor.
REGISTERS = 65536
THREADS = 1536
INSTRUCTIONS_PER_CYCLE = 128
SHARED_BYTES_PER_CYCLE = 128
L2_BYTES_PER_CYCLE = 32


def estimate_cycles(launch: Launch, spec: Spec) -> float:
    work, target = launch.work, spec.target
    blocks_in_turn = ceil_div(prod(launch.grid), target.multiprocessors)
    resident = min(
        blocks_in_turn,
        THREADS // launch.threads,
        REGISTERS // (work.registers * launch.threads),
        target.shared_bytes // max(launch.shared_bytes, 1),
    )
    # With few warps, nothing else can run while one waits at a barrier or for an operand.
    stalls = 1 + 32 / (max(resident, 1) * launch.threads)
    block = _overlapped(
        work.macs / target.macs_per_cycle,
        work.instructions / INSTRUCTIONS_PER_CYCLE,
        work.shared_traffic / SHARED_BYTES_PER_CYCLE,
        work.l2_traffic / L2_BYTES_PER_CYCLE,
    )
    busy = blocks_in_turn * block * stalls
    waiting = ceil_div(blocks_in_turn, max(resident, 1)) * work.round_trips * ROUND_TRIP_CYCLES
    memory = launch.activation_bytes(spec.batch_size) / target.memory_bytes_per_cycle
    return LAUNCH_CYCLES + _overlapped(busy, waiting, memory)


def _overlapped(*cycles: float) -> float:
    """A smooth maximum of the limits, as in a roofline with rounded corners."""
    return float(sum(limit**4 for limit in cycles) ** 0.25)
