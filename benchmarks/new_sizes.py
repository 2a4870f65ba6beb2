"""What a photo of a new shape waits for on a GPU, step by step, and how many kernels it has compiled.

    python -m benchmarks.new_sizes MODEL 384x640 640x480               # on a GPU
    python -m benchmarks.new_sizes MODEL 384x640 640x480 --emulated    # without one

MODEL's height and width must be open. Nearly all of the wait is the host's work. `--emulated` does all of that, the
check's arithmetic included, but runs no kernel and so ignores the check's verdict. Compiling is timed apart, and is
left out of the total. With `--batch`, the plans up to that batch size are timed too, as a server makes them later.
`--emulated` overstates their check, which compares only once the rows that are equal, as NaN never is.
"""

import argparse
import sys
import time
from collections import Counter
from collections.abc import Callable
from contextlib import closing

from convserve.engine.reports.tables import table

STEPS = ("Translate", "Fuse", "Plan", "Capture", "Check")


class Stopwatch:
    """Adds up the seconds spent in some functions. Time in a nested one counts only for that one."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self.seconds, self._clock, self._nested = Counter(), clock, [0.0]

    def watch(self, owner: object, name: str, step: str) -> None:
        function = getattr(owner, name)

        def timed(*arguments: object, **keywords: object) -> object:
            self._nested.append(0.0)
            began = self._clock()
            try:
                return function(*arguments, **keywords)
            finally:
                elapsed = self._clock() - began
                self.seconds[step] += elapsed - self._nested.pop()
                self._nested[-1] += elapsed

        setattr(owner, name, timed)


def emulate_without_kernels() -> None:
    from tests import emulator

    emulator.install()
    from convserve.engine.cuda.checking.check import Checker
    from convserve.engine.cuda.device.runtime import Stream

    worst_error = Checker.worst_error
    Stream.replay = lambda *arguments: None
    Checker.require = lambda *arguments: None
    Checker.worst_error = lambda *arguments: min(0, worst_error(*arguments))


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("sizes", nargs="+", metavar="HEIGHTxWIDTH")
    parser.add_argument("--emulated", action="store_true", help="use the tests' emulated GPU")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument(
        "--cpu-time", action="store_true", help="count all threads' CPU time, on a busy machine"
    )
    args = parser.parse_args()
    if args.emulated:
        emulate_without_kernels()

    from convserve.engine import devices
    from convserve.engine.cuda.backend import CudaBackend
    from convserve.engine.cuda.device import runtime
    from convserve.engine.cuda.tuning.planner import Planner
    from convserve.engine.cuda.workspace import Workspace
    from convserve.models.checkpoint import Checkpoint
    from convserve.models.formats.readers import read_checkpoint
    from convserve.models.tasks import choose_task

    checkpoint = read_checkpoint(args.model, None, False)
    options = devices.Options("cuda", args.batch, tune=False, buckets="on demand", jpeg="host")
    normalization, rows = checkpoint.preprocessing.normalization, []
    with closing(devices.open_backend(choose_task("model", checkpoint)[1], normalization, options)) as first:
        first.make_plans(args.batch, pictures=True)
        watch = Stopwatch(time.process_time if args.cpu_time else time.perf_counter)
        watch.watch(Checkpoint, "at", "Translate")
        watch.watch(CudaBackend, "sibling", "Fuse")
        watch.watch(Planner, "plans", "Plan")
        watch.watch(runtime.Gpu, "can_run", "Compile")
        watch.watch(Workspace, "add", "Capture")
        watch.watch(Workspace, "fit_lanes", "Capture")
        watch.watch(CudaBackend, "at_size", "Check")  # all that the other steps leave of it
        watch.watch(CudaBackend, "make_plans", "Check")

        def report(label: str) -> None:
            seconds = {step: watch.seconds[step] for step in STEPS}
            seconds |= {"Total": sum(seconds.values()), "Compile": watch.seconds["Compile"]}
            rows.append(
                {"Size": label, **{step: f"{s:.2f}" for step, s in seconds.items()}}
                | {"New kernels": str(len(runtime._loaded.functions) - kernels)}
                | {"MB held": f"{backend.own_bytes / 1e6:.1f}"}
            )
            watch.seconds.clear()

        for size in args.sizes:
            kernels = len(runtime._loaded.functions)
            graph = choose_task("model", checkpoint.at(tuple(map(int, size.split("x")))))[1]
            with closing(first.at_size(graph)) as backend:
                report(size)
                if args.batch > 1:
                    kernels = len(runtime._loaded.functions)
                    backend.make_plans(args.batch, pictures=True)
                    report(f"  batches to {args.batch}")
    print(f"Seconds of {'CPU' if args.cpu_time else 'wall'} time\n{table(rows, numbers=list(rows[0])[1:])}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
