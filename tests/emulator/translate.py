"""Translates a kernel's statements into the interpreter's instructions.

Most statements are one line of the tables in runtime/, found by name. The methods here cover the statements
whose operands have a shape of their own, or that become several instructions.
"""

import functools
import itertools
import re
import struct
from dataclasses import dataclass
from typing import NamedTuple

from tests.emulator import native
from tests.emulator.errors import EmulatorError
from tests.emulator.flow import Block, arrange
from tests.emulator.native import ZERO
from tests.emulator.ptx import Address, Body, Negated, Operand, Register, Statement, bits_of
from tests.emulator.registers import SCRATCH, SINK, allocate
from tests.emulator.watched import checks, watched_registers

# Hints for caches, for ordering or for precision, none of which the interpreter can use.
_IGNORED = re.compile(
    r"ftz|rn|approx|full|uni|sync|aligned|noftz|nc|ca|cg|cs|lu|cv|wb|wt|volatile|weak|relaxed|acquire|release"
    r"|acq_rel|cta|gpu|sys|L1::\w+|L2::(\d+B|evict_\w+)"
)
_NO_EFFECT = {"membar", "nanosleep"}
_BULK_COPY = re.compile(
    r"cp\.async\.bulk(\.tensor\.(?P<rank>[234])d)?\.shared(::cluster)?\.global(\.tile|(?P<im2col>\.im2col))?"
    r"\.mbarrier::complete_tx::bytes"
)
_SYNONYMS = {"barrier": "bar", "ldu": "ld", "red": "atom"}
_UNSIGNED_COMPARISONS = {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}
_MIRRORED_COMPARISONS = {"gt": "lt", "ge": "le", "gtu": "ltu", "geu": "leu"}
_WRAPPING = {"mov", "add", "sub", "neg", "mul.lo", "mad.lo", "and", "or", "xor", "not", "shl", "selp"}


class Access(NamedTuple):
    """A memory instruction, for the counters."""

    instruction: int
    block: Block
    space: str
    bytes_per_thread: int


@dataclass
class Program:
    code: bytes
    constants: list[int]
    first_constant: int
    origins: list[Statement]  # of each instruction
    accesses: list[Access]
    has_warpgroups: bool


def literal(text: str, type_name: str = "b64") -> int:
    """The bits of a PTX number."""
    if text[:2] in ("0f", "0F", "0d", "0D"):
        return int(text[2:], 16)
    if "." in text:
        return int.from_bytes(struct.pack("<d" if type_name == "f64" else "<f", float(text)), "little")
    return int(text.rstrip("U"), 0) % 2**64


@functools.cache
def _split(opcode: str) -> tuple[str, ...]:
    root, *modifiers = opcode.replace("::cta", "").split(".")
    return _SYNONYMS.get(root, root), *(word for word in modifiers if not _IGNORED.fullmatch(word))


@functools.cache
def _find(name: str) -> tuple[int, int]:
    """An operation's number and rounding mode."""
    operations = native.operations()
    if name in operations:
        return operations[name], 0
    *words, type_name = name.split(".")
    rounding = next((word for word in words if word in native.ROUNDINGS), "rn")
    stem = ".".join(word for word in words if word != rounding)
    spellings = [type_name]
    if type_name == "f16":
        spellings.append("f16x2")
    if re.fullmatch(r"[bsu]\d+", type_name):
        spellings += [f"b{type_name[1:]}"] + [f"u{type_name[1:]}"] * (type_name[0] == "b")
    if stem in ("mov", "selp") or (stem in _WRAPPING and type_name[0] != "f"):
        spellings.append(f"b{max(32, bits_of(type_name))}")
    for spelling in spellings:
        if f"{stem}.{spelling}" in operations:
            return operations[f"{stem}.{spelling}"], native.ROUNDINGS.index(rounding)
    raise NotImplementedError(f"unknown opcode {name}")


def _take(words: list[str], choices, default: str = "") -> str:
    """Removes and returns the modifier that is one of `choices`."""
    for word in words:
        if word in choices:
            words.remove(word)
            return word
    return default


