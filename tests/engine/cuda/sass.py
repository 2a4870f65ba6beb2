"""Compiles a kernel for any target, with no GPU, and reads what ptxas made of it."""

import re
import subprocess
import tempfile
from dataclasses import dataclass
from functools import cache
from importlib.metadata import files
from pathlib import Path

from convserve.engine.cuda.source import COMPILER_OPTIONS
from convserve.engine.cuda.targets import instruction_set


@dataclass(frozen=True)
class Binary:
    registers: int
    local_bytes: int
    """Spills and stack together."""
    cubin: bytes
    log: str

    def instructions(self):
        """All of them, and the range of each loop among them."""
        (nvdisasm,) = (file.locate() for file in files("nvidia-cuda-nvdisasm") if file.name == "nvdisasm")
        with tempfile.NamedTemporaryFile() as cubin:
            Path(cubin.name).write_bytes(self.cubin)
            listing = subprocess.run([nvdisasm, "-c", cubin.name], capture_output=True, text=True, check=True)
        instructions, labels, loops = [], {}, []
        for label, instruction in re.findall(
            r"^(\.L\w+):|/\*\w+\*/\s+(.*?)\s*;", listing.stdout, re.MULTILINE
        ):
            if label:
                labels[label] = len(instructions)
                continue
            # On sm_8x, ptxas leaves a long loop by "calling" a label in the same function.
            instruction = re.sub(r"CALL.REL.NOINC(?= `\(\.L)", "BRA", instruction)
            instructions.append(re.sub(r"^@!?\w+\s+", "", instruction))
            if (jump := re.search(r"BRA.*\((\.L\w+)\)", instruction)) and jump[1] in labels:
                loops.append(range(labels[jump[1]], len(instructions)))
        return instructions, loops

    def main_loops(self):
        """The instructions of each innermost loop that has a tensor-core instruction."""
        instructions, loops = self.instructions()
        loops = [loop for loop in loops if any(re.match("HG?MMA", instructions[i]) for i in loop)]
        innermost = [a for a in loops if not any(b != a and b[0] in a and b[-1] in a for b in loops)]
        return [instructions[loop.start : loop.stop] for loop in innermost]


@cache
def compile_for(kernel, sm):
    from cuda.pathfinder import find_nvidia_header_directory
    from cupy.cuda import nvrtc

    options = [*COMPILER_OPTIONS, f"-arch=sm_{instruction_set(sm)}", "--ptxas-options=-v"]
    program = nvrtc.createProgram(kernel.source, f"{kernel.name}.cu", [], [])
    try:
        nvrtc.compileProgram(program, [*options, f"-I{find_nvidia_header_directory('cudart')}"])
        log = nvrtc.getProgramLog(program)
        cubin = nvrtc.getCUBIN(program) + b"\0"  # which CuPy drops
    except nvrtc.NVRTCError:
        raise AssertionError(f"{kernel} for sm_{sm}: {nvrtc.getProgramLog(program)}") from None
    finally:
        nvrtc.destroyProgram(program)
    local_bytes = sum(map(int, re.findall(r"(\d+) bytes (?:stack frame|spill)", log)))
    return Binary(int(re.search(r"Used (\d+) registers", log)[1]), local_bytes, cubin, log)
