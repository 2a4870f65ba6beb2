"""A kernel's control flow: its basic blocks, their loops, and the order to lay them out in."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from tests.emulator.ptx import Body


class Block(NamedTuple):
    statements: range
    falls_through: bool  # to the statement after its last
    in_loop: bool
    in_main_loop: bool  # some loop around it contains an mma or a wgmma


def arrange(body: Body) -> list[Block]:
    """The blocks, each after all that lead to it except by going round a loop, and with loops unbroken.

    The interpreter runs a warp's earliest lanes first, so in this order divergent lanes meet again as soon as
    their paths join. In NVRTC's order, where rare paths come last, the other lanes would run on alone.
    """
    statements = body.statements
    jumps = {
        index for index, s in enumerate(statements) if s.opcode.startswith(("bra", "brx", "ret", "exit"))
    }
    starts = sorted({0, len(statements), *body.labels.values(), *(index + 1 for index in jumps)})
    stops = dict(itertools.pairwise(starts))
    falling = {start for start, stop in stops.items() if stop - 1 not in jumps or statements[stop - 1].guard}

    successors = {start: {stop} if start in falling else set() for start, stop in stops.items()}
    for start, stop in stops.items():
        if stop - 1 in jumps and (operands := statements[stop - 1].operands):
            labels = body.branch_tables.get(operands[-1], operands[-1:])
            successors[start].update(body.labels[label] for label in labels)
    multiplying = {
        a for a, b in stops.items() if any(s.opcode.startswith(("mma", "wgmma.mma")) for s in statements[a:b])
    }

    def lay_out(blocks: list[int], in_loop: bool, in_main_loop: bool) -> Iterator[Block]:
        for group in _components(blocks, successors):
            head = group[0]
            if len(group) == 1 and head not in successors[head]:
                yield Block(range(head, stops[head]), head in falling, in_loop, in_main_loop)
                continue
            # A loop starts where it is entered. Without that block, what remains are its inner loops.
            entered = set().union({0}, *(successors[block] for block in stops.keys() - group))
            head = min(entered.intersection(group), default=head)
            main = in_main_loop or not multiplying.isdisjoint(group)
            yield Block(range(head, stops[head]), head in falling, True, main)
            yield from lay_out([block for block in group if block != head], True, main)

    return list(lay_out(list(stops), False, False))


def _components(blocks: list[int], successors: dict[int, set[int]]) -> list[list[int]]:
    """Groups the blocks that can reach each other; a group comes before those that it reaches."""
    reach = {block: 1 << index for index, block in enumerate(blocks)}
    before = None
    while reach != before:
        before = dict(reach)
        for block in reversed(blocks):
            for successor in successors[block]:
                reach[block] |= reach.get(successor, 0)
    groups: dict[int, list[int]] = {}
    for block in sorted(blocks, key=lambda block: -reach[block].bit_count()):
        groups.setdefault(reach[block], []).append(block)
    return list(groups.values())