def _flat(operand: Operand) -> list[Operand]:
    return operand if isinstance(operand, list) else [operand]


def translate(name: str, body: Body, symbols: dict[str, int]) -> Program:
    return _Translator(body, symbols).translate(name)


class _Translator:
    def __init__(self, body: Body, symbols: dict[str, int]) -> None:
        self.body, self.symbols = body, symbols
        self.watched = watched_registers(body)
        self.has_warpgroups = any(s.opcode.startswith(("wgmma", "setmaxnreg")) for s in body.statements)
        self.slots, self.first_constant = allocate(body, self.watched)
        self.constants: dict[int, int] = {}
        self.instructions: list[tuple[list, list]] = []
        self.origins: list[Statement] = []
        self.accesses: list[Access] = []

    def translate(self, name: str) -> Program:
        blocks, end = arrange(self.body), len(self.body.statements)
        starts = {}
        for block, following in itertools.zip_longest(blocks, [b.statements.start for b in blocks[1:]]):
            starts[block.statements.start] = len(self.instructions)
            for index in block.statements:
                self.block, self.statement = block, self.body.statements[index]
                try:
                    self.dispatch()
                except (NotImplementedError, TypeError, ValueError) as error:
                    raise EmulatorError(
                        f"{name}: can't translate `{self.statement.text}`: {error}"
                    ) from error
            self.guard = None
            if block.falls_through and block.statements.stop != following:
                self.emit("bra", immediates=(block.statements.stop, 0))
        starts[end] = len(self.instructions)
        self.emit("ret")

        code = bytearray()
        for fields, (first, second) in self.instructions:
            # Until now a branch has named a statement.
            code += native.INSTRUCTION.pack(
                *fields, starts[first] if fields[0] == _find("bra")[0] else first, second
            )
        return Program(
            bytes(code),
            [*self.constants],
            self.first_constant,
            self.origins,
            self.accesses,
            self.has_warpgroups,
        )

    def dispatch(self) -> None:
        root, *words = _split(self.statement.opcode)
        self.guard, self.type = self.statement.guard, words[-1] if words else ""
        if self.watched:
            for check in checks(self.statement, self.watched):
                self.emit(*check)
        if root not in _NO_EFFECT:
            getattr(self, f"on_{root}", self.arithmetic)([root, *words], *self.statement.operands)

    def slot(self, operand: Operand | int) -> int:
        """The register that holds an operand; an int is already one."""
        if isinstance(operand, Register):
            return self.slots[operand]
        if isinstance(operand, int):
            return operand
        if isinstance(operand, Negated):
            self.emit("not.b32", SCRATCH, operand.predicate)
            return SCRATCH
        if operand in native.SPECIAL_REGISTERS:
            return native.SPECIAL_REGISTERS[operand]
        if operand == "_":
            return SINK
        return self.constant(self.value(operand))

    def value(self, text: str) -> int:
        symbol, _, offset = text.partition("+")
        if symbol in self.symbols:
            return self.symbols[symbol] + int(offset or 0)
        return 32 if text == "WARP_SZ" else literal(text, self.type)

    def constant(self, value: int) -> int:
        return self.constants.setdefault(value % 2**64, self.first_constant + 2 * len(self.constants))

    def address(self, operand: Address) -> tuple[int, int]:
        if isinstance(operand.base, Register):
            return self.slots[operand.base], operand.offset
        return ZERO, self.value(operand.base) + operand.offset

    def emit(
        self, name, *operands, immediates=(0, 0), space="generic", width=0, count=0, members=ZERO
    ) -> None:
        operation, rounding = _find(name)
        slots = [self.slot(operand) for operand in operands] + [ZERO] * (native.OPERANDS - len(operands))
        negated = isinstance(self.guard, Negated)
        guard = self.slots[self.guard.predicate if negated else self.guard] if self.guard else ZERO
        fields = [operation, guard, negated, native.SPACES.index(space), rounding, width, count]
        self.instructions.append(([*fields, self.slot(members), *slots], immediates))
        self.origins.append(self.statement)

    def emit_access(self, name, address, *operands, space, width, count, size=0, offset=0) -> None:
        base, first = self.address(address)
        self.emit(name, base, *operands, immediates=(first, offset), space=space, width=width, count=count)
        self.accesses.append(Access(len(self.instructions) - 1, self.block, space, size or width * count))

    # Arithmetic

    def arithmetic(self, words, result, *sources) -> None:
        saturating = _take(words, ["sat"])
        self.emit(".".join(words), result, *sources)
        if saturating:
            self.emit(f"sat.{self.type}", result, result)

    def on_mov(self, words, result, source) -> None:
        bits = bits_of(self.type)
        if isinstance(result, list):
            for index, part in enumerate(result):
                register, shift = divmod(index * bits // len(result), 32)
                self.emit("shr.u32", part, self.slot(source) + register, self.constant(shift))
        elif not isinstance(source, list):
            self.emit(".".join(words), result, source)
        elif len(source) == 2:
            self.emit(f"pack.b{bits // 2}", result, *source)
        else:
            self.emit(f"pack.b{bits // 4}", result, *source[:2])
            self.emit(f"pack.b{bits // 4}", self.slot(result) + 1, *source[2:])

    def on_setp(self, words, results, a, b, other=None) -> None:
        _, comparison, *combination, type_name = words
        if type_name == "f16x2" and not combination:  # one result for each half
            self.emit("shr.u32", SCRATCH, a, self.constant(16))
            self.emit("shr.u32", SCRATCH + 1, b, self.constant(16))
            self.on_setp(["setp", comparison, "f16"], results[1], SCRATCH, SCRATCH + 1)
            results, type_name = results[0], "f16"
        if type_name == "f16":
            self.emit("cvt.f32.f16", SCRATCH, a)
            self.emit("cvt.f32.f16", SCRATCH + 1, b)
            type_name, a, b = "f32", SCRATCH, SCRATCH + 1
        comparison = _UNSIGNED_COMPARISONS.get(comparison, comparison)
        if comparison in _MIRRORED_COMPARISONS:
            comparison, a, b = _MIRRORED_COMPARISONS[comparison], b, a
        if not combination and not isinstance(results, list):
            self.emit(f"setp.{comparison}.{type_name}", results, a, b)
            return
        self.emit(f"setp.{comparison}.{type_name}", SINK, a, b)
        self.emit("not.b32", SINK + 1, SINK)
        for index, result in enumerate(_flat(results)):
            self.emit(f"{combination[0] if combination else 'mov'}.b32", result, SINK + index, other or ZERO)

    def on_set(self, words, result, a, b) -> None:
        _, comparison, to, source_type = words
        true = self.constant({"f16": 0x3C00, "f16x2": 0x3C00, "f32": 0x3F800000}.get(to, 0xFFFFFFFF))
        if source_type == "f16x2":
            self.on_setp(["setp", comparison, source_type], [SINK, SINK + 1], a, b)
            for half in SINK, SINK + 1:
                self.emit("selp.b32", half, true, ZERO, half)
            self.emit("pack.b16", result, SINK, SINK + 1)
        else:
            self.on_setp(["setp", comparison, source_type], SINK, a, b)
            self.emit("selp.b32", result, true, ZERO, SINK)

    def on_cvta(self, words, result, source) -> None:
        space = native.SPACES.index(words[-2])
        window = (
            0 if words[-2] in ("global", "const") else (native.FIRST_WINDOW + space) << native.WINDOW_BITS
        )
        self.emit("sub.b64" if "to" in words else "add.b64", result, source, self.constant(window))

    def on_cvt(self, words, result, *sources) -> None:
        *modifiers, to, source_type = words[1:]
        if "pack" in modifiers:
            self.emit(".".join(words), result, *sources)
            return
        if to == "f16x2":
            for index, source in enumerate(sources):
                self.on_cvt(["cvt", *modifiers, "f16", source_type], SINK + index, source)
            self.emit("pack.b16", result, SINK + 1, SINK)
            return
        whole = _take(modifiers, ["rni", "rzi", "rmi", "rpi"])
        saturating, relu = _take(modifiers, ["sat"]), _take(modifiers, ["relu"])
        (value,) = sources
        steps: list[tuple] = []  # each takes the value of the one before

        # Widen the source to a type that the tables convert from.
        if source_type == "f16":
            steps, source_type = [("cvt.f32.f16",)], "f32"
        elif bits_of(source_type) < 32:
            steps, source_type = [(f"extend.{source_type}",)], f"{source_type[0]}32"
        if whole:
            steps.append((f"round.{whole}.{source_type}",))
        if relu:
            steps.append((f"relu.{source_type}",))

        if to[0] == "f":
            if to == "f16" and source_type[0] != "f":  # exact wherever the half is finite
                steps.append((f"cvt.f32.{source_type}",))
                source_type = "f32"
            if to != source_type:
                steps.append((".".join(["cvt", *modifiers, to, source_type]),))
            if saturating:
                steps.append((f"sat.{to}",))
        else:
            if modifiers:
                raise NotImplementedError(f"unknown modifier {modifiers[0]}")
            if source_type[0] == "f":
                wide = f"{to[0]}{max(32, bits_of(to))}"
                steps.append((f"cvt.{wide}.{source_type}",))
                source_type, saturating = wide, "sat"
            if saturating:
                steps += self.clamp(source_type, to)
            if bits_of(to) > bits_of(source_type):
                steps.append((f"extend.{source_type}",))
            steps += [(name,) for name in self.extensions(to, result)]

        *first_steps, last_step = steps or [(f"mov.{to}",)]
        for name, *operands in first_steps:
            self.emit(name, SCRATCH, value, *operands)
            value = SCRATCH
        self.emit(last_step[0], result, value, *last_step[1:])

    def clamp(self, source_type: str, to: str) -> list[tuple]:
        def limits(type_name: str) -> tuple[int, int]:
            values = 2 ** bits_of(type_name)
            return (-values // 2, values // 2 - 1) if type_name[0] == "s" else (0, values - 1)

        (low, high), (source_low, source_high) = limits(to), limits(source_type)
        steps = [(f"max.{source_type}", self.constant(low))] if low > source_low else []
        return steps + ([(f"min.{source_type}", self.constant(high))] if high < source_high else [])

    def extensions(self, type_name: str, result: Operand) -> list[str]:
        """The operations that extend a value to the width of its register."""
        bits, sign = bits_of(type_name), "s" if type_name[0] == "s" else "u"
        register_bits = result.bits if isinstance(result, Register) else bits
        narrow = [f"extend.{sign}{bits}"] if bits < min(32, register_bits) else []
        return narrow + ([f"extend.{sign}32"] if bits < register_bits == 64 else [])

    # Memory

    def transfer(self, words, address, values) -> None:
        space = _take(words, native.SPACES, "generic")
        _take(words, ["v2", "v4"])
        name, type_name = words
        width, slots = bits_of(type_name) // 8, [self.slot(value) for value in _flat(values)]
        if width == 8:
            width, slots = 4, [slot + word for slot in slots for word in (0, 1)]
        self.emit_access(name, address, *slots, space=space, width=width, count=len(slots))

    def on_ld(self, words, results, address) -> None:
        self.transfer(words, address, results)
        for result in _flat(results):
            for name in self.extensions(self.type, result):
                if name not in ("extend.u8", "extend.u16"):  # the load has done these
                    self.emit(name, result, result)

    def on_st(self, words, address, values) -> None:
        self.transfer(words, address, values)

    def on_atom(self, words, *operands) -> None:
        result, address, *sources = (SINK, *operands) if isinstance(operands[0], Address) else operands
        space, width = _take(words, native.SPACES, "generic"), bits_of(self.type) // 8
        self.emit_access(".".join(words), address, result, *sources, space=space, width=width, count=1)

    def on_cp(self, words, *operands) -> None:
        name = ".".join(words)
        if name.startswith("cp.async.bulk"):
            self.bulk_copy(name, *operands)
        elif name == "cp.async.shared.global":
            target, source, size, *rest = operands
            (source_bytes,) = rest or [size]
            if isinstance(source_bytes, Register) and source_bytes.bits == 1:  # "ignore the source"
                self.emit("selp.b32", SCRATCH, ZERO, size, source_bytes)
                source_bytes = SCRATCH
            base, offset = self.address(source)
            shape = {"space": "shared", "width": 4, "count": literal(size) // 4, "offset": offset}
            self.emit_access("cp.async", target, base, source_bytes, **shape)
        elif name == "cp.async.wait_all":
            self.emit("cp.async.commit_group")
            self.emit("cp.async.wait_group")
        else:
            self.emit(name, immediates=(literal(operands[0]) if operands else 0, 0))

    def bulk_copy(self, name, *operands) -> None:
        form = _BULK_COPY.fullmatch(name)
        if not form or (form["im2col"] and form["rank"] != "4"):
            raise NotImplementedError(
                "the only bulk copies known are loads: of bytes, 2d to 4d tiles, or 4d im2col"
            )
        if form["rank"]:
            target, source, barrier, *offsets = operands
            name, rank = f"cp.async.bulk.tensor.{'im2col' if form['im2col'] else 'tile'}", int(form["rank"])
            sources = [*source.coordinates, *(offsets[0] if offsets else [])]
            if len(source.coordinates) != rank or len(sources) != rank + 2 * bool(form["im2col"]):
                raise ValueError("its coordinates and offsets don't fit its rank and mode")
        else:
            target, source, size, barrier = operands
            name, rank, sources = "cp.async.bulk", 0, [size]
        for scratch, address in (SCRATCH, target), (SCRATCH + 1, barrier):
            base, offset = self.address(address)
            self.emit("add.b32", scratch, base, self.constant(offset))
        base, offset = self.address(source)
        self.emit(name, SCRATCH, SCRATCH + 1, base, *sources, immediates=(offset, 0), count=rank)
        self.accesses.append(Access(len(self.instructions) - 1, self.block, "shared", 16))

    def on_prefetch(self, words, address) -> None:
        if words == ["prefetch", "tensormap"]:
            base, offset = self.address(address)
            self.emit("prefetch.tensormap", base, immediates=(offset, 0))

    def on_mbarrier(self, words, *operands) -> None:
        if not _take(words, ["shared"]) or "relaxed" in self.statement.opcode:
            raise NotImplementedError("the only mbarriers known are in .shared, and are not .relaxed")
        match words[1:-1], operands:
            case ["init" | "inval" as name], (address, *sources):
                pass
            case ["arrive"], (_, address, *count):
                name, sources = "arrive", count or ["1"]
            case ["arrive", "expect_tx"], (_, address, size):
                name, sources = "arrive", ["1", size]
            case ["try_wait", "parity"], (result, address, parity, *_):
                name, sources = "try_wait", [parity, result]
            case _:
                raise NotImplementedError(f"unknown opcode {'.'.join(words)}")
        base, offset = self.address(address)
        self.emit(f"mbarrier.{name}", base, *sources, immediates=(offset, 0))

    # Collectives

    def on_ldmatrix(self, words, results, address) -> None:
        space, count = _take(words, native.SPACES, "generic"), int(_take(words, ["x1", "x2", "x4"])[1:])
        name = f"{words[0]}.m8n8" + ".trans" * ("trans" in words)
        self.emit_access(
            f"{name}.{self.type}", address, *_flat(results), space=space, width=4, count=count, size=16
        )

    def on_stmatrix(self, words, address, values) -> None:
        self.on_ldmatrix(words, values, address)

    def on_mma(self, words, *matrices) -> None:
        self.emit(".".join(words), *(register for matrix in matrices for register in _flat(matrix)))

    def on_shfl(self, words, results, value, lane, clamp, members) -> None:
        result, in_range, *_ = *_flat(results), SINK
        self.emit(".".join(words), result, in_range, value, lane, clamp, members=members)

    def on_vote(self, words, result, predicate, members) -> None:
        self.emit(".".join(words), result, predicate, members=members)

    def on_elect(self, words, results, members) -> None:
        self.emit("elect", *results, members=members)

    def on_bar(self, words, *operands) -> None:
        if words == ["bar", "warp"]:
            self.emit("bar.warp", members=operands[0])
        elif words in (["bar"], ["bar", "arrive"]) and len(operands) == 2:
            waits = "arrive" not in words
            self.emit("bar.arrive", *operands, immediates=(waits, 0), members=self.constant(-1))
            if waits:
                self.emit("bar.wait", operands[0])
        elif len(operands) != (3 if "red" in words else 1):
            raise NotImplementedError("a reducing barrier for part of a block")
        elif "red" in words:
            self.emit(".".join(words), operands[0], operands[2])
        else:
            self.emit(".".join(words))

    # Warpgroups

    def on_wgmma(self, words, *operands) -> None:
        if words[1] != "mma_async":
            self.emit(".".join(words), immediates=(literal(operands[0]) if operands else 0, 0))
            return
        form = re.fullmatch(r"m64n(\d+)(?:k16\.f32\.f16\.f16|k32\.s32\.([su])8\.s8)", ".".join(words[2:]))
        if not form:
            raise NotImplementedError(
                "the only wgmma known are k16.f32.f16.f16, k32.s32.u8.s8 and k32.s32.s8.s8"
            )
        sums, a, b, scale_d, *options = operands
        columns, in_registers = int(form[1]), isinstance(a, list)
        if integer := bool(form[2]):
            if in_registers:
                raise NotImplementedError("an integer wgmma whose A is in registers")
            if options or (columns > 32 and columns % 16):
                raise ValueError("an integer wgmma has no scales or transpositions, and fewer shapes")
            options = ["1", "1", "0", "0"]
        elif in_registers:
            options.insert(2, "0")
        scale_a, scale_b, transposed_a, transposed_b = (int(option, 0) for option in options)
        if columns not in range(8, 257, 8) or len(sums) != columns // 2 or (in_registers and len(a) != 4):
            raise ValueError("its registers don't fit its shape")
        if not ({scale_a, scale_b} <= {1, -1} and {transposed_a, transposed_b} <= {0, 1}):
            raise ValueError("a scale must be 1 or -1, and a transposition 0 or 1")
        flags = (scale_a != scale_b) | transposed_a << 1 | transposed_b << 2 | in_registers << 3
        flags |= integer << 4 | (form[2] == "s") << 5
        sources = (ZERO, b, scale_d, *a) if in_registers else (a, b, scale_d)
        self.emit("wgmma.start", *sources, immediates=(columns, flags))
        name = "wgmma.continue.s32" if integer else "wgmma.continue.f32"
        for index in range(columns // 8):
            self.emit(name, *sums[4 * index : 4 * index + 4], immediates=(columns, index))

    def on_setmaxnreg(self, words, count) -> None:
        if literal(count) not in range(24, 257, 8):
            raise ValueError("the count must be a multiple of 8 from 24 to 256")
        self.emit(".".join(words[:2]), immediates=(literal(count), 0))

    def on_fence(self, words, *operands) -> None:
        if self.has_warpgroups and words[1:] in (["proxy", "async"], ["proxy", "async", "shared"]):
            self.emit("fence.proxy.async")

    # Control

    def on_bra(self, words, label) -> None:
        self.emit("bra", immediates=(self.body.labels[label], 0))

    def on_brx(self, words, index, table) -> None:
        labels = self.body.branch_tables[table]
        self.emit("brx.idx", index, immediates=(len(labels), 0))
        for label in labels:
            self.on_bra(words, label)

    def on_griddepcontrol(self, words) -> None:
        if words[1] != "launch_dependents":  # every launch is checked as if the one before had run this first
            self.emit(".".join(words))

    def on_ret(self, words) -> None:
        self.emit(words[0])

    on_exit = on_trap = on_ret
