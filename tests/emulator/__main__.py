"""`python -m tests.emulator [--sm 90,86] [--faults FILE] ARGS...` is `python ARGS...` with emulated GPUs."""

import argparse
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


def _run(options: argparse.Namespace) -> None:
    if options.module:
        sys.argv = options.module
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    elif options.command:
        sys.argv = ["-c", *options.command[1:]]
        sys.modules["__main__"] = main = types.ModuleType("__main__")
        exec(compile(options.command[0], "<string>", "exec"), vars(main))
    else:
        sys.argv = options.script
        sys.path.insert(0, str(Path(sys.argv[0]).resolve().parent))
        runpy.run_path(sys.argv[0], run_name="__main__")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tests.emulator", description=__doc__, allow_abbrev=False)
    parser.add_argument(
        "--sm", type=_sms, default=[90], help="each device's compute capability (default: 90)"
    )
    parser.add_argument("--faults", type=Path, metavar="FILE", help="a JSON file of faults, read at each use")
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="a module and its arguments")
    parser.add_argument("-c", dest="command", nargs=argparse.REMAINDER, help="a program and its arguments")
    parser.add_argument("script", nargs=argparse.REMAINDER, help="a script and its arguments")
    options = parser.parse_args()
    if not (options.module or options.command or options.script):
        parser.error("give a script, -m MODULE or -c PROGRAM")

    emulator.install(options.sm)
    if options.faults:
        faults.watch(options.faults)
    try:
        _run(options)
    finally:
        if errors := emulator.finish():
            sys.exit(f"failed with {len(errors)} emulator error(s); the first: {errors[0]}")


if __name__ == "__main__":
    main()
