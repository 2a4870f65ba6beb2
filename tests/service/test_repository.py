"""Loading, at start-up and on request."""

import gc
import shutil
import threading
import time
import weakref

import pytest

import convserve
from convserve.models.formats import converted
from convserve.models.tasks.classification import Classification
from convserve.service.engine import loader
from tests.models.checkpoints import save_tiny_resnet
from tests.models.onnx.files import save
from tests.service.servers import PATIENCE, ServerThread, png, refusal, scores, wait_until


@pytest.fixture(scope="module")
def retrained(tmp_path_factory):
    return save_tiny_resnet(tmp_path_factory.mktemp("models") / "retrained", seed=1)


@pytest.fixture
def folder(tiny, tmp_path):
    """A copy of the tiny model that a test may change."""
    return shutil.copytree(tiny, tmp_path / "models/tiny")


@pytest.fixture
def loads(monkeypatch):
    """Each load waits for `loads.allow.release()`, and leaves its options in `loads.options`."""

    class Held(loader.Runner):
        allow, options = threading.Semaphore(0), []

        def __init__(self, name, checkpoint, options):
            self.options.append(options)
            assert self.allow.acquire(timeout=PATIENCE)
            super().__init__(name, checkpoint, options)

    monkeypatch.setattr(loader, "Runner", Held)
    return Held


def call(server, name, action="load", **options):
    return server.post(f"/v2/repository/models/{name}/{action}", **options)


def states(server, **request):
    return {
        entry["name"]: entry["state"] for entry in server.post("/v2/repository/index", json=request).json()
    }


def answer(reply):
    assert reply.status_code == 200, reply.text
    return scores(reply.json()["results"][0])


def test_the_server_is_live_at_once_and_nothing_serves_while_a_model_tunes(tiny, loads):
    with ServerThread(tiny, f"second={tiny}", wait=False) as server:
        loads.allow.release()
        wait_until(lambda: len(loads.options) == 2)
        assert (server.probe("live"), server.probe("ready")) == (200, 503)
        assert server.get("/v2/models/tiny/ready").status_code == 503
        assert "still loading" in refusal(server.predict(png()), 503)
        assert states(server) == {"tiny": "LOADING", "second": "LOADING"}
        loads.allow.release()
        wait_until(lambda: server.probe("ready") == 200)
        assert server.predict(png()).status_code == server.predict(png(), "second").status_code == 200
    assert [(options.tune, options.check, options.buckets) for options in loads.options] == [
        (True, True, "all")
    ] * 2


def test_loading_and_unloading_are_off_by_default(tiny):
    with ServerThread(tiny) as server:
        for action in ("load", "unload"):
            assert "--allow-load" in refusal(call(server, "tiny", action), 403)
        assert states(server) == {"tiny": "READY"}


def test_a_model_serves_through_its_own_reload_which_does_not_tune(tiny, loads):
    loads.allow.release()
    with ServerThread(tiny, allow_load=True) as server:
        reload = server.background.submit(call, server, "tiny")
        wait_until(lambda: len(loads.options) == 2)
        assert server.predict(png()).status_code == server.probe("ready") == 200
        assert states(server) == {"tiny": "READY"}
        loads.allow.release()
        assert reload.result().status_code == 200
    assert [options.tune for options in loads.options] == [True, False]


def test_requests_admitted_before_a_swap_finish_on_the_old_model(folder, retrained, expected):
    with ServerThread(folder, allow_load=True) as server:
        old, gate = server.model(), server.occupy()
        queued = server.predict_later(png(), top_k=10)
        server.wait_for_queue(1)
        shutil.copy(retrained / "model.safetensors", folder)
        reload = server.background.submit(call, server, "tiny")
        wait_until(lambda: server.model() is not old)
        assert answer(server.predict(png(), top_k=10)) == expected(png(), convserve.load(retrained, "cpu"))
        assert not reload.done()
        gate.open()
        assert answer(queued.result()) == expected(png())
        assert reload.result().status_code == 200
        with pytest.raises(RuntimeError, match="closed"):
            old.plan()


def test_reloads_under_load_lose_no_request_and_leave_no_thread(folder, tiny, retrained, expected):
    either = [expected(png()), expected(png(), convserve.load(retrained, "cpu"))]
    with ServerThread(folder, allow_load=True) as server:
        workers = sum(thread.name == "run" for thread in threading.enumerate())
        done = threading.Event()

        def client():
            seen = set()
            while not done.is_set():
                seen.add(either.index(answer(server.predict(png(), top_k=10))))
            return seen

        clients = [server.background.submit(client) for _ in range(3)]
        try:
            for source in [retrained, tiny] * 3:
                shutil.copy(source / "model.safetensors", folder)
                assert call(server, "tiny").status_code == 200
        finally:
            done.set()
        assert set.union(*(client.result() for client in clients)) == {0, 1}
        assert sum(thread.name == "run" for thread in threading.enumerate()) == workers


