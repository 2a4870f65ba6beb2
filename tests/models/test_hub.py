"""The real hub client against a stand-in hub on 127.0.0.1."""

import hashlib
import json
import logging
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants
from PIL import Image

from convserve.engine.errors import ModelError
from convserve.models.formats.readers import read_checkpoint
from convserve.models.sources import hub as hub_module
from convserve.service.cli import main
from tests.models.checkpoints import save_tiny_resnet

FIRST, SECOND = "a" * 40, "b" * 40


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.requests.append(f"{self.command} {self.path}")
        if hub.refusal:
            return self.reply(hub.refusal[0], {"X-Error-Code": hub.refusal[1]})
        if faults := hub.faults.get((self.command, self.path.rpartition("/")[2])):
            return self.reply(*faults.pop(0))
        if self.path.startswith("/api/"):
            files = [
                {"type": "file", "path": path.name, "size": 1, "oid": "0"}
                for path in hub.commits[hub.main].iterdir()
            ]
            return self.reply(200, {}, json.dumps(files).encode())
        revision, name = self.path.removeprefix("/acme/tiny/resolve/").split("/")
        commit = hub.main if revision == "main" else revision
        if commit not in hub.commits:
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        path = hub.commits[commit] / name
        if not path.exists() and hub.is_mirror:
            return self.reply(404, {})
        if not path.exists():
            return self.reply(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        body = path.read_bytes()
        return self.reply(200, {"X-Repo-Commit": commit, "ETag": hashlib.sha256(body).hexdigest()}, body)

    do_HEAD = do_GET

    def reply(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def waits(monkeypatch):
    """The seconds of each wait before a retry, ours or the client's. They pass at once."""
    waits, now = [], time.monotonic
    monkeypatch.setattr(time, "sleep", waits.append)
    monkeypatch.setattr(time, "monotonic", lambda: now() + sum(waits))
    return waits


@pytest.fixture
def point_at(monkeypatch, tmp_path):
    """Gives the client an empty cache, no token, and a function that aims it at a local port."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)

    def point_at(port):
        endpoint = f"http://127.0.0.1:{port}"
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        )

    return point_at


@pytest.fixture
def hub(point_at, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.commits = {FIRST: save_tiny_resnet(tmp_path / "first", classes=3)}
        server.main, server.refusal, server.requests = FIRST, None, []
        server.faults, server.is_mirror = (
            {},
            False,
        )  # by method and file, the replies that come before the right one
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        point_at(server.server_port)
        yield server
        server.shutdown()


@pytest.fixture
def unanswered():
    """A port that refuses connections or, after `listen()`, accepts them and says nothing."""
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        yield unanswered


def classes(source):
    return read_checkpoint(source).graph.outputs["logits"].shape[1]


def test_a_model_is_downloaded_once_with_a_notice(hub, caplog):
    with caplog.at_level(logging.INFO, "convserve"):
        assert classes("acme/tiny") == 3
    assert "Downloading model.safetensors from acme/tiny" in caplog.messages
    hub.requests.clear()
    assert classes("acme/tiny") == 3
    assert hub.requests == ["HEAD /acme/tiny/resolve/main/config.json"]


def test_a_new_commit_is_followed_unless_the_revision_is_pinned(hub, tmp_path):
    assert classes("acme/tiny") == 3
    hub.commits[SECOND], hub.main = save_tiny_resnet(tmp_path / "second", classes=4), SECOND
    assert classes("acme/tiny") == 4
    hub.requests.clear()
    assert classes(f"acme/tiny@{FIRST}") == 3
    assert hub.requests == []


@pytest.mark.parametrize("outage", ["refused", "silent", "failing", "forbidden"])
def test_a_cached_model_starts_without_the_hub(hub, point_at, unanswered, monkeypatch, outage):
    assert classes("acme/tiny") == 3
    monkeypatch.setattr(hub_module, "CACHED_TIMEOUT", 0.1)
    if outage == "failing":
        hub.refusal = 503, ""
    elif outage == "forbidden":
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    else:
        point_at(unanswered.getsockname()[1])
    if outage == "silent":
        unanswered.listen()
    assert classes("acme/tiny") == 3


def test_an_unreachable_hub_is_reported_without_retries(point_at, unanswered, capfd):
    point_at(unanswered.getsockname()[1])
    with pytest.raises(
        ModelError, match=r"^cannot load acme/tiny: .* the hub at http://127\S+ cannot be reached.*\Z"
    ):
        read_checkpoint("acme/tiny")
    assert capfd.readouterr() == ("", "")


def test_a_download_that_never_finished_is_named_when_offline(hub, tmp_path):
    assert classes("acme/tiny") == 3
    next((tmp_path / "cache").rglob("model.safetensors")).unlink()
    hub.refusal = 503, ""
    with pytest.raises(ModelError, match=r"weights are not in the cache, and the hub .* answered 503"):
        read_checkpoint("acme/tiny")


@pytest.mark.parametrize(
    ("refusal", "complaint"),
    [
        ((401, "GatedRepo"), "is gated: ask for access at .*/acme/tiny and set HF_TOKEN"),
        ((401, "RepoNotFound"), "not a local folder, and the hub .* has no such model"),
        ((404, "RevisionNotFound"), "has no revision 'v2'"),
        ((404, "EntryNotFound"), "has no config.json"),
        ((401, ""), "HF_TOKEN"),
        ((403, ""), "answered 403 Forbidden: set HF_TOKEN"),
    ],
)
def test_the_hubs_refusal_is_explained(hub, refusal, complaint):
    hub.refusal = refusal
    with pytest.raises(ModelError, match=complaint):
        read_checkpoint("acme/tiny@v2")
    assert len(hub.requests) == 1


@pytest.mark.parametrize("request_", [("HEAD", "config.json"), ("GET", "model.safetensors")], ids=" ".join)
def test_a_rejected_token_is_named(hub, request_):
    hub.faults[request_] = [(401, {"X-Error-Message": "Invalid credentials in Authorization header"})]
    with pytest.raises(ModelError, match="answered 401 Unauthorized: set HF_TOKEN"):
        read_checkpoint("acme/tiny")


@pytest.mark.parametrize("status", [429, 502])
@pytest.mark.parametrize("request_", [("HEAD", "config.json"), ("GET", "model.safetensors")], ids=" ".join)
def test_a_cold_start_outlasts_a_busy_hub(hub, status, request_):
    hub.faults[request_] = [(status, {})] * 2
    assert classes("acme/tiny") == 3
    assert hub.faults[request_] == []


@pytest.mark.parametrize(
    ("headers", "expected"),
    [({}, [1, 2, 4, 8, 15]), ({"Retry-After": "25"}, [25, 25]), ({"Retry-After": "3600"}, [])],
)
def test_retries_wait_as_asked_and_end_within_a_minute(hub, waits, headers, expected):
    hub.faults["HEAD", "config.json"] = [(429, headers)] * 100
    with pytest.raises(ModelError, match="answered 429 Too Many Requests"):
        read_checkpoint("acme/tiny")
    assert waits == expected


def test_a_cached_model_does_not_wait_for_a_busy_hub(hub, waits):
    assert classes("acme/tiny") == 3
    hub.refusal = 429, ""
    assert (classes("acme/tiny"), waits) == (3, [])


@pytest.mark.parametrize("method", ["HEAD", "GET"])
def test_a_failed_update_leaves_the_older_snapshot_serving(hub, tmp_path, monkeypatch, caplog, method):
    def offline():
        with monkeypatch.context() as patch:
            patch.setattr(constants, "HF_HUB_OFFLINE", True)
            return classes("acme/tiny")

    assert classes("acme/tiny") == 3
    hub.commits[SECOND], hub.main = save_tiny_resnet(tmp_path / "second", classes=4), SECOND
    hub.faults[method, "model.safetensors"] = [(500, {})] * 100
    assert (classes("acme/tiny"), offline()) == (3, 3)
    assert "its update failed" in caplog.text
    hub.faults.clear()
    assert (classes("acme/tiny"), offline()) == (4, 4)


def test_a_new_commit_without_weights_is_refused_and_strands_nothing(hub, tmp_path, monkeypatch):
    assert classes("acme/tiny") == 3
    hub.commits[SECOND], hub.main = save_tiny_resnet(tmp_path / "second", classes=4), SECOND
    (tmp_path / "second" / "model.safetensors").unlink()
    with pytest.raises(ModelError, match=r"there is no model\.safetensors"):
        read_checkpoint("acme/tiny")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert classes("acme/tiny") == 3


@pytest.fixture
def adapt(tmp_path):
    photos = [tmp_path / f"{colour}.png" for colour in ("red", "green")]
    for photo in photos:
        Image.new("RGB", (32, 32), photo.stem).save(photo)
    return lambda: main(["adapt", "acme/tiny", *map(str, photos), "--device=cpu", f"--output={tmp_path}/new"])


def test_a_mirrors_bare_404_for_an_optional_file_does_not_fail_adapt(hub, adapt, tmp_path):
    hub.is_mirror = True
    assert adapt() == 0
    assert classes(tmp_path / "new") == 3


def test_adapt_fetches_what_it_will_copy_before_its_work(hub, adapt, capsys):
    hub.faults["HEAD", "preprocessor_config.json"] = [(403, {})]
    assert adapt() == 1
    assert capsys.readouterr().out == ""


def test_an_unknown_architecture_is_refused_before_its_weights_are_downloaded(hub):
    (hub.commits[FIRST] / "config.json").write_text('{"architecture": "densenet121"}')
    with pytest.raises(
        ModelError, match=r"'densenet121' is not built in.*convserve convert acme/tiny --output"
    ):
        read_checkpoint("acme/tiny")
    assert not any("safetensors" in request for request in hub.requests)


def test_a_pickle_on_the_hub_is_refused_and_never_downloaded(hub):
    (hub.commits[FIRST] / "model.safetensors").rename(hub.commits[FIRST] / "pytorch_model.bin")
    with pytest.raises(ModelError, match=r"pytorch_model\.bin is a pickle"):
        read_checkpoint("acme/tiny")
    assert not any("pytorch_model" in request for request in hub.requests)
