"""Gives each of a kernel's virtual registers a slot in the warp's register file.

PTX never reuses a register, and thousands of them would overflow the host's cache. Those that live inside one
straight run of statements, which is most of them, share slots.
"""

from tests.emulator import native
from tests.emulator.ptx import Body, Register, Statement, registers_in

# Two slots each: for values that the translator passes along, and for results that nobody reads.
SCRATCH = max(native.SPECIAL_REGISTERS.values()) + 1
SINK = SCRATCH + 2


def _overwrites(statement: Statement) -> list[Register]:
    if statement.guard or not statement.operands or statement.opcode.startswith(("bar", "brx", "nanosleep")):
        return []
    first = statement.operands[0]
    results = [*registers_in(first)] if isinstance(first, Register | list) else []
    return [register for register in results if register not in registers_in(statement.operands[1:])]


def allocate(body: Body, unshared: set[Register]) -> tuple[dict[Register, int], int]:
    """Each register's slot, and the first slot that is left."""
    labelled = set(body.labels.values())
    first_use: dict[Register, int] = {}
    last_use: dict[Register, int] = {}
    lasting = set(unshared)
    run_start = 0
    for index, statement in enumerate(body.statements):
        if index in labelled:
            run_start = index
        overwritten = _overwrites(statement)
        for register in registers_in([statement.guard, statement.operands]):
            if register not in first_use and register not in overwritten:
                lasting.add(register)
            if first_use.setdefault(register, index) < run_start:
                lasting.add(register)
            last_use[register] = index

    slots, end = {}, SINK + 2
    free: dict[int, list[int]] = {1: [], 2: []}
    # At one statement, registers are born before any dies, so that a result never lands on a source.
    births = [(index, False, register) for register, index in first_use.items()]
    deaths = [(index, True, register) for register, index in last_use.items() if register not in lasting]
    for _, dies, register in sorted(births + deaths):
        size = 2 if register.bits == 64 else 1
        if dies:
            free[size].append(slots[register])
        elif free[size] and register not in lasting:
            slots[register] = free[size].pop()
        else:
            slots[register], end = end, end + size
    return slots, end
