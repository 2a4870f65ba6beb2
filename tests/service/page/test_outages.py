"""The page tells the truth about a server that is locked, down, frozen, loading or redeployed."""

import os
import shutil
import signal
import threading
from contextlib import contextmanager

import pytest

import convserve
from convserve.service.engine import process as engine
from tests.deploy.tools import free_ports
from tests.models.checkpoints import save_tiny_mobilenet, save_tiny_resnet
from tests.service.page.steps import layer_names, pick, shown, wait_for_calls
from tests.service.servers import PATIENCE, ServerProcess, ServerThread, png

pytestmark = pytest.mark.system


@pytest.fixture
def port():
    return free_ports(1)[0]


def test_a_wrong_key_is_refused_and_try_again_sends_the_corrected_one(page, expect, tiny):
    with ServerThread(tiny, api_key="sesame") as server:
        page.goto(server.url)
        expect(page.get_by_role("alert")).to_contain_text("needs its API key")
        for key, sentence in [("barley", "The server refused that API key."), ("sésame", "only ASCII")]:
            page.fill("#key", key)
            page.press("#key", "Enter")
            expect(page.get_by_role("alert")).to_contain_text(sentence)
            expect(page.locator("#status")).to_have_text("Locked")
        page.fill("#key", "sesame")
        page.get_by_role("button", name="Try again").click()
        expect(page.locator("#status")).to_have_text("Ready on cpu")
        expect(page.get_by_role("alert")).to_be_hidden()


def test_a_locked_page_notices_that_the_server_needs_no_key_any_more(page, expect, tiny, port):
    with ServerThread(tiny, port=port, api_key="sesame") as server:
        page.goto(server.url)
        expect(page.locator("#status")).to_have_text("Locked")
    with ServerThread(tiny, port=port):
        expect(page.locator("#status")).to_have_text("Ready on cpu")
        expect(page.get_by_role("alert")).to_be_hidden()


def test_an_idle_page_notices_a_stop_and_a_start(page, expect, tiny, port):
    with ServerThread(tiny, port=port) as server:
        page.goto(server.url)
        expect(page.locator("#status")).to_have_text("Ready on cpu")
    expect(page.get_by_role("alert")).to_contain_text("The server cannot be reached")
    expect(page.locator("#status")).to_have_text("No connection")
    with ServerThread(tiny, port=port):
        expect(page.locator("#status")).to_have_text("Ready on cpu")
        expect(page.get_by_role("alert")).to_be_hidden()


def test_after_a_restart_the_page_goes_on_with_the_same_model(
    page, expect, tiny, pair, library, port, monkeypatch
):
    with ServerThread(pair, tiny, port=port) as server:
        page.goto(server.url)
        page.select_option("#model", "tiny")
        pick(page, png(0), "first.png")
        expect(page.locator("#legend")).to_contain_text("Trace of first.png")
    expect(page.locator("#status")).to_have_text("No connection")
    page.click("#retry")
    page.click("#trace")
    pick(page, png(1), "second.png")
    expect(page.locator("#legend")).to_contain_text("Trace of first.png, an earlier photo")

    may_load, load = threading.Event(), engine.load_model
    monkeypatch.setattr(engine, "load_model", lambda *arguments: may_load.wait(PATIENCE) and load(*arguments))
    with ServerThread(pair, tiny, port=port, wait=False):
        try:
            expect(page.locator("#status")).to_have_text("Waiting for tiny to load…")
            page.press("#key", "Enter")  # connects anew, as Try again does
            expect(page.locator("#status")).to_have_text("Waiting for tiny to load…")
        finally:
            may_load.set()
        expect(page.locator("#classes li")).to_have_text(shown(*library.predict(png(1))))
        expect(page.locator("#legend")).to_contain_text("Trace of second.png")
        expect(page.locator("#model")).to_have_value("tiny")
        expect(page.get_by_role("alert")).to_be_hidden()


