import os
import time
from functools import partial

import psutil
import pytest

from convserve.service.ipc.sandbox import OverLimit, Sandbox, Stopped, Usage
from tests.service.servers import PATIENCE

AMPLE = Usage(2**26, PATIENCE)
ENDLESS = partial(sum, range(10**15))


@pytest.fixture(scope="module")
def sandbox():
    return Sandbox(os.getpid)


def call(sandbox, function, limit=AMPLE, wanted=lambda: True):
    return sandbox.call(function, limit, wanted, lambda seconds: None)


def test_a_process_is_kept_through_results_errors_and_long_messages(sandbox):
    pid, data = call(sandbox, os.getpid), os.urandom(3_000_000)
    assert call(sandbox, partial(bytes, data)) == data
    with pytest.raises(ValueError, match="invalid literal"):
        call(sandbox, partial(int, "many"))
    assert call(sandbox, os.getpid) == pid != os.getpid()


@pytest.mark.parametrize(
    ("function", "options", "error", "complaint"),
    [
        (partial(list, range(10**7)), {"limit": Usage(2**24, PATIENCE)}, OverLimit, "over 16 MB of memory"),
        (partial(bytearray, 2**60), {}, OverLimit, "more memory than there is"),
        (ENDLESS, {"limit": Usage(2**26, 0.02)}, OverLimit, "over 0.02 s"),
        (ENDLESS, {"wanted": lambda: False}, Stopped, "no longer wanted"),
        (partial(os._exit, 1), {}, Stopped, "crashes"),
    ],
)
def test_a_call_that_is_stopped_loses_its_process(sandbox, function, options, error, complaint):
    pid = call(sandbox, os.getpid)
    with pytest.raises(error, match=complaint):
        call(sandbox, function, **options)
    assert not psutil.pid_exists(pid)
    assert call(sandbox, os.getpid) != pid


def test_waiting_for_a_core_does_not_count_against_a_call(sandbox):
    assert call(sandbox, partial(time.sleep, 0.1), Usage(2**26, 0.05)) is None


@pytest.mark.system
def test_where_nothing_can_fork_processes_are_spawned_and_the_clock_bounds_a_call(monkeypatch):
    monkeypatch.setattr("convserve.service.ipc.nursery.CAN_FORK", False)
    sandbox = Sandbox(os.getpid)
    spawned = psutil.Process(call(sandbox, os.getpid))
    assert spawned.ppid() == os.getpid()
    monkeypatch.setattr("convserve.service.ipc.sandbox._HAS_PROC", False)
    with pytest.raises(OverLimit, match=r"over 0\.05 s"):
        call(sandbox, partial(time.sleep, PATIENCE), Usage(0, 0.05))
    assert not spawned.is_running()
