"""Holds a server process to what it owes its other clients while one of them misbehaves.

with ServerProcess(tmp_path, tiny) as server, Neighbour(server):
    assert server.predict(hostile).status_code == 413
"""

import threading
import time
from contextlib import suppress

import httpx
import psutil

from tests.service.servers import PATIENCE, png

GIGABYTE = 10**9
PROBE_SECONDS = 1
MEMORY_CAP = 2 * GIGABYTE
"""A server that gains this much is killed, so that a failing test does not take the machine with it."""


def processes(server):
    """The supervisor and all its descendants."""
    supervisor = psutil.Process(server.process.pid)
    return [supervisor, *supervisor.children(recursive=True)]


def memory(server):
    """The bytes that all the server's processes take, with shared pages counted once."""
    total = 0
    for process in processes(server):
        with suppress(psutil.Error):  # it has just ended
            total += process.memory_full_info().pss
    return total


class Neighbour:
    """A well-behaved client, the probes and a memory gauge, which run beside a `with` block.

    The block fails unless the client got only 200s, every probe got 200 within a second, and the server gained under
    `most_gained` bytes. `ask` makes the client's request, given an `httpx.Client`: by default, a PNG for `model`.
    """

    def __init__(self, server, model="tiny", ask=None, most_gained=GIGABYTE):
        self._server, self._most_gained = server, most_gained
        self._ask = ask or (lambda http: http.post(f"/v1/models/{model}/predict", content=png()))
        self.answers, self.probes = [], []
        """Each request's status, or the error in its place, and its seconds."""
        self.gained = 0
        self._done = threading.Event()
        self._threads = [
            threading.Thread(target=self._repeat, args=(self._ask, self.answers, True)),
            threading.Thread(target=self._repeat, args=(_probe, self.probes, False)),
            threading.Thread(target=self._gauge),
        ]

    def __enter__(self):
        assert self._ask(self._server.http).status_code == 200  # what a first request allocates is no gain
        self._before = memory(self._server)
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, kind, *exception):
        self._done.set()
        for thread in self._threads:
            thread.join()
        assert self.gained < self._most_gained, f"the server gained {self.gained / 1e6:.0f} MB"
        if kind is None:
            assert {status for status, _ in self.answers} == {200}, "the neighbour was failed"
            assert {status for status, _ in self.probes} == {200}, "a probe was failed"
            slowest = max(seconds for _, seconds in self.probes)
            assert slowest < PROBE_SECONDS, f"a probe took {slowest:.2f} s"

    def _repeat(self, ask, outcomes, keep_alive):
        """Asks ten times a second, and once more after the block."""
        headers = {} if keep_alive else {"Connection": "close"}  # a kubelet connects anew each time
        options = {"timeout": PATIENCE, "trust_env": False, "verify": False, "headers": headers}
        with httpx.Client(base_url=self._server.url, **options) as http:
            last = False
            while not last:
                last, started = self._done.wait(0.1), time.monotonic()
                try:
                    status = ask(http).status_code
                except httpx.HTTPError as error:
                    status = repr(error)
                outcomes.append((status, time.monotonic() - started))

    def _gauge(self):
        with suppress(psutil.NoSuchProcess):  # the probes report a server that has died
            while not self._done.wait(0.05):
                self.gained = max(self.gained, memory(self._server) - self._before)
                if self.gained > max(MEMORY_CAP, self._most_gained):
                    self._server.process.kill()


def _probe(http):
    live = http.get("/v2/health/live")
    return http.get("/v2/health/ready") if live.is_success else live
