"""An engine that fails is replaced, and the server goes on."""

import io
import os
import shutil
import signal
import threading
import time
from contextlib import suppress

import httpx
import pytest

import convserve
from tests.models.checkpoints import save_tiny_resnet
from tests.service.servers import png, refusal, scores, wait_until
from tests.service.test_lifecycle import slowed
from tests.service.test_workers import ALONE, Workers, patched

pytestmark = pytest.mark.system


def answer(server, model="tiny"):
    return scores(
        server.predict(png(), model, top_k=10, headers=ALONE).raise_for_status().json()["results"][0]
    )


def kill_engine(server, number=signal.SIGKILL):
    """Returns once the supervisor has noticed."""
    before = server.log.count("it is being replaced")
    os.kill(server.pids("engine cpu")[-1], number)
    wait_until(lambda: server.log.count("it is being replaced") > before)


def wait_until_ready(server):
    wait_until(lambda: all(server.get("/v2/health/ready", headers=ALONE).is_success for _ in range(8)))


def test_a_dead_engine_is_replaced_with_the_models_that_were_serving(tiny, tmp_path, expected):
    with Workers(tmp_path, tiny, f"kept={tiny}", f"gone={tiny}", "--allow-load", "--grace", 0) as server:
        assert server.post("/v2/repository/models/gone/unload").status_code == 200
        for _ in range(2):
            kill_engine(server)
            assert server.probe("live") == 200
            wait_until_ready(server)
            assert [answer(server, name) for name in ("tiny", "kept") * 4] == [expected(png())] * 8
        assert server.predict(png(), "gone").status_code == 404
        assert server.post("/v2/repository/models/gone/load").status_code == 200
        assert server.metric("convserve_queue_depth") == server.metric("convserve_inflight_bytes") == 0
        server.process.terminate()
        assert server.exit_status() == 0
    assert "Traceback" not in server.log


def test_requests_get_their_own_answer_or_503_while_engines_and_front_ends_are_killed(
    tiny, tmp_path, expected
):
    stop = threading.Event()
    with Workers(tmp_path, tiny, "--max-batch-size", 4) as server:

        def client(seed):
            while not stop.is_set():
                with suppress(httpx.TransportError):
                    reply = server.predict(png(seed), top_k=10)
                    assert reply.status_code == 503 or scores(reply.json()["results"][0]) == expected(
                        png(seed)
                    )

        clients = [server.background.submit(client, seed) for seed in range(8)]
        try:
            for round in range(3):
                time.sleep(0.3)
                os.kill(server.pids(f"front end {round % 2}")[-1], signal.SIGKILL)
                kill_engine(server)
                wait_until(lambda round=round: server.log.count("has been replaced") == 2 * (round + 1))
        finally:
            stop.set()
        for each in clients:
            each.result()
        assert [answer(server) for _ in range(8)] == [expected(png())] * 8
        assert server.metric("convserve_queue_depth") == server.metric("convserve_inflight_bytes") == 0
    assert "Traceback" not in server.log


def test_a_replacement_never_serves_new_weights_under_the_old_description(tiny, tmp_path, expected):
    folder = shutil.copytree(tiny, tmp_path / "tiny")
    with Workers(tmp_path, folder, count=1) as server:
        before = server.get("/v1/models/tiny").json()["fingerprint"]
        shutil.copy(save_tiny_resnet(tmp_path / "retrained", seed=1) / "model.safetensors", folder)
        kill_engine(server)
        wait_until_ready(server)
        assert answer(server) == expected(png(), convserve.load(folder, "cpu"))
        assert server.get("/v1/models/tiny").json()["fingerprint"] != before
    assert "the files of tiny have changed" in server.log


def test_liveness_fails_only_while_the_engine_keeps_failing(tiny, tmp_path, expected):
    folder = shutil.copytree(tiny, tmp_path / "tiny")
    launcher = patched("server.RESTART_DELAYS, server.STABLE_SECONDS = [0.3], 0.5")
    with Workers(tmp_path, folder, count=1, launcher=launcher) as server:
        away = folder.rename(tmp_path / "away")
        kill_engine(server)
        assert (server.probe("live"), server.probe("ready")) == (200, 503)
        assert "the engine of cpu has failed" in refusal(server.predict(png()), 503)
        wait_until(lambda: server.probe("live") == 503)
        assert len(server.pids("engine cpu")) >= 5
        assert "no such file" in server.get("/v2/health/live").json()["error"]
        away.rename(folder)
        wait_until(lambda: server.probe("live") == 200)
        assert answer(server) == expected(png())


