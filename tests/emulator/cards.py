"""The cards that can be emulated, with the figures that their makers publish."""

from typing import NamedTuple

KIB, MIB, GIB = 2**10, 2**20, 2**30
DEFAULT_SHARED_BYTES = 48 * KIB  # a kernel must ask for more


class Card(NamedTuple):
    sm: int
    model: str
    multiprocessors: int
    shared_bytes_per_block: int
    shared_bytes_per_multiprocessor: int
    threads_per_multiprocessor: int
    blocks_per_multiprocessor: int
    l2_bytes: int
    memory_bytes: int
    clock_khz: int
    memory_clock_khz: int
    memory_bus_bits: int

    def figures(self) -> list[tuple[str, str, int]]:
        """Each figure's name as a device attribute and as a device property, and its value."""
        block, multiprocessor = self.shared_bytes_per_block, self.shared_bytes_per_multiprocessor
        return [
            ("ComputeCapabilityMajor", "major", self.sm // 10),
            ("ComputeCapabilityMinor", "minor", self.sm % 10),
            ("MultiProcessorCount", "multiProcessorCount", self.multiprocessors),
            ("MaxSharedMemoryPerBlock", "sharedMemPerBlock", DEFAULT_SHARED_BYTES),
            ("MaxSharedMemoryPerBlockOptin", "sharedMemPerBlockOptin", block),
            ("MaxSharedMemoryPerMultiprocessor", "sharedMemPerMultiprocessor", multiprocessor),
            ("ReservedSharedMemoryPerBlock", "reservedSharedMemPerBlock", multiprocessor - block),
            ("MaxThreadsPerBlock", "maxThreadsPerBlock", 1024),
            ("MaxThreadsPerMultiProcessor", "maxThreadsPerMultiProcessor", self.threads_per_multiprocessor),
            ("MaxBlocksPerMultiprocessor", "maxBlocksPerMultiProcessor", self.blocks_per_multiprocessor),
            ("MaxRegistersPerBlock", "regsPerBlock", 65536),
            ("MaxRegistersPerMultiprocessor", "regsPerMultiprocessor", 65536),
            ("WarpSize", "warpSize", 32),
            ("L2CacheSize", "l2CacheSize", self.l2_bytes),
            ("ClockRate", "clockRate", self.clock_khz),
            ("MemoryClockRate", "memoryClockRate", self.memory_clock_khz),
            ("GlobalMemoryBusWidth", "memoryBusWidth", self.memory_bus_bits),
        ]


CARDS = {
    card.sm: card
    for card in [
        Card(75, "T4", 40, 64 * KIB, 64 * KIB, 1024, 16, 4 * MIB, 16 * GIB, 1590000, 5001000, 256),
        Card(80, "A100", 108, 163 * KIB, 164 * KIB, 2048, 32, 40 * MIB, 40 * GIB, 1410000, 1215000, 5120),
        Card(86, "A10", 72, 99 * KIB, 100 * KIB, 1536, 16, 6 * MIB, 24 * GIB, 1695000, 6251000, 384),
        Card(89, "L4", 58, 99 * KIB, 100 * KIB, 1536, 24, 48 * MIB, 24 * GIB, 2040000, 6251000, 192),
        Card(90, "H100", 132, 227 * KIB, 228 * KIB, 2048, 32, 50 * MIB, 80 * GIB, 1980000, 2619000, 5120),
        Card(100, "B200", 148, 227 * KIB, 228 * KIB, 2048, 32, 126 * MIB, 180 * GIB, 1965000, 3996000, 7680),
        Card(120, "RTX 5090", 170, 99 * KIB, 100 * KIB, 1536, 24, 96 * MIB, 32 * GIB, 2407000, 14001000, 512),
    ]
}


def card_for(sm: int) -> Card:
    """A compute capability that is not listed gets the figures of the last one before it."""
    return CARDS.get(sm) or CARDS[max(known for known in CARDS if known < sm)]._replace(
        sm=sm, model=f"sm_{sm}"
    )
