"""The API key, request ids and metrics."""

import logging
import re

import httpx
import pytest

from tests.service.servers import ROOT, ServerThread, png, refusal, wait_until

KEY = {"Authorization": "Bearer s3cret"}


@pytest.fixture(scope="module")
def guarded(tiny):
    with ServerThread(tiny, api_key="s3cret", allow_load=True) as server:
        yield server


@pytest.fixture(scope="module")
def server(tiny):
    with ServerThread(tiny) as server:
        yield server


def test_the_key_guards_every_route_but_the_probes_and_the_pages(guarded):
    for path, operations in guarded.get("/openapi.json").json()["paths"].items():
        for method, operation in operations.items():
            reply = guarded.http.request(method, path.format(name="tiny", version=1))
            is_probe = path in ("/v2/health/live", "/v2/health/ready")
            assert reply.status_code == (200 if is_probe else 401), path
            assert bool(operation["security"]) != is_probe
    assert {guarded.get(path).status_code for path in ("/", "/static/index.html", "/docs")} == {200}
    assert guarded.get("/static/%2e%2e/metrics").status_code == 404


@pytest.mark.parametrize(
    "header", [b"", b"Bearer", b"Bearer s3cre", b"Bearer s3crett", b"Basic s3cret", b"Bearer \xe9"]
)
def test_a_wrong_key_is_told_what_to_send(guarded, header):
    reply = guarded.predict(png(), headers={"Authorization": header})
    assert "Authorization: Bearer" in refusal(reply, 401)
    assert reply.headers["WWW-Authenticate"] == "Bearer"


def test_the_right_key_opens_predictions_and_metrics(guarded):
    assert guarded.predict(png(), headers=KEY).status_code == 200
    assert guarded.get("/metrics", headers={"Authorization": "bearer s3cret"}).status_code == 200


def test_the_probes_answer_head_too(guarded):
    for probe in ("live", "ready"):
        assert httpx.head(f"{guarded.url}/v2/health/{probe}", trust_env=False).status_code == 200


def test_a_request_id_is_echoed_or_made_and_is_in_the_log(server, caplog):
    caplog.set_level(logging.INFO, "convserve")
    assert server.predict(png(), headers={"X-Request-ID": "job-7"}).headers["X-Request-ID"] == "job-7"
    unusable = [{}, {}, {"X-Request-ID": 'a" level="error'}, {"X-Request-ID": "a" * 129}]
    made = {server.predict(b"", headers=headers).headers["X-Request-ID"] for headers in unusable}
    assert len(made) == 4
    assert all(re.fullmatch("[0-9a-f]{16}", made_id) for made_id in made)
    wait_until(lambda: all(f"id={request_id}" in caplog.text for request_id in {"job-7", *made}))


def test_every_inference_reply_says_where_its_time_went(server):
    def timing(reply):
        entries = [entry.split(";dur=") for entry in reply.headers["Server-Timing"].split(", ")]
        return {stage: float(ms) for stage, ms in entries}

    predicted = server.predict(png())
    assert timing(predicted) == pytest.approx(predicted.json()["timing_ms"], abs=0.0011)
    tensor = {"name": "input", "datatype": "FP32", "shape": [1, 3, 32, 32], "data": [0] * 3072}
    inferred = server.post("/v2/models/tiny/infer", json={"inputs": [tensor]})
    for reply in (inferred, server.post("/v1/models/tiny/trace", content=png())):
        assert list(timing(reply)) == ["decode", "queue", "inference"]
        assert 0 < timing(reply)["inference"] < reply.elapsed.total_seconds() * 1000
    assert "Server-Timing" not in server.predict(b"junk").headers


def test_a_reply_has_the_size_of_the_batch_that_it_shared(tiny):
    with ServerThread(tiny) as server:
        gate = server.occupy()
        waiting = [server.predict_later(png(seed)) for seed in range(3)]
        server.wait_for_rows(4)
        gate.open()
        assert gate.first.result().json()["batch_size"] == 1
        assert [reply.result().json()["batch_size"] for reply in waiting] == [3, 3, 3]


def test_an_unknown_query_option_is_named_in_a_warning(server):
    (result,) = server.predict(png(), topk=1, threshold=0.5, top_k=2).json()["results"]
    assert len(result["predictions"]) == 2
    assert result["warnings"] == [
        "ignored 'topk', 'threshold' in the query: classification takes top_k, embedding, heatmap"
    ]
    assert "warnings" not in server.predict(png(), top_k=2).json()["results"][0]
    assert len(server.predict(png(), **{f"{n:0>99}": 1 for n in range(99)}).text) < 1000


def test_a_clients_text_cannot_forge_a_log_line(server, caplog):
    caplog.set_level(logging.INFO, "convserve")
    server.get("/x%0AERROR forged%1B[0m")
    (message,) = wait_until(lambda: [line for line in caplog.messages if "forged" in line])
    assert message.isprintable()


def test_clients_cannot_add_label_values(server):
    def series():
        return {line.rpartition(" ")[0] for line in server.get("/metrics").text.splitlines()}

    def strays(word):
        server.predict(png(), word)
        server.get(f"/{word}")
        server.get(f"/v2/models/tiny/versions/{word}")

    strays("a")
    series()
    before = series()
    strays("b")
    assert series() == before


def test_the_metrics_follow_a_request_and_match_the_manual(tiny):
    with ServerThread(tiny) as server:
        timing = server.predict(png()).json()["timing_ms"]
        server.predict(b"junk")
        for stage, ms in timing.items():
            assert server.metric(f"convserve_{stage}_seconds_sum", model="tiny") == pytest.approx(
                ms / 1000, abs=1e-6
            )
        for status in ("200", "400"):
            assert (
                server.metric("convserve_requests_total", route="predict", model="tiny", status=status) == 1
            )
        assert server.metric("convserve_live") == server.metric("convserve_model_ready") == 1
        offered = re.findall(r"# TYPE (convserve_\w+) (\w+)", server.get("/metrics").text)
    assert set(offered) == set(
        re.findall(r"`(convserve_\w+)` \| (\w+)", (ROOT / "docs/reference/routes.md").read_text())
    )
