"""The report's command line, and the order of its run."""

import argparse
import os
import signal
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from time import monotonic

from benchmarks import processes, report, tables
from benchmarks.report import document, parts
from benchmarks.report.measurements import photo_files
from benchmarks.report.settings import Settings
from convserve.engine.errors import ModelError
from convserve.models.formats.readers import read_checkpoint

TRAINED = "timm/resnet50.a1_in1k"


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.report",
        description=report.__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="where the report goes")
    parser.add_argument("--quick", action="store_true", help="tiny networks; without a GPU, on the emulator")
    parser.add_argument("--photos", type=Path, metavar="DIR", help="real photos (default: drawn from noise)")
    parser.add_argument(
        "--weights",
        metavar="MODEL",
        help=f"a ResNet's folder, or its id in the hub's local cache (default: {TRAINED} if cached, or else random)",
    )
    parser.add_argument(
        "--budget",
        type=float,
        default=parts.BUDGET_SECONDS,
        metavar="SECONDS",
        help="for the whole run; a machine with few cores needs more (default: %(default)s)",
    )
    args = parser.parse_args(argv)
    if not 0 < args.budget < float("inf"):
        parser.error("the budget must be a positive number of seconds")
    if args.photos and not photo_files(args.photos):
        parser.error(f"there is no image in {args.photos}")
    try:
        args.weights = _weights(args.weights, args.quick)
        args.out.mkdir(parents=True, exist_ok=True)
    except (ModelError, OSError) as error:
        parser.error(str(error))
    return args


def _weights(given: str | None, quick: bool) -> str | None:
    """The checkpoint for the photos, as a process in another folder can find it."""
    if given:
        read_checkpoint(given)
        path = Path(given).expanduser()
        return str(path.absolute()) if path.exists() else given
    if not quick:
        with suppress(ModelError):
            return _weights(TRAINED, quick)
    return None


class Run:
    def __init__(self, settings: Settings, folder: Path, started: float, budget: float) -> None:
        self._settings, self._folder = settings, folder
        self._deadline, self._scale = started, budget / parts.BUDGET_SECONDS
        self._parts = [parts.machine()]
        self._finished = False

    def __call__(self) -> bool:
        """Runs every part, and returns whether all is well."""
        (probe,) = self._parts[0].tasks
        self._run(parts.machine_stage(self._parts[0]))
        if no_gpu := next((record["no_gpu"] for record in probe.records if "no_gpu" in record), None):
            if not self._settings.quick:
                probe.status, probe.reason = "failed", f"{no_gpu}; --quick runs on the emulator"
                self._save()
                sys.exit(probe.reason)
            self._emulate()
        later, stages = parts.plan(self._settings)
        self._parts += later
        for stage in stages:
            self._run(stage)
        self._finished = True
        contents = self._save()
        ratios = tables.markdown(contents["parts"]["ratios"]["records"])
        print(*ratios, document.summary(contents), f"See {self._folder / 'report.md'}", sep="\n\n")
        return contents["ok"]

    def _emulate(self) -> None:
        from tests.emulator.native import cache_folder

        self._settings = replace(self._settings, emulated=True)
        self._parts = [parts.machine()]
        # Nothing is timed, so there is no reason to build the emulator and its PTX afresh.
        for name in ("shared", "starts"):
            (self._settings.scratch / name).mkdir(exist_ok=True)
            (self._settings.scratch / name / cache_folder().name).symlink_to(cache_folder().absolute())
        self._run(parts.machine_stage(self._parts[0]))

    def _run(self, stage: parts.Stage) -> None:
        """Deadlines add up from the start, so the whole cannot overrun, and a hang leaves later stages theirs."""
        self._deadline += stage.seconds * self._scale
        caches, began = self._settings.caches("shared"), monotonic()
        seconds = self._deadline + stage.overdraft * self._scale - began
        processes.run(stage.tasks, seconds, caches, self._settings.emulated, self._save)
        if stage.tasks:
            took = "" if self._settings.emulated else f" ({monotonic() - began:.0f} s)"
            print("; ".join(f"{task.name}: {task.status}" for task in stage.tasks) + took, flush=True)

    def _save(self) -> dict:
        contents = document.contents(
            self._parts, self._settings.quick, self._settings.emulated, self._finished
        )
        document.write(contents, self._folder)
        return contents


def main(argv: Sequence[str] | None = None) -> int:
    started = monotonic()
    os.environ["HF_HUB_OFFLINE"] = "1"
    from huggingface_hub import constants  # which reads the line above

    os.environ["HF_HUB_CACHE"] = str(
        Path(constants.HF_HUB_CACHE).absolute()
    )  # it would follow the scratch caches
    args = parse(argv)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        settings = Settings(
            Path(scratch), args.quick, False, args.photos and args.photos.absolute(), args.weights
        )
        return 0 if Run(settings, args.out, started, args.budget)() else 1


if __name__ == "__main__":
    # The tasks are in process groups of their own, and are ended on the way out.
    for ending in signal.SIGTERM, signal.SIGHUP:
        signal.signal(ending, lambda number, _: sys.exit(128 + number))
    sys.exit(main())
