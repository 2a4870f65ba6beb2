"""A task that fails, hangs or lacks a module costs only itself."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from functools import partial

import psutil

from benchmarks import processes
from benchmarks.processes import Task


def finish():
    processes.ENGINE_LOG.warning("dropped a candidate")
    yield {"variable": os.environ["GIVEN"]}


def fail():
    yield {"row": 1}
    raise ValueError("no such layer")


def crash():
    os.kill(os.getpid(), signal.SIGKILL)


def hang_with_a_child():
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"])
    yield {"child": child.pid}
    time.sleep(60)


def test_each_task_ends_in_its_own_way_and_keeps_its_records():
    tasks = [
        Task("finish", finish, environment={"GIVEN": "yes"}),
        Task("fail", fail),
        Task("crash", crash),
        Task("skip", partial(print), needs=["numpy", "not_installed"]),
    ]
    processes.run(tasks, 60)
    assert [(task.status, task.reason, task.records) for task in tasks] == [
        ("done", "", [{"note": "dropped a candidate"}, {"variable": "yes"}]),
        ("failed", "ValueError: no such layer", [{"row": 1}]),
        ("failed", "it ended with status -9", []),
        ("skipped", "it needs not_installed", []),
    ]
    assert "Traceback" in tasks[1].output


def test_a_hung_task_is_stopped_with_its_children(monkeypatch):
    task = Task("hang", hang_with_a_child)
    monkeypatch.setattr(processes, "monotonic", lambda: 100 * len(task.records))
    processes.run([task], 50)
    assert task.status == "stopped"
    with suppress(psutil.NoSuchProcess):
        child = psutil.Process(task.records[0]["child"])
        psutil.wait_procs([child], 1)
        assert child.status() == psutil.STATUS_ZOMBIE
