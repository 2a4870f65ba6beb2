"""Server processes under overload and signals."""

import itertools
import os
import re
import signal
import socket
import threading
import time
from collections import Counter
from contextlib import ExitStack

import grpc
import numpy as np
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from tests.service.grpc.channels import Client, address_of, outputs, photos, refusal, tensors
from tests.service.grpc.links import Link
from tests.service.servers import PATIENCE, ServerProcess, ServerThread, png, wait_until

pytestmark = pytest.mark.system


def numbered(client, number, rows=1):
    """A call whose answer is no other's."""
    ones = np.ones((rows, 2, 3), np.float32)
    request = tensors("pair", a=number * ones, b=ones)
    return client.infer(request, seconds=5 * PATIENCE)


def outcome(call, number):
    if call.code() == grpc.StatusCode.OK:
        np.testing.assert_array_equal(outputs(call)["sum"], number + 1)
    return call.code().name


def test_every_call_of_a_burst_is_answered_or_refused_and_counted(tmp_path, pair):
    options = "--grpc-port", 0, "--workers", 2, "--max-queue", 8, "--max-batch-size", 2
    with ServerProcess(tmp_path, pair, *options) as server, ExitStack() as stack:
        clients = [stack.enter_context(Client(server)) for _ in range(8)]
        calls = [numbered(clients[number % 8], number, rows=64) for number in range(3000)]
        codes = Counter(map(outcome, calls, itertools.count()))
        assert codes.keys() == {"OK", "UNAVAILABLE"}
        assert all("overloaded" in call.details() for call in calls if call.exception())
        for status, code in ("200", "OK"), ("503", "UNAVAILABLE"):
            assert server.metric("convserve_requests_total", route="infer", status=status) == codes[code]
        assert server.metric("convserve_inflight_bytes") == server.metric("convserve_queue_depth") == 0
        assert outcome(numbered(clients[0], 1), 1) == "OK"


def test_calls_that_arrive_together_reach_the_engine_together(tmp_path, pair):
    with (
        ServerProcess(tmp_path, pair, "--grpc-port", 0, "--workers", 1) as server,
        Link(address_of(server)) as link,
        Client(link.address) as client,
    ):
        assert client.call("ServerReady").ready
        for _ in range(10):
            link.up.stall()
            calls = [numbered(client, number) for number in range(24)]
            wait_until(lambda: link.up.held.count(b"FP32") == 2 * 24)
            link.up.resume()
            assert set(map(outcome, calls, itertools.count())) == {"OK"}
        assert server.metric("convserve_batch_size_count") < 240 / 3


@pytest.mark.parametrize("workers", [1, 2])
def test_sigterm_answers_every_call_that_reached_the_server(tmp_path, pair, workers):
    """Each client keeps 16 calls on their way, until it finds the port closed."""

    def keep_calling(client):
        calls, places, refused = [], threading.Semaphore(16), threading.Event()

        def ended(call):
            if call.code() != grpc.StatusCode.OK:
                refused.set()
            places.release()

        while places.acquire(timeout=PATIENCE) and not refused.is_set():
            calls.append(numbered(client, len(calls)))
            calls[-1].add_done_callback(ended)
        return calls

    options = "--grpc-port", 0, "--workers", workers, "--grace", 0.3
    with ServerProcess(tmp_path, pair, *options) as server, ExitStack() as stack:
        clients = [stack.enter_context(Client(server)) for _ in range(4)]
        assert all(client.call("ServerReady").ready for client in clients)
        loads = [server.background.submit(keep_calling, client) for client in clients]
        wait_until(lambda: server.metric("convserve_requests_total", route="infer") > 300)
        server.process.terminate()
        assert server.exit_status() == 0
        ended = [(outcome(call, number), call) for load in loads for number, call in enumerate(load.result())]
    codes = Counter(code for code, _ in ended)
    assert codes.keys() == {"OK", "UNAVAILABLE"}
    assert all("failed to connect" in call.details() for code, call in ended if code != "OK")
    assert re.findall(r"/ModelInfer (\d+)", server.log) == ["200"] * codes["OK"]
    assert "Traceback" not in server.log


def test_a_drain_waits_for_a_running_call_and_not_for_a_watch_or_an_idle_client(tiny):
    with (
        ServerThread(tiny, grpc_port=0, grace=PATIENCE, timeout=10 * PATIENCE) as server,
        ExitStack() as stack,
    ):
        client, idle = stack.enter_context(Client(server)), stack.enter_context(Client(server))
        assert idle.call("ServerReady").ready
        watch = HealthStub(client.channel).Watch(HealthCheckRequest(), PATIENCE)
        assert next(watch).status == HealthCheckResponse.SERVING
        gate = server.gate()
        running = client.infer(photos(png()))
        wait_until(lambda: gate.calls)
        server._loop.call_soon_threadsafe(server.server.terminate)
        assert next(watch).status == HealthCheckResponse.NOT_SERVING
        server._loop.call_soon_threadsafe(server.server.stopping.set)
        assert "shutting down" in refusal(watch, "UNAVAILABLE")
        time.sleep(1.5)  # longer than a drain waits on a quiet connection
        gate.open()
        assert outputs(running)["logits"].shape == (1, 10)
        wait_until(lambda: not server._thread.is_alive())


def test_a_call_waits_for_the_replacement_of_a_front_end(tmp_path, pair):
    with ServerProcess(tmp_path, pair, "--grpc-port", 0, "--workers", 1, "--log-level", "debug") as server:
        os.kill(int(server.wait_for_log(r"front end 0 is process (\d+)")[1]), signal.SIGKILL)
        server.wait_for_log("is being replaced")
        with Client(server) as client:
            assert outcome(numbered(client, 5), 5) == "OK"


def test_a_connection_that_never_speaks_gives_up_its_place(tmp_path, pair):
    with ServerProcess(tmp_path, pair, "--grpc-port", 0, "--workers", 1, "--max-connections", 1) as server:
        host, port = address_of(server).split(":")
        with socket.create_connection((host, port), PATIENCE) as silent:
            assert silent.recv(4096)  # the server's settings
            with Client(server) as client:
                assert "failed to connect" in refusal(numbered(client, 5), "UNAVAILABLE")
            while silent.recv(4096):
                pass
        with Client(server) as client:
            assert outcome(numbered(client, 5), 5) == "OK"


def test_a_port_in_use_stops_the_start(tmp_path, pair):
    with ServerProcess(tmp_path, pair, "--grpc-port", 0, "--workers", 2) as first:
        port = address_of(first).rpartition(":")[2]
        second = ServerProcess(tmp_path, pair, "--grpc-port", port, "--workers", 2)
        assert second.exit_status() == 2
        assert f"cannot listen on 127.0.0.1 port {port}" in second.log
