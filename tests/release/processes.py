"""Runs `python -m convserve`, from the tree that `import convserve` finds."""

import os
import re
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import httpx

import convserve

PROGRAM = [sys.executable, "-m", "convserve"]
PATIENCE = 60


def _environment(variables):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("CONVSERVE_")}
    fixed = {"PYTHONPATH": str(Path(convserve.__file__).parents[1]), "HF_HUB_OFFLINE": "1", "COLUMNS": "500"}
    return inherited | fixed | {f"CONVSERVE_{name}": value for name, value in variables.items()}


def run(folder, *arguments, status=0, **variables):
    """Variables are named without their prefix."""
    done = subprocess.run(
        [*PROGRAM, *arguments],
        cwd=folder,
        env=_environment(variables),
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    assert done.returncode == status, done.stderr
    return done


def eventually(attempt):
    """The first true result."""
    deadline = time.monotonic() + PATIENCE
    while not (result := attempt()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result


@contextmanager
def serving(folder, log, *arguments, **variables):
    """A client of a ready server, which must exit with 0 on SIGTERM."""
    with log.open("w") as stream:
        process = subprocess.Popen(
            [*PROGRAM, "serve", *arguments], cwd=folder, env=_environment(variables), stderr=stream
        )

    def announced():
        assert process.poll() is None, log.read_text()
        return re.search(r"ready on (http://127\.0\.0\.1:\d+)", log.read_text())

    try:
        with httpx.Client(base_url=eventually(announced)[1], trust_env=False, timeout=PATIENCE) as client:
            yield client
    finally:
        process.terminate()
        try:
            process.wait(PATIENCE)
        finally:
            process.kill()
    assert process.returncode == 0, log.read_text()