def test_reloads_that_wait_for_their_turn_are_merged(tiny, loads):
    loads.allow.release(2)
    with ServerThread(tiny, f"other={tiny}", allow_load=True) as server:
        first = server.background.submit(call, server, "tiny")
        wait_until(lambda: len(loads.options) == 3)
        for _ in range(150):
            server.begin_request("/v2/repository/models/tiny/load", 0).close()
        waiting = [server.background.submit(call, server, name) for name in ("tiny", "tiny", "other")]
        time.sleep(0.5)  # for them all to reach the supervisor
        loads.allow.release(200)
        assert {reply.result().status_code for reply in (first, *waiting)} == {200}
        assert server.metric("convserve_loads_total", model="tiny") == 1 + 1 + 1


def test_a_load_that_follows_an_unload_is_not_merged_with_an_earlier_one(tiny, loads):
    loads.allow.release()
    with ServerThread(tiny, allow_load=True) as server:
        calls = []
        for action in ("load", "load", "unload", "load"):
            calls.append(server.background.submit(call, server, "tiny", action))
            time.sleep(0.2)
        loads.allow.release(3)
        assert {reply.result().status_code for reply in calls} == {200}
        assert states(server) == {"tiny": "READY"}


def test_an_unloaded_models_task_and_labels_are_freed(tiny):
    def tasks():
        gc.collect()
        return sum(
            type(each) is Classification and each.model_name == "fleeting" for each in gc.get_objects()
        )

    with ServerThread(f"fleeting={tiny}", allow_load=True) as server:
        assert server.predict(png(), "fleeting", top_k=3).status_code == 200
        assert tasks() > 0
        assert call(server, "fleeting", "unload").status_code == 200
        assert tasks() == 0


def test_a_failed_reload_leaves_the_old_model_serving(folder, expected):
    with ServerThread(folder, allow_load=True) as server:
        weights = folder / "model.safetensors"
        weights.write_bytes(weights.read_bytes()[:-100])
        assert "cannot load" in refusal(call(server, "tiny"), 400)
        assert server.probe("ready") == 200
        assert answer(server.predict(png(), top_k=10)) == expected(png())
        assert server.metric("convserve_loads_total", result="failure") == 1


def test_an_unloaded_model_is_gone_until_it_is_loaded_again(tiny):
    with ServerThread(tiny, f"other={tiny}", allow_load=True) as server:
        model = weakref.ref(server.model())
        assert [call(server, "tiny", "unload").status_code for _ in range(2)] == [200, 200]
        assert model() is None
        assert "this server has: other" in refusal(server.predict(png()), 404)
        assert server.get("/v2/models/tiny/ready").json()["ready"] is False
        assert server.metric("convserve_model_ready", model="tiny") == 0
        assert states(server) == {"tiny": "UNAVAILABLE", "other": "READY"}
        assert states(server, ready=True) == {"other": "READY"}
        assert server.probe("ready") == 200
        assert call(server, "tiny").status_code == server.predict(png()).status_code == 200


def test_a_client_reaches_only_the_model_folder(folder, pair, tiny, tmp_path):
    shutil.copytree(tiny, tmp_path / "outside")
    (folder.parent / "link").symlink_to(tmp_path / "outside")
    (folder.parent / "notes.txt").touch()
    with ServerThread(allow_load=True, model_dir=folder.parent) as server:
        shutil.copy(pair, folder.parent)
        assert states(server) == {"pair": "UNAVAILABLE", "tiny": "UNAVAILABLE"}
        for name in (
            "outside",
            "link",
            "notes.txt",
            "%2e%2e",
            "..%2foutside",
            "..%5coutside",
            "%00",
            "a" * 300,
        ):
            refusal(call(server, name), 404)
            refusal(call(server, name, "unload"), 404)
        assert "no config or files" in refusal(
            call(server, "tiny", json={"parameters": {"config": "{}"}}), 400
        )
        assert server.metric("convserve_loads_total") == 0
        assert call(server, "tiny").status_code == call(server, "pair").status_code == 200
        assert server.predict(png()).status_code == 200


def test_a_model_is_converted_at_start_up_and_never_for_a_client(folder, tmp_path, monkeypatch):
    sources = []

    def convert(source, destination, size):
        sources.append(source.parent.name)
        destination.mkdir()
        save(destination, "y = Relu(x)")

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(converted, "EXTRA", ())
    monkeypatch.setattr(converted, "_convert", convert)
    (folder / "config.json").write_text('{"architecture": "densenet121"}')
    shutil.copytree(folder, folder.with_name("other"))
    with ServerThread(folder, allow_load=True, model_dir=folder.parent) as server:
        assert call(server, "tiny").status_code == 200  # from the cache
        assert "convserve convert" in call(server, "other").json()["error"]
    assert sources == ["tiny"]
