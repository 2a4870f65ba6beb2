"""`python -m tests.emulator [--sm 90,86] [--faults FILE] ARGS...` is `python ARGS...` with emulated GPUs."""

import argparse
import multiprocessing.process
import runpy
import sys
import types
from pathlib import Path

from tests import emulator
from tests.emulator import faults
from tests.emulator.cards import CARDS


def _sms(text: str) -> list[int]:
    if not all(part.isdigit() and int(part) in CARDS for part in text.split(",")):
        raise argparse.ArgumentTypeError(f"choose from {', '.join(map(str, CARDS))}")
    return [int(part) for part in text.split(",")]


def _run(arguments: list[str]) -> None:
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    elif arguments[0] == "-c":
        sys.argv = ["-c", *arguments[2:]]
        sys.modules["__main__"] = main = types.ModuleType("__main__")
        exec(compile(arguments[1], "<string>", "exec"), vars(main))
    else:
        sys.argv = arguments
        sys.path.insert(0, str(Path(arguments[0]).resolve().parent))
        runpy.run_path(arguments[0], run_name="__main__")


def _failing_on_errors(function):
    def run(argument) -> None:
        try:
            function(argument)
        finally:
            if errors := emulator.finish():
                sys.exit(f"failed with {len(errors)} emulator error(s); the first: {errors[0]}")

    return run


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tests.emulator", description=__doc__)
    parser.add_argument("--sm", type=_sms, default=[90], help="each device's architecture (default: 90)")
    parser.add_argument("--faults", type=Path, metavar="FILE", help="a JSON file of faults, read at each use")
    # Our options end where Python's begin. argparse would look among those too, and drop a "--".
    own, rest = [], sys.argv[1:]
    while rest and rest[0].startswith("-") and rest[0] not in ("-m", "-c"):
        count = 1 if "=" in rest[0] else 2
        own, rest = own + rest[:count], rest[count:]
    options = parser.parse_args(own)
    if rest in ([], ["-m"], ["-c"]):
        parser.error("give a script, -m MODULE or -c PROGRAM")

    emulator.install(options.sm)
    if options.faults:
        faults.watch(options.faults)
    # A fork has emulated devices of its own, and fails for their errors as this process does.
    process = multiprocessing.process.BaseProcess
    process.run = _failing_on_errors(process.run)
    _failing_on_errors(_run)(rest)


if __name__ == "__main__":
    main()
