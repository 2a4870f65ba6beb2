import errno
import gc
import os
import resource
import signal
import struct
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psutil
import pytest

from convserve.service.front_end.decoder_pool import Lost, NoProcess, OverLimit, Sandbox, Stopped, Usage
from tests.service import misbehaving
from tests.service.servers import PATIENCE, wait_until
from tests.service.test_workers import is_running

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
        (os.abort, {}, Stopped, "crashes"),
        (partial(signal.raise_signal, signal.SIGKILL), {}, Lost, "lost"),
        (misbehaving.kill_the_nursery, {}, Lost, "lost"),
        (partial(misbehaving.send, struct.pack("<Q", 2**62)), {}, OverLimit, "over 64 MB of memory"),
        (partial(misbehaving.send, struct.pack("<Q", 4) + b"\xff" * 4), {}, Stopped, "crashes"),
    ],
)
def test_a_call_that_is_stopped_loses_its_process(sandbox, function, options, error, complaint):
    process = psutil.Process(pid := call(sandbox, os.getpid))
    with pytest.raises(error, match=complaint):
        call(sandbox, function, **options)
    if error is Lost:
        wait_until(lambda: not is_running(process))  # an orphan is the system's to reap
    else:
        assert not psutil.pid_exists(pid)
    assert call(sandbox, os.getpid) != pid


def test_a_call_is_not_blamed_when_no_descriptor_is_left_to_watch_it(sandbox, monkeypatch):
    def exhausted(pid):
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))

    monkeypatch.setattr("convserve.service.front_end.decoder_pool._usage", exhausted)
    with pytest.raises(Lost):
        call(sandbox, ENDLESS)


def test_a_crash_may_write_no_core(sandbox):
    assert call(sandbox, partial(resource.getrlimit, resource.RLIMIT_CORE)) == (0, 0)


def test_stopped_calls_leave_nothing_behind_and_spare_those_beside_them(sandbox):
    def work(number):
        with pytest.raises(Stopped, match="crashes" if number % 2 else "no longer wanted"):
            call(sandbox, os.abort) if number % 2 else call(sandbox, ENDLESS, wanted=lambda: False)
        return call(sandbox, partial(str, number))

    nursery, ours = psutil.Process(call(sandbox, os.getppid)), psutil.Process()
    gc.collect()
    before = ours.num_fds() - len(sandbox._idle), nursery.num_fds()
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(12))) == list(map(str, range(12)))
    assert len(nursery.children()) == len(sandbox._idle) <= 4
    assert ours.num_fds() - len(sandbox._idle) <= before[0]
    assert nursery.num_fds() == before[1]


@pytest.mark.system
def test_a_nursery_that_stops_answering_is_replaced():
    sandbox = Sandbox(os.getpid)
    nursery = psutil.Process(call(sandbox, os.getppid))
    sandbox._nursery._socket.settimeout(0.1)
    nursery.suspend()
    with pytest.raises(Stopped, match="no longer wanted"):
        call(sandbox, ENDLESS, wanted=lambda: False)
    assert not nursery.is_running()
    assert call(sandbox, os.getppid) != nursery.pid


@pytest.mark.system
def test_a_process_whose_nursery_dies_as_it_begins_takes_no_call():
    with pytest.raises(NoProcess):
        call(Sandbox(misbehaving.die_before_a_child_is_bound), os.getpid)


@pytest.mark.system
def test_a_fault_of_ours_in_a_process_reaches_the_log(capfd):
    with pytest.raises(Stopped, match="crashes"):
        call(Sandbox(os.getpid), partial(memoryview, b""))
    assert "cannot pickle" in capfd.readouterr().err


def test_waiting_for_a_core_does_not_count_against_a_call(sandbox):
    assert call(sandbox, partial(time.sleep, 0.1), Usage(2**26, 0.05)) is None


@pytest.mark.system
def test_where_nothing_can_fork_processes_are_spawned_and_the_clock_bounds_a_call(monkeypatch):
    monkeypatch.setattr("convserve.service.decoder.nursery.CAN_FORK", False)
    sandbox = Sandbox(os.getpid)
    spawned = psutil.Process(call(sandbox, os.getpid))
    assert spawned.ppid() == os.getpid()
    monkeypatch.setattr("convserve.service.front_end.decoder_pool._HAS_PROC", False)
    with pytest.raises(OverLimit, match=r"over 0\.05 s"):
        call(sandbox, partial(time.sleep, PATIENCE), Usage(0, 0.05))
    assert not spawned.is_running()
