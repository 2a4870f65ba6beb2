"""The server on a GPU, which is emulated where there is none."""

import json
import os
import re
import signal

import numpy as np
import pytest

from convserve.models.images.decoding import open_image
from tests.models.runners import classify, runner_of
from tests.service.servers import (
    Gate,
    ServerProcess,
    ServerThread,
    encode,
    picture,
    png,
    refusal,
    scores,
    wait_until,
)

OPTIONS = "--no-tune", "--max-batch-size", 1


def assert_close(found, wanted):
    assert np.linalg.norm(np.subtract(found, wanted)) <= 5e-3 * np.linalg.norm(wanted)


def top_class(reply):
    return reply.json()["results"][0]["predictions"][0]["index"]


def logs(probabilities):
    """The logits, less their mean."""
    return np.log(probabilities) - np.log(probabilities).mean()


def test_predictions_tensors_and_traces_pass_through_the_kernels(tiny, library, gpu):
    files = [png(1), encode(picture(2, size=(33, 70)), "JPEG"), png(3)]
    tensor = np.random.default_rng(0).normal(size=(3, 32, 32)).astype(np.float32)[None]
    entry = {"name": "input", "datatype": "FP32", "shape": tensor.shape, "data": tensor.tolist()}
    with ServerThread(tiny, device="cuda", no_tune=True, max_batch_size=1) as server:
        assert server.get("/v1/models/tiny").json()["device"] == "cuda:0"
        assert server.metric("convserve_gpu_memory_bytes", model="tiny") > 0
        replies = [server.predict_later(file, top_k=10, embedding=True) for file in files]
        steps = server.post("/v1/models/tiny/trace", content=png()).json()["steps"]
        decoding = server.post("/v1/models/tiny/trace", content=files[1]).json()["steps"][0]
        cut_off = server.predict(files[1][:-40]), server.post("/v1/models/tiny/trace", content=files[1][:-40])
        logits = server.post("/v2/models/tiny/infer", json={"inputs": [entry]}).json()["outputs"][0]["data"]
        launches = server.get("/v1/models/tiny/plan").json()["launches"]
        results = [reply.result().json()["results"][0] for reply in replies]

    for file, result in zip(files, results, strict=True):
        (wanted,) = classify(
            library, [runner_of(library).prepare(open_image(file))], top_k=10, embedding=True
        )
        by_class = sorted(wanted.predictions, key=lambda prediction: prediction.index)
        assert_close(logs(scores(result)), logs([prediction.score for prediction in by_class]))
        assert_close(result["embedding"], wanted.embedding)
    assert_close(logits, library.run({"input": tensor})["logits"][0])
    assert [step["kernel"] for step in steps] == [launch["kernel"] for launch in launches]
    assert decoding["kernel"].startswith("jpeg")
    assert [(reply.status_code, "truncated" in reply.text) for reply in cut_off] == [(400, True)] * 2


class Emulated(ServerProcess):
    """A server process on emulated GPUs, whose faults a test switches from outside."""

    def __init__(self, folder, *arguments, sms="90", device="cuda", program=("-m", "convserve"), **options):
        self._faults = folder / "faults.json"
        launcher = "-m", "tests.emulator", "--sm", sms, "--faults", self._faults, *program
        super().__init__(folder, *arguments, *OPTIONS, "--device", device, launcher=launcher, **options)

    def inject(self, **faults):
        draft = self._faults.with_suffix(".draft")
        draft.write_text(json.dumps(faults))
        draft.replace(self._faults)


@pytest.mark.system
def test_a_sticky_error_fails_the_waiting_requests_and_the_engine_is_replaced(tiny, tmp_path):
    with Emulated(tmp_path, tiny, "--grace", 0) as server:
        before = server.predict(png()).json()["results"]
        server.inject(hang=True)
        waiting = [server.predict_later(png()) for _ in range(5)]
        server.wait_for_queue(3)  # and one in each lane
        server.inject(illegal_address=True)
        for reply in waiting:
            assert "the engine of cuda has failed" in refusal(reply.result(), 503)
        server.inject()
        assert (server.probe("live"), server.probe("ready")) == (200, 503)
        server.wait_for_log("has been replaced")
        assert server.predict(png()).json()["results"] == before
        server.process.terminate()
        assert server.exit_status() == 0


