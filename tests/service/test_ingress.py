"""A server under a path prefix, and one that pages on other origins call."""

import pytest

from tests.service.servers import ServerThread, png, refusal, scores

KEY = {"Authorization": "Bearer s3cret"}
SHOP = "https://shop.example"


@pytest.fixture(scope="module")
def server(tiny):
    with ServerThread(tiny, api_key="s3cret", root_path="/ml/vision", cors_origin=(SHOP,)) as server:
        yield server


def test_every_route_answers_alike_with_and_without_the_prefix(server):
    document = server.get("/ml/vision/openapi.json").json()
    assert document["servers"] == [{"url": "/ml/vision"}]
    calls = [(method, path) for path, operations in document["paths"].items() for method in operations]
    pages = ["/", "/docs", "/metrics", "/static/icon.svg", "/static/docs/swagger-ui.css"]
    for method, path in calls + [("get", page) for page in pages]:
        path = path.format(name="tiny", version=1)
        for headers in ({}, KEY):
            bare, prefixed = (
                server.http.request(method, url, headers=headers) for url in (path, f"/ml/vision{path}")
            )
            assert bare.status_code == prefixed.status_code != 404, path


def test_a_photo_is_answered_under_the_prefix(server, expected):
    reply = server.post("/ml/vision/v1/models/tiny/predict?top_k=10", content=png(), headers=KEY)
    assert scores(reply.json()["results"][0]) == expected(png())


def test_the_bare_prefix_leads_to_the_page_and_a_stray_path_to_the_docs(server):
    assert server.get("/ml/vision").headers["Location"] == "/ml/vision/"
    assert "; /ml/vision/docs lists" in refusal(server.get("/ml/visionary/v2", headers=KEY), 404)


def test_a_prefix_may_be_named_like_a_route(tiny):
    with ServerThread(tiny, root_path="/v2") as server:
        for path in ("/v2", "/v2/v2", "/v2/models/tiny", "/v2/v2/models/tiny", "/v2/v1/models", "/v2/"):
            assert server.get(path).status_code == 200, path
        assert "Access-Control-Allow-Origin" not in server.get("/v2", headers={"Origin": SHOP}).headers


@pytest.mark.parametrize(("origin", "status", "allowed"), [(SHOP, 200, SHOP), (f"{SHOP}.org", 400, None)])
def test_a_preflight_needs_no_key(server, origin, status, allowed):
    asked = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    reply = server.http.options("/ml/vision/v1/models/tiny/predict", headers={"Origin": origin, **asked})
    assert (reply.status_code, reply.headers.get("Access-Control-Allow-Origin")) == (status, allowed)
    assert reply.headers["Access-Control-Allow-Headers"] == "authorization"


@pytest.mark.parametrize(
    ("path", "body", "key", "status"),
    [
        ("/v1/models/tiny/predict", png(), KEY, 200),
        ("/v1/models/tiny/trace", png(), KEY, 200),
        ("/v1/models/tiny/predict", png(), {}, 401),
        ("/v1/models/tiny/predict", b"junk", KEY, 400),
        ("/nowhere", b"", KEY, 404),
    ],
    ids=["predict", "trace", "no key", "junk", "no route"],
)
def test_only_a_listed_origin_may_read_answers_and_errors(server, path, body, key, status):
    reply = server.post(path, content=body, headers={"Origin": SHOP, **key})
    assert (reply.status_code, reply.headers["Access-Control-Allow-Origin"]) == (status, SHOP)
    assert {"Server-Timing", "X-Request-ID"} <= set(
        reply.headers["Access-Control-Expose-Headers"].split(", ")
    )
    stranger = server.post(path, content=body, headers={"Origin": "https://other.example", **key})
    assert "Access-Control-Allow-Origin" not in stranger.headers