def test_a_hung_batch_fails_its_requests_and_the_engine_is_replaced(tiny, tmp_path):
    with Workers(
        tmp_path, tiny, "--hang-timeout", 1, count=1, launcher=slowed("run_pictures", 999)
    ) as server:
        time.sleep(1.2)  # being idle is not being hung
        assert len(server.pids("engine cpu")) == 1
        assert "hung" in refusal(server.predict(png()), 503)
        server.wait_for_log("has been replaced")
        assert server.probe("live") == server.probe("ready") == 200


def test_a_frozen_engine_is_replaced(tiny, tmp_path, expected):
    launcher = patched("server.MIN_SILENCE_SECONDS = 5")
    with Workers(tmp_path, tiny, "--hang-timeout", 5, count=1, launcher=launcher) as server:
        os.kill(*server.pids("engine cpu"), signal.SIGSTOP)  # as when a native call hangs and keeps the GIL
        assert "has been silent" in refusal(server.predict(png()), 503)
        wait_until_ready(server)
        assert answer(server) == expected(png())


@pytest.mark.parametrize("child", ["engine cpu", "front end 0"])
def test_a_child_that_dies_before_the_server_is_ready_ends_it(tiny, tmp_path, child):
    with Workers(tmp_path, tiny, count=1, launcher=slowed("__init__", 999), wait=False) as server:
        os.kill(*server.pids(child), signal.SIGKILL)
        assert server.exit_status() == 1
    assert "ready on" not in server.log
    assert "Traceback" not in server.log


def test_a_reload_that_waits_for_a_slow_upload_does_not_hold_up_a_replacement(tiny, tmp_path, expected):
    with Workers(tmp_path, tiny, "--allow-load", "--timeout", 600, count=1) as server:
        body, hurry = io.BytesIO(png().ljust(2**23, b"\0")), threading.Event()

        def trickle(upload):
            while piece := body.read(-1 if hurry.wait(0.1) else 2**13):
                upload.sendall(piece)
            return upload.recv(12)

        with server.begin_request("/v1/models/tiny/predict", 2**23) as upload:
            status = server.background.submit(trickle, upload)
            wait_until(lambda: server.metric("convserve_inflight_bytes"))
            reload = server.background.submit(server.post, "/v2/repository/models/tiny/load")
            wait_until(lambda: server.metric("convserve_loads_total", result="success") == 2)
            kill_engine(server)
            wait_until_ready(server)
            assert answer(server) == expected(png())
            assert not reload.done()
            hurry.set()
            assert status.result() == b"HTTP/1.1 503"  # its model went with the engine
        assert reload.result().status_code == 200
    assert "Traceback" not in server.log


def test_a_frozen_front_end_does_not_hold_up_a_replacement(tiny, tmp_path, expected):
    with Workers(tmp_path, tiny) as server:
        os.kill(*server.pids("front end 1"), signal.SIGSTOP)
        for count in (1, 2):
            kill_engine(server)
            wait_until(lambda count=count: server.log.count("has been replaced") == count)
        os.kill(*server.pids("front end 1"), signal.SIGCONT)
        wait_until_ready(server)
        assert [answer(server) for _ in range(8)] == [expected(png())] * 8
    assert "Traceback" not in server.log


def test_a_frozen_engine_does_not_hold_up_a_shutdown(tiny, tmp_path):
    with Workers(tmp_path, tiny, "--grace", 0, count=1) as server:
        os.kill(*server.pids("engine cpu"), signal.SIGSTOP)
        server.process.terminate()
        assert server.exit_status() == 1


def test_a_load_that_comes_before_every_front_end_is_serving_is_not_lost(tiny, tmp_path, expected):
    shutil.copytree(tiny, tmp_path / "models" / "early")
    launcher = patched(
        "import asyncio",
        "start = server.FrontEnd.start_serving",
        "async def start_slowly(self):",
        "    await start(self)",
        "    print('listening on http://127.0.0.1:%d' % self.http_listener.getsockname()[1], flush=True)",
        "    await asyncio.sleep(3)",
        "server.FrontEnd.start_serving = start_slowly",
    )
    options = "--allow-load", "--model-dir", tmp_path / "models"
    with Workers(tmp_path, tiny, *options, count=1, launcher=launcher, wait=False) as server:
        assert server.post("/v2/repository/models/early/load").status_code == 200
        server.wait_for_log("ready on")
        assert answer(server, "early") == expected(png())
