"""Two replicas behind HAProxy, which retries nothing, so that any failure reaches a client."""

import csv
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import httpx
import pytest

from tests.deploy.charts import mounted, render, start
from tests.deploy.tools import background, free_ports
from tests.service.servers import PATIENCE, picture, png, scores, wait_until

pytestmark = pytest.mark.deploy

CLIENTS = 8
PROXY = """
defaults
    mode http
    retries 0
    timeout connect 10s
    timeout check 10s
    timeout client 60s
    timeout server 60s

listen convserve
    bind 127.0.0.1:{}
    stats uri /proxy
    balance roundrobin
    http-reuse always
    option httpchk GET {path}
    default-server check inter 200ms fall 2 rise 1
    server 0 127.0.0.1:{}
    server 1 127.0.0.1:{}
"""


class Fleet:
    def __init__(self, stack, folder, container):
        self._stack, self._folder, self._container = stack, folder, container
        port, *self._ports = free_ports(3)
        self.replicas = [self._start(index) for index in (0, 1)]
        config = folder / "haproxy.cfg"
        path = container["readinessProbe"]["httpGet"]["path"]
        config.write_text(PROXY.format(port, *self._ports, path=path))
        stack.enter_context(background("haproxy", "-db", "-f", config))
        client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=PATIENCE, trust_env=False)
        self.http = stack.enter_context(client)
        wait_until(self._listening)

    def _start(self, index):
        return self._stack.enter_context(start(self._folder, self._container, port=self._ports[index]))

    def _listening(self):
        with suppress(httpx.ConnectError):
            return self.in_rotation(0)

    def in_rotation(self, index):
        rows = csv.DictReader(self.http.get("/proxy;csv").text.splitlines())
        return any(row["svname"] == str(index) and row["status"].startswith("UP") for row in rows)

    def wait_for_traffic(self, index):
        wait_until(lambda: self.replicas[index].metric("convserve_requests_total", route="predict") >= 50)

    def replace(self, index):
        self.replicas[index] = self._start(index)
        self.wait_for_traffic(index)


@pytest.fixture
def fleet(tmp_path, tiny):
    objects = render(gpu={"enabled": False}, models=[str(tiny)], options={"grace": 2, "workers": 2})
    with ExitStack() as stack:
        yield Fleet(stack, tmp_path, mounted(tmp_path, objects))


@contextmanager
def load(fleet, expected):
    """Yields the count of each outcome, which is complete once the block ends."""
    outcomes, stop = Counter(), threading.Event()

    def client(seed, wanted):
        mine, body = Counter(), png(seed)
        while not stop.is_set():
            try:
                reply = fleet.http.post("/v1/models/tiny/predict?top_k=10", content=body)
                right = reply.is_success and scores(reply.json()["results"][0]) == wanted
                mine["right" if right else reply.status_code] += 1
            except httpx.TransportError as error:
                mine[repr(error)] += 1
        return mine

    with ThreadPoolExecutor(CLIENTS) as pool:
        try:
            clients = [pool.submit(client, seed, expected(picture(seed))) for seed in range(CLIENTS)]
            for index in 0, 1:
                fleet.wait_for_traffic(index)
            yield outcomes
        finally:
            stop.set()
    for each in clients:
        outcomes.update(each.result())


def test_no_request_fails_while_the_replicas_restart_in_turn(fleet, expected):
    with load(fleet, expected) as outcomes:
        for index in 0, 1:
            fleet.replicas[index].process.terminate()
            assert fleet.replicas[index].exit_status() == 0
            fleet.replace(index)
    print(outcomes)
    assert outcomes.keys() == {"right"}


def test_requests_do_fail_if_a_replica_is_killed(fleet, expected):
    with load(fleet, expected) as outcomes:
        fleet.replicas[0].process.kill()
        wait_until(lambda: not fleet.in_rotation(0))
    assert outcomes.keys() > {"right"}