def test_a_model_that_is_unloaded_is_not_exchanged_for_another(page, expect, tiny, pair):
    with ServerThread(tiny, pair, allow_load=True) as server:
        page.goto(server.url)
        expect(page.locator("#status")).to_have_text("Ready on cpu")
        server.post("/v2/repository/models/tiny/unload")
        expect(page.get_by_role("alert")).to_have_text("The server no longer has tiny.")
        expect(page.locator("#model")).to_have_value("tiny")
        page.select_option("#model", "pair")
        expect(page.locator("#steps .layer")).to_have_count(2)
        expect(page.get_by_role("alert")).to_be_hidden()


def test_a_server_that_needs_a_restart_is_not_called_ready(page, expect, tiny):
    with ServerThread(tiny, hang_timeout=0.5) as server:
        page.goto(server.url)
        expect(page.locator("#status")).to_have_text("Ready on cpu")
        server.occupy()
        expect(page.get_by_role("alert")).to_contain_text("the server needs a restart")
        expect(page.locator("#status")).to_have_text("Out of order")


@contextmanager
def frozen(server):
    os.killpg(server.process.pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.killpg(server.process.pid, signal.SIGCONT)


def test_a_frozen_server_gets_a_message_and_its_answer_once_it_thaws(page, expect, tiny, library, tmp_path):
    with ServerProcess(tmp_path, tiny) as server:
        page.goto(server.url)
        expect(page.locator("#measure")).to_have_text("Share of MACs")
        with frozen(server):
            pick(page, png())
            expect(page.get_by_role("alert")).to_contain_text("The server has not answered for 5 seconds")
            expect(page.locator("#status")).to_have_text("No connection")
            expect(page.locator("#stage")).not_to_have_class("busy")
        expect(page.locator("#classes li")).to_have_text(shown(*library.predict(png())))
        expect(page.get_by_role("alert")).to_be_hidden()
        assert server.metric("convserve_requests_total", route="list_models", status="304") > 0
        assert "/v1/models 304" not in server.log


def test_a_request_that_keeps_breaking_is_repeated_only_a_few_times(page, expect, tiny):
    attempts = []
    page.route("**/preview", lambda route: (attempts.append(route), route.abort()))
    with ServerThread(tiny) as server:
        page.goto(server.url)
        expect(page.locator("#status")).to_have_text("Ready on cpu")
        pick(page, png())
        wait_for_calls(page, attempts, 4)
        for _ in range(3):
            page.wait_for_event("response", lambda reply: reply.url.endswith("/v1/models"))
        assert len(attempts) == 4
        page.unroute("**/preview")
        page.click("#retry")
        expect(page.locator("#classes li")).to_have_count(5)


@pytest.mark.parametrize("polled", [True, False], ids=["a poll tells", "a trace comes first"])
def test_other_weights_under_the_same_name_bring_their_own_layers(page, expect, tmp_path, polled):
    folder = save_tiny_resnet(tmp_path / "net")
    with ServerThread(folder, allow_load=True) as server:
        page.goto(server.url)
        pick(page, png())
        expect(page.locator("#measure")).to_have_text("Share of time")
        if not polled:
            listing = server.get("/v1/models").json()
            page.route("**/v1/models", lambda route: route.fulfill(json=listing))
        shutil.rmtree(folder)
        new = convserve.load(save_tiny_mobilenet(folder), device="cpu")
        assert server.post("/v2/repository/models/net/load").status_code == 200
        if not polled:
            shares = page.locator("#steps .share").all_text_contents()
            page.click("#trace")
            expect(page.get_by_role("alert")).to_have_text("The model has just been replaced.")
            expect(page.locator("#steps .share")).to_have_text(shares)
            page.unroute("**/v1/models")
        expect(page.locator("#classes li")).to_have_text(shown(*new.predict(png())))
        expect(page.locator("#legend")).to_contain_text("Trace of photo.png")
        assert layer_names(page) == sorted(layer.name for layer in new.summary().layers)
        expect(page.get_by_role("alert")).to_be_hidden()