@pytest.mark.system
def test_a_hung_gpu_fails_the_waiting_requests_and_cannot_hold_up_the_exit(tiny, tmp_path):
    with Emulated(tmp_path, tiny, "--hang-timeout", 2) as server:
        server.inject(hang=True)
        waiting = [server.predict_later(png()) for _ in range(4)]
        for reply in waiting:
            assert "hung" in refusal(reply.result(), 503)
        assert server.probe("ready") == 503
        server.process.terminate()
        assert server.exit_status() == 0


@pytest.mark.system
def test_running_out_of_gpu_memory_fails_only_that_load(tiny, tmp_path):
    with Emulated(tmp_path, tiny, "--allow-load", "--grace", 0) as server:
        before, memory = server.predict(png()).json()["results"], server.metric("convserve_gpu_memory_bytes")
        server.inject(out_of_memory=True)
        assert "memory" in refusal(server.post("/v2/repository/models/tiny/load"), 400)
        assert (server.probe("live"), server.probe("ready")) == (200, 200)
        assert server.predict(png()).json()["results"] == before
        server.inject()
        reload = server.background.submit(server.post, "/v2/repository/models/tiny/load")
        wait_until(lambda: server.predict(png()).json()["results"] != before or reload.done())
        assert reload.result().status_code == 200
        assert server.predict(png()).json()["results"] == before
        assert server.metric("convserve_gpu_memory_bytes") == memory
        server.process.terminate()
        assert server.exit_status() == 0


@pytest.mark.system
def test_the_device_option_picks_the_gpu_for_every_thread(tiny, library, tmp_path):
    with Emulated(tmp_path, tiny, "--grace", 0, sms="75,90", device="cuda:1") as server:
        assert server.get("/v1/models/tiny").json()["device"] == "cuda:1"
        assert server.get("/v1/models/tiny/plan").json()["arch"] == "sm_90"
        replies = [server.predict_later(png(seed)) for seed in range(4)]
        for seed, reply in enumerate(replies):
            assert (
                reply.result().json()["results"][0]["predictions"][0]["index"]
                == library.predict([png(seed)])[0][0].index
            )
        server.process.terminate()
        assert server.exit_status() == 0  # the emulator fails a process that has mixed up its devices


TELLING_WHAT_IT_SEES = """
from convserve.engine import devices
from convserve.models.runner import Runner
from convserve.service.cli import main
from tests import emulator

def close(model, close=Runner.close):
    close(model)
    print(f"it saw {devices.gpu_count()} and used {sorted(emulator.contexts())}", flush=True)

Runner.close = close
raise SystemExit(main())
"""


@pytest.mark.system
@pytest.mark.parametrize(("visible", "card", "arch"), [(None, 1, "sm_86"), ("1,2,0", 2, "sm_90")])
def test_an_engine_sees_only_its_own_card_and_keeps_its_name(tiny, library, tmp_path, visible, card, arch):
    options = {"sms": "75,86,90", "device": "cuda:1", "program": ("-c", TELLING_WHAT_IT_SEES)}
    environment = {"CUDA_VISIBLE_DEVICES": visible} if visible else None
    with Emulated(tmp_path, tiny, "--allow-load", **options, environment=environment) as server:
        assert server.get("/v1/models/tiny").json()["device"] == "cuda:1"
        assert server.get("/v1/models/tiny/plan").json()["arch"] == arch
        assert top_class(server.predict(png())) == library.predict([png()])[0][0].index
        assert server.post("/v2/repository/models/tiny/unload").status_code == 200
        assert server.wait_for_log("it saw .*")[0] == f"it saw 1 and used [{card}]"


