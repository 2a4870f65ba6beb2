"""Runs each task of a benchmark in a process of its own, so that a hang or a sticky CUDA error costs only that task.

A task is a generator of records. Each record reaches the parent as it is made, and outlives its process.
"""

import json
import logging
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from time import monotonic, sleep, time
from typing import Any, Literal

ROOT = Path(__file__).parents[1]
POLL_SECONDS = 0.1
OUTPUT_LINES = 40
ENGINE_LOG = logging.getLogger("convserve.engine.cuda")
"""Says which candidates tuning dropped, and whether it finished."""
_LAUNCHED = "CONVSERVE_BENCHMARK_LAUNCHED"

Record = dict[str, Any]
"""JSON's types only. `{"note": ...}` is a remark, which is also how the engine's log arrives."""


@dataclass
class Task:
    """What to run and, as it runs, what has come of it."""

    name: str
    function: Callable[[], Iterable[Record]]
    """It is pickled, so it is a module's function or a `partial` of one."""
    needs: Sequence[str] = ()
    """Modules without which the task is skipped."""
    environment: Mapping[str, str] = field(default_factory=dict)

    status: Literal["not run", "running", "done", "skipped", "failed", "stopped"] = "not run"
    reason: str = ""
    output: str = ""
    """The end of what a task printed before it failed or was stopped."""
    records: list[Record] = field(default_factory=list)


def run(
    tasks: Sequence[Task],
    seconds: float,
    environment: Mapping[str, str] | None = None,
    emulated: bool = False,
    on_change: Callable[[], None] = lambda: None,
) -> None:
    """Runs the tasks side by side, and after `seconds` stops those that are left."""
    deadline = monotonic() + seconds
    with ExitStack() as stack:
        running = []
        for task in tasks:
            if missing := [module for module in task.needs if not find_spec(module)]:
                task.status, task.reason = "skipped", f"it needs {' and '.join(missing)}"
            else:
                folder = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
                running.append(_Process(task, folder, {**(environment or {}), **task.environment}, emulated))
                stack.callback(running[-1].kill)
        on_change()
        while running:
            sleep(POLL_SECONDS)
            overdue = monotonic() > deadline
            if sum(process.update(overdue) for process in running):
                on_change()
            running = [process for process in running if process.task.status == "running"]


def seconds_since_launch() -> float:
    """In a task, the age of its process."""
    return time() - float(os.environ[_LAUNCHED])


class _Process:
    def __init__(self, task: Task, folder: Path, environment: Mapping[str, str], emulated: bool) -> None:
        self.task, self._folder = task, folder
        (folder / "task").write_bytes(pickle.dumps(task.function))
        (folder / "records").touch()
        launcher = ["-m", "tests.emulator"] if emulated else []
        with (folder / "output").open("wb") as output:
            self._popen = subprocess.Popen(
                [sys.executable, "-u", *launcher, "-m", "benchmarks.processes", folder],
                cwd=ROOT,
                env={**os.environ, **environment, _LAUNCHED: str(time())},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                process_group=0,
            )
        task.status = "running"

    def update(self, overdue: bool) -> bool:
        """Brings the task up to date, and returns whether anything changed."""
        task, code = self.task, self._popen.poll()
        *lines, _unfinished = (self._folder / "records").read_text().split("\n")
        new = [json.loads(line) for line in lines[len(task.records) :]]
        task.records += new
        if code == 0:
            task.status = "done"
        elif code or overdue:
            printed = (self._folder / "output").read_text(errors="replace").strip().splitlines()
            task.output = "\n".join(printed[-OUTPUT_LINES:])
            if code is None:
                task.status, task.reason = "stopped", "its share of the budget ran out"
            else:
                task.status = "failed"
                task.reason = printed[-1] if printed and code > 0 else f"it ended with status {code}"
        return bool(new) or task.status != "running"

    def kill(self) -> None:
        """Ends the process and its children. One that is stuck in the driver is not waited for long."""
        with suppress(ProcessLookupError):
            os.killpg(self._popen.pid, signal.SIGKILL)
        with suppress(subprocess.TimeoutExpired):
            self._popen.wait(0.5)


def _work(folder: Path) -> None:
    with (folder / "records").open("a", buffering=1) as records:

        def send(record: Record) -> None:
            records.write(json.dumps(record) + "\n")

        class Notes(logging.Handler):
            def emit(self, record: logging.LogRecord) -> None:
                send({"note": record.getMessage()})

        ENGINE_LOG.setLevel(logging.INFO)
        ENGINE_LOG.addHandler(Notes())
        for record in pickle.loads((folder / "task").read_bytes())():
            send(record)


if __name__ == "__main__":
    _work(Path(sys.argv[1]))
