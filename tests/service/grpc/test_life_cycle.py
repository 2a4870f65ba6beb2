"""Server processes under overload, signals and stalled clients."""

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

from convserve.service.front_end.grpc.protocol import HEALTH, INFERENCE, message
from tests.service.grpc.channels import Client, address_of, outputs, photos, refusal, tensors
from tests.service.servers import PATIENCE, ServerProcess, ServerThread, png, wait_until

pytestmark = pytest.mark.system


def numbered(client, number, rows=1):
    """A call whose answer is no other's."""
    request = tensors("pair", a=np.full((rows, 2, 3), number), b=np.ones((rows, 2, 3)))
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


def test_stalled_uploads_give_way_and_do_not_hold_up_the_probes(tmp_path, pair):
    options = "--grpc-port", 0, "--max-inflight-mb", 4, "--max-body-mb", 1, "--timeout", 10 * PATIENCE
    with ServerProcess(tmp_path, pair, *options) as server, Client(server) as client:
        silence = threading.Event()
        stub = client.channel.stream_unary(f"/{INFERENCE}/ModelInfer")
        try:
            stalled = [stub.future(iter(silence.wait, True), PATIENCE) for _ in range(4)]
            assert client.call("ServerReady").ready
            assert not any(call.done() for call in stalled)
            assert outcome(numbered(client, 5), 5) == "OK"
            first = wait_until(lambda: [call for call in stalled if call.done()])[0]
            assert "did not arrive" in refusal(first, "DEADLINE_EXCEEDED")
        finally:
            silence.set()


def test_one_connection_of_stalled_calls_holds_up_no_other(tmp_path, pair):
    options = "--grpc-port", 0, "--workers", 1, "--max-connections", 32, "--timeout", 10 * PATIENCE
    with (
        ServerProcess(tmp_path, pair, *options) as server,
        Client(server) as greedy,
        Client(server) as neighbour,
    ):
        silence = threading.Event()
        stubs = map(greedy.channel.stream_unary, [f"/{HEALTH}/Check"] * 8 + [f"/{INFERENCE}/ModelInfer"] * 20)
        try:
            stalled = [stub.future(iter(silence.wait, True), PATIENCE) for stub in stubs]
            assert greedy.call("ServerReady").ready  # so those have arrived
            health = HealthStub(neighbour.channel).Check(HealthCheckRequest(), PATIENCE)
            assert health.status == HealthCheckResponse.SERVING
            assert outcome(numbered(neighbour, 5), 5) == "OK"
            assert not any(call.done() for call in stalled)  # none had to give way
        finally:
            silence.set()


def test_a_client_that_never_reads_loses_its_connection_and_its_room(tmp_path, pair):
    rows = np.ones((100_000, 2, 3))
    request = message("inference.ModelInferRequest")(**tensors("pair", a=rows, b=rows))
    options = "--grpc-port", 0, "--workers", 1, "--max-rows", len(rows), "--max-batch-size", 4096
    narrow = [("grpc.http2.bdp_probe", 0), ("grpc.enable_http_proxy", 0)]  # or gRPC reads megabytes ahead
    with (
        ServerProcess(tmp_path, pair, *options, "--timeout", 5) as server,
        Client(server) as neighbour,
        grpc.insecure_channel(address_of(server), narrow) as channel,
    ):
        assert outcome(numbered(neighbour, 1), 1) == "OK"
        unread = channel.unary_stream(f"/{INFERENCE}/ModelInfer")(request.SerializeToString())
        wait_until(lambda: server.metric("convserve_requests_total", route="infer", status="200") == 2)
        assert server.metric("convserve_inflight_bytes") > 0
        wait_until(lambda: server.metric("convserve_inflight_bytes") == 0)
        with pytest.raises(grpc.RpcError):
            next(unread)
        assert unread.code() == grpc.StatusCode.UNAVAILABLE
        assert outcome(numbered(neighbour, 2), 2) == "OK"
        assert server.log.count("did not read a reply") == 1
        assert "Traceback" not in server.log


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
