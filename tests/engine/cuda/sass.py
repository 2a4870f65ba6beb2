"""Compiles a kernel for any target, with no GPU, and reads what ptxas made of it."""

import re
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache, cached_property
from importlib.metadata import distributions, files
from pathlib import Path

import pytest

from convserve.engine.cuda.source import COMPILER_OPTIONS
from convserve.engine.cuda.targets import instruction_set

_DISASSEMBLER = "nvidia-cuda-nvdisasm"
_SOURCE_LINE = re.compile(r'\s*//## File "(.*?)", line (\d+)')
_INSTRUCTION = re.compile(r"\s*/\*\w+\*/\s+(@!?\w+\s+)?(.*?)\s*;")
_GLOBAL_LOAD = r"LDG(?!DEPBAR)|LD[. ]"
_GLOBAL_ACCESS = rf"{_GLOBAL_LOAD}|STG|ST[. ]|ATOMG?[. ]|REDG?[. ]|UTMA(LDG|STG|REDG)|UBLK(CP|RED)"
_EARLY_CONSTANTS = (
    "load_floats(out.bias,",
    "INPUT_CHUNKS, weights, bytes,",
    "copy_async(shared + i, p.weights + i)",
)
"""The source text of the loads of biases and weights, which may overlap with the previous launch."""


@dataclass(frozen=True)
class Instruction:
    text: str
    """Without its predicate."""
    predicated: bool
    source: str
    """The line of the kernel that it was compiled from, and then each line into which that was inlined."""
    target: int | None = None
    """The index of the instruction to which it may jump."""

    def matches(self, opcodes):
        return bool(re.match(opcodes, self.text))

    @property
    def falls_through(self):
        return self.predicated or not self.matches(r"EXIT|RET|BRA `")


@dataclass(frozen=True)
class Binary:
    registers: int
    local_bytes: int
    """Spills and stack together."""
    cubin: bytes
    log: str
    source: str

    @cached_property
    def instructions(self):
        source, instructions, labels, lines, new_lines = self.source.split("\n"), [], {}, [], []
        for line in self._disassemble().splitlines():
            if label := re.match(r"([.$\w]+):", line):
                labels[label[1]] = len(instructions)
            elif place := _SOURCE_LINE.match(line):
                new_lines.append(source[int(place[2]) - 1] if place[1].endswith("kernel.cu") else "")
            elif found := _INSTRUCTION.match(line):
                lines, new_lines = new_lines or lines, []
                # On sm_8x, ptxas leaves a long loop by "calling" a label in the same function.
                text = re.sub(r"CALL.REL.NOINC(?= `\(\.L)", "BRA", found[2])
                instructions.append(Instruction(text, bool(found[1]), "\n".join(lines)))
        return [
            replace(each, target=labels[jump[2]])
            if (jump := re.match(r"(BRA|CALL).*`\((.*)\)", each.text))
            else each
            for each in instructions
        ]

    def _disassemble(self):
        (nvdisasm,) = (file.locate() for file in files(_DISASSEMBLER) if file.name == "nvdisasm")
        with tempfile.NamedTemporaryFile() as cubin:
            Path(cubin.name).write_bytes(self.cubin)
            command = [nvdisasm, "--print-code", "--print-line-info-inline", "--no-dataflow", cubin.name]
            return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    def find(self, opcodes):
        """The indices of the instructions that begin with a match of this regular expression."""
        return [index for index, each in enumerate(self.instructions) if each.matches(opcodes)]

    def tensor_core_loops(self):
        """The range of each loop that has a tensor-core instruction."""
        # Behind the last EXIT lie the retries of waits at mbarriers, which jump back into the code proper.
        end = self.find("EXIT")[-1]
        jumps = ((index, self.instructions[index].target) for index in self.find("BRA") if index < end)
        loops, products = [range(to, index + 1) for index, to in jumps if to <= index], self.find("[HI]G?MMA")
        return [loop for loop in loops if any(index in loop for index in products)]

    def main_loops(self):
        """The text of the instructions in each innermost of those."""
        loops = self.tensor_core_loops()
        innermost = [a for a in loops if not any(b != a and b[0] in a and b[-1] in a for b in loops)]
        return [[self.instructions[index].text for index in loop] for loop in innermost]

    def loads_after_the_first_store(self):
        """The global loads that can run after `Accumulator::store` has written, and before the next tile."""
        stores = [
            i for i in self.find("STG") if re.search(r"store<\w*Activation,", self.instructions[i].source)
        ]
        assert stores
        next_tile = {loop[0] for loop in self.tensor_core_loops()}
        return [each for each in self._reachable(stores, next_tile) if each.matches(_GLOBAL_LOAD)]

    def accesses_before_the_wait(self):
        """The accesses to global memory that can run before griddepcontrol.wait, but for known constants'."""
        waits = {index for index in self.find("ACQBULK") if not self.instructions[index].predicated}
        return [
            each
            for each in self._reachable([0], waits)
            if each.matches(_GLOBAL_ACCESS) and not any(text in each.source for text in _EARLY_CONSTANTS)
        ]

    def _reachable(self, starts, stops):
        """The instructions on any path that begins at one of the indices `starts` and meets none of `stops`."""
        seen, waiting = set(), list(starts)
        while waiting:
            if (index := waiting.pop()) in seen or index in stops:
                continue
            seen.add(index)
            each = self.instructions[index]
            assert not each.matches("BRX|JM"), "a jump to a computed address cannot be followed"
            waiting += [index + 1] * each.falls_through + [each.target] * (each.target is not None)
        return [self.instructions[index] for index in sorted(seen)]


@cache
def compile_for(kernel, sm, line_info=True):
    from cuda.pathfinder import find_nvidia_header_directory
    from cupy.cuda import nvrtc

    options = [*COMPILER_OPTIONS, f"-arch=sm_{instruction_set(sm)}", "--ptxas-options=-v"]
    options += ["-lineinfo"] * line_info
    program = nvrtc.createProgram(kernel.source, "kernel.cu", [], [])
    try:
        nvrtc.compileProgram(program, [*options, f"-I{find_nvidia_header_directory('cudart')}"])
        log = nvrtc.getProgramLog(program)
        cubin = nvrtc.getCUBIN(program) + b"\0"  # which CuPy drops
    except nvrtc.NVRTCError:
        raise AssertionError(f"{kernel} for sm_{sm}: {nvrtc.getProgramLog(program)}") from None
    finally:
        nvrtc.destroyProgram(program)
    local_bytes = sum(map(int, re.findall(r"(\d+) bytes (?:stack frame|spill)", log)))
    return Binary(int(re.search(r"Used (\d+) registers", log)[1]), local_bytes, cubin, log, kernel.source)


def compile_all(kernels, sm):
    pytest.importorskip("cupy")
    if not any(distributions(name=_DISASSEMBLER)):
        pytest.skip(f"it needs {_DISASSEMBLER}")
    with ThreadPoolExecutor(2) as pool:
        return dict(zip(kernels, pool.map(lambda kernel: compile_for(kernel, sm), kernels), strict=True))
