"""Other people's programs. The Makefile installs some, and `.ci/run` the rest."""

import os
import shutil
import socket
import subprocess
from contextlib import ExitStack, contextmanager

import pytest

from tests.service.servers import PATIENCE, ROOT

_PATH = os.pathsep.join([str(ROOT / ".venv-deploy/bin"), os.environ["PATH"], "/usr/sbin"])


def program(name):
    return shutil.which(name, path=_PATH) or pytest.fail(f"{name} is not installed", pytrace=False)


def attempt(name, *arguments, input=None, environment=None, timeout=PATIENCE):
    return subprocess.run(
        [program(name), *map(str, arguments)],
        input=input,
        # No test may find its way to the user's own cluster.
        env={**os.environ, "PATH": _PATH, "KUBECONFIG": os.devnull, **(environment or {})},
        capture_output=True,
        text=True,
        timeout=timeout,
    )


def run(name, *arguments, **options):
    """The output of a command that must succeed."""
    result = attempt(name, *arguments, **options)
    assert result.returncode == 0, result.stdout[-5000:] + result.stderr[-5000:]
    return result.stdout


@contextmanager
def background(name, *arguments):
    """Its output is the test's, which pytest shows on a failure."""
    with subprocess.Popen([program(name), *map(str, arguments)], env={"PATH": _PATH}) as process:
        try:
            yield process
        finally:
            process.kill()


def free_ports(count):
    with ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in listeners]