@pytest.mark.system
@pytest.mark.parametrize(("sms", "environment"), [("90", None), ("90,90", {"CUDA_VISIBLE_DEVICES": "1"})])
def test_a_missing_gpu_is_never_replaced_by_the_cpu(tiny, tmp_path, sms, environment):
    options = {"sms": sms, "device": "cuda:1", "environment": environment}
    server = Emulated(tmp_path, tiny, "--log-level", "warning", **options)
    assert server.exit_status() == 1
    (line,) = server.log.splitlines()
    assert "cannot use cuda:1: this machine has no such GPU" in line


def test_a_jpeg_reaches_the_device_without_a_decoder_and_the_host_judges_one_that_the_device_fails_on(
    tiny, gpu
):
    good = encode(picture(2), "JPEG")
    repairable, cut_off = good[:-2] + b"\x55" * 9 + good[-2:], good[:-60]
    with ServerThread(
        tiny, device="cuda", jpeg="device", no_tune=True, no_check=True, max_batch_size=1
    ) as server:
        host = server.gate_decoders()
        host.open()
        (on_device,) = server.predict(good).json()["results"]
        assert server.post("/v1/models/tiny/predict", files={"file": good}).json()["results"] == [on_device]
        assert not host.files
        assert server.predict(repairable).json()["results"] == [on_device]
        assert host.files == [repairable]
        assert "image 1 of 1: the JPEG file is cut off" in refusal(server.predict(cut_off), 400)
        assert server.metric("convserve_queue_depth") == server.metric("convserve_inflight_bytes") == 0


def test_two_cards_both_get_work_and_the_idle_one_gets_the_next(tiny, library, emulator):
    options = {"no_tune": True, "no_check": True, "max_batch_size": 1}
    with ServerThread(tiny, device="cuda:0,cuda:1", **options) as server:
        assert server.get("/v1/models/tiny").json()["device"] == "cuda:0,cuda:1"
        server.gates = gates = [Gate(server.model(engine=index).backend, "run_pictures") for index in (0, 1)]
        stuck = server.predict_later(png())
        wait_until(lambda: gates[0].calls or gates[1].calls)
        idle, busy = sorted(gates, key=lambda gate: len(gate.calls))
        idle.open()
        for seed in (1, 2, 3):
            assert top_class(server.predict(png(seed))) == library.predict([png(seed)])[0][0].index
        assert (len(idle.calls), len(busy.calls)) == (3, 1)
        busy.open()
        assert top_class(stuck.result()) == library.predict([png()])[0][0].index


@pytest.mark.system
def test_every_card_gets_an_engine_and_one_serves_while_another_is_replaced(tiny, library, tmp_path):
    options = "--grace", 0, "--workers", 2, "--log-level", "debug"
    with Emulated(tmp_path, tiny, *options, sms="90,90", device="cuda:all") as server:
        assert server.get("/v1/models/tiny").json()["device"] == "cuda:0,cuda:1"

        def assert_answers():
            for seed, reply in enumerate([server.predict_later(png(seed)) for seed in range(6)]):
                assert top_class(reply.result()) == library.predict([png(seed)])[0][0].index

        def engine_pids():
            return [int(pid) for pid in re.findall(r"engine cuda:0 is process (\d+)", server.log)]

        assert_answers()
        os.kill(engine_pids()[0], signal.SIGKILL)
        wait_until(lambda: len(engine_pids()) == 2)
        os.kill(engine_pids()[1], signal.SIGSTOP)  # so that it stays down for now
        assert_answers()
        assert server.probe("ready") == 200
        os.kill(engine_pids()[1], signal.SIGCONT)
        server.wait_for_log("the engine of cuda:0 has been replaced")
        assert_answers()
        server.process.terminate()
        assert server.exit_status() == 0


def test_reloads_give_back_all_their_gpu_memory(tiny, emulator):
    idle = emulator.memory_in_use()
    with ServerThread(
        tiny, device="cuda", no_tune=True, no_check=True, max_batch_size=1, allow_load=True
    ) as server:
        loaded = emulator.memory_in_use()
        assert server.post("/v2/repository/models/tiny/load").status_code == 200
        assert emulator.memory_in_use() == loaded > idle
        assert server.post("/v2/repository/models/tiny/unload").status_code == 200
        assert emulator.memory_in_use() == idle
