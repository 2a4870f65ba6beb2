"""Finds the registers that a wgmma may hold, so that the interpreter can check every other use of them."""

from collections import defaultdict
from collections.abc import Iterator

from tests.emulator.ptx import Body, Register, Statement, registers_in


def watched_registers(body: Body) -> set[Register]:
    """The accumulators and A fragments of every wgmma, and all that plain `mov`s copy them from or to."""
    copies: dict[Register, list[Register]] = defaultdict(list)
    found: list[Register] = []
    for statement in body.statements:
        if statement.opcode.startswith("wgmma"):
            found += registers_in([operand for operand in statement.operands if isinstance(operand, list)])
        elif _is_copy(statement):
            target, source = statement.operands
            copies[target].append(source)
            copies[source].append(target)
    watched = set()
    while found:
        watched.add(register := found.pop())
        found += copies.pop(register, [])
    return watched


def checks(statement: Statement, watched: set[Register]) -> Iterator[tuple]:
    """The operations of runtime/warpgroups.h, with their operands, that must precede a statement."""
    if statement.opcode.startswith("wgmma") or watched.isdisjoint(registers_in(statement.operands)):
        return
    if _is_copy(statement):
        yield "watch.copy", *statement.operands
        return
    results = 1 if isinstance(statement.operands[0], Register | list) else 0
    for name, operands in ("read", statement.operands[results:]), ("write", statement.operands[:results]):
        yield from ((f"watch.{name}", register) for register in registers_in(operands) if register in watched)


def _is_copy(statement: Statement) -> bool:
    return statement.opcode.startswith("mov") and all(isinstance(o, Register) for o in statement.operands)
