"""The server as a process: starting, failing to start, and signals."""

import json
import os
import signal
import socket
import sys
import time

import psutil
import pytest

from tests.service import misbehaving
from tests.service.servers import ServerProcess, png, refusal, scores, wait_until
from tests.service.test_workers import Workers


def slowed(method, seconds):
    """A launcher for a server in which a method of the CPU backend first sleeps."""
    program = f"""
import runpy, time
from convserve.engine.cpu.backend import CpuBackend
original = CpuBackend.{method}
CpuBackend.{method} = lambda *args, **kwargs: time.sleep({seconds}) or original(*args, **kwargs)
runpy.run_module("convserve", run_name="__main__")
"""
    return "-c", program


def refuses_connections(server):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", server.port)) != 0


def assert_no_orphans(server):
    with pytest.raises(ProcessLookupError):
        os.killpg(server.process.pid, 0)


def test_a_server_set_up_by_variables_answers_logs_json_and_exits_0(tiny, tmp_path, expected):
    variables = {"MODELS": f"birds={tiny}", "LOG_FORMAT": "json", "GRACE": "0", "PORT": "tcp://10.96.0.7:80"}
    environment = {f"CONVSERVE_{name}": value for name, value in variables.items()}
    with ServerProcess(tmp_path, "--port", 0, environment=environment) as server:
        assert server.url.startswith("http://127.0.0.1:")
        assert scores(server.predict(png(), "birds", top_k=10).json()["results"][0]) == expected(png())
        refused = server.predict(b"junk", "birds")
        server.process.terminate()
        assert server.exit_status() == 0
    entries = [json.loads(line) for line in server.log.splitlines()]
    (entry,) = [entry for entry in entries if entry.get("request_id") == refused.headers["X-Request-ID"]]
    assert (entry["status"], entry["error"]) == (400, refusal(refused, 400))


def test_a_model_that_cannot_load_ends_the_process_with_one_clear_line(tiny, tmp_path):
    server = ServerProcess(tmp_path, tiny, tmp_path / "missing", "--log-level", "warning")
    assert server.exit_status() == 1
    (line,) = server.log.splitlines()
    assert line.count("cannot load") == 1
    assert "missing: there is no such file" in line


@pytest.mark.system
def test_a_port_in_use_is_one_clear_line(tiny, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        server = ServerProcess(tmp_path, tiny, "--port", taken.getsockname()[1])
        assert server.exit_status() == 2
    (line,) = server.log.splitlines()
    assert "already in use" in line


@pytest.mark.system
def test_sigterm_turns_unready_serves_through_the_grace_and_drains(tiny, tmp_path):
    options = "--workers", 2, "--grace", 1.5, "--max-batch-size", 1
    with ServerProcess(tmp_path, tiny, *options, launcher=slowed("run_pictures", 0.5)) as server:
        queued = [server.predict_later(png()) for _ in range(6)]
        wait_until(lambda: server.metric("convserve_queue_depth"))
        server.process.terminate()
        wait_until(lambda: server.probe("ready") == 503)
        assert server.probe("live") == 200
        during_grace = server.predict_later(png())
        server.wait_for_log("stopping once")
        wait_until(lambda: refuses_connections(server))
        assert not all(reply.done() for reply in [*queued, during_grace])
        assert [reply.result().status_code for reply in [*queued, during_grace]] == [200] * 7
        assert during_grace.result().headers["Connection"] == "close"
        assert server.exit_status() == 0
        assert_no_orphans(server)


@pytest.mark.system
def test_no_request_is_lost_to_sigterm_under_load(tiny, tmp_path):
    with ServerProcess(tmp_path, tiny, "--workers", 3, "--grace", 1) as server:

        def client():
            """Sends for as long as a load balancer would: until it sees that the server is unready."""
            statuses = []
            while server.probe("ready") == 200:
                statuses.append(server.predict(png()).status_code)
            return statuses

        clients = [server.background.submit(client) for _ in range(8)]
        wait_until(lambda: server.metric("convserve_requests_total", route="predict") > 100)
        server.process.terminate()
        assert {status for client in clients for status in client.result()} == {200}
        assert server.exit_status() == 0
    assert "Traceback" not in server.log


@pytest.mark.system
@pytest.mark.parametrize(
    ("stop", "busy_with"),
    [(signal.SIGINT, "run_pictures"), (signal.SIGINT, "__init__"), (signal.SIGTERM, "__init__")],
    ids=["Ctrl-C while running", "Ctrl-C while loading", "SIGTERM while loading"],
)
def test_a_stop_does_not_wait_for_work_that_nobody_will_use(tiny, tmp_path, stop, busy_with):
    with ServerProcess(tmp_path, tiny, "--grace", 999, launcher=slowed(busy_with, 999), wait=False) as server:
        if busy_with == "run_pictures":
            server.wait_for_log("ready on")
            server.predict_later(png())
            wait_until(lambda: server.metric("convserve_inflight_bytes"))
        assert server.probe("live") == 200
        server.process.send_signal(stop)
        assert server.exit_status() == 0
        assert_no_orphans(server)
    assert "Traceback" not in server.log


@pytest.mark.system
def test_a_frozen_front_end_does_not_hold_up_the_drain(tiny, tmp_path):
    with Workers(tmp_path, tiny, "--grace", 0, "--hang-timeout", 999) as server:
        os.kill(*server.pids("front end 1"), signal.SIGSTOP)
        server.process.terminate()
        assert server.exit_status() == 0


@pytest.mark.system
def test_the_server_is_not_ready_before_its_decoders_are(tiny, tmp_path):
    path = misbehaving.at_startup(misbehaving.wait_for_permission, tmp_path), *sys.path
    environment = {"PYTHONPATH": os.pathsep.join(map(str, path)), "PERMISSION": str(tmp_path / "go")}
    with ServerProcess(tmp_path, tiny, environment=environment, wait=False) as server:
        server.wait_for_log("loaded tiny")
        time.sleep(0.5)
        assert (server.probe("live"), server.probe("ready")) == (200, 503)
        (tmp_path / "go").touch()
        wait_until(lambda: server.probe("ready") == 200)
        assert server.predict(png()).status_code == 200


@pytest.mark.system
def test_a_worker_gives_back_its_memory_after_a_burst_of_large_tensors(tiny, tmp_path):
    rows = 1000
    entry = {"name": "input", "datatype": "FP32", "shape": [rows, 3, 32, 32]}
    size = 4 * rows * 3 * 32 * 32
    head = json.dumps({"inputs": [entry | {"parameters": {"binary_data_size": size}}]}).encode()
    request = {"content": head + bytes(size), "headers": {"Inference-Header-Content-Length": str(len(head))}}
    with Workers(tmp_path, tiny, "--timeout", 300, count=1) as server:
        worker = psutil.Process(*server.pids("front end 0"))

        def heap():
            memory = worker.memory_info()
            return memory.rss - memory.shared

        before = heap()
        for _ in range(2):
            burst = [
                server.background.submit(server.post, "/v2/models/tiny/infer", **request) for _ in range(24)
            ]
            assert {reply.result().status_code for reply in burst} == {200}
        wait_until(lambda: heap() - before < 2 * size)
