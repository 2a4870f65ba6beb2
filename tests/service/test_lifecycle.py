"""The server as a process: starting, failing to start, and signals."""

import json
import os
import signal
import socket
import time

import httpx
import pytest

from tests.service.servers import ServerProcess, png, refusal, scores, wait_until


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
        assert not all(reply.done() for reply in [*queued, during_grace])
        with pytest.raises(httpx.ConnectError):
            server.probe("live")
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
def test_a_server_with_a_hung_worker_fails_liveness_and_still_exits(tiny, tmp_path):
    with ServerProcess(tmp_path, tiny, "--hang-timeout", 1, launcher=slowed("run_pictures", 999)) as server:
        time.sleep(1.2)  # being idle is not being hung
        assert server.probe("live") == 200
        assert "hung" in refusal(server.predict(png()), 503)
        assert server.probe("live") == 503
        server.process.terminate()
        assert server.exit_status() == 1
