"""The /v1 routes, and images as clients really send them."""

import base64
import gzip
import json
import re
import socket
import zlib
from dataclasses import asdict

import numpy as np
import pytest
from PIL import Image

from convserve.models.images.decoding import open_image
from convserve.service.front_end.http.schemas import PredictReply
from tests.models.runners import classify, runner_of
from tests.service.servers import PATIENCE, ROOT, ServerThread, encode, picture, png, refusal, scores

PREDICT = "/v1/models/tiny/predict"


@pytest.fixture(scope="module")
def server(tiny, pair):
    with ServerThread(tiny, pair, max_batch_size=4) as server:
        yield server


def results(reply):
    assert reply.status_code == 200, reply.text
    return [scores(result) for result in reply.json()["results"]]


def as_json(*texts):
    return json.dumps({"images": texts})


def in_base64(data):
    return base64.b64encode(data).decode()


def multipart(*files, name="file"):
    parts = [
        b'--XYZ\r\nContent-Disposition: form-data; name="%s"; filename="%d.png"\r\n\r\n%s\r\n'
        % (name.encode(), index, file)
        for index, file in enumerate(files)
    ]
    return b"".join(parts) + b"--XYZ--\r\n"


def test_a_reply_has_five_predictions_best_first_and_its_timings(server, library):
    reply = server.predict(png()).json()
    PredictReply.model_validate(reply)
    assert reply["model"] == "tiny"
    predictions = [asdict(entry) for entry in library.predict([png()])[0]]
    assert reply["results"] == [{"size": [48, 40], "predictions": predictions}]
    assert reply["timing_ms"].keys() == {"decode", "queue", "inference"}
    assert min(reply["timing_ms"].values()) > 0


@pytest.mark.parametrize(
    "content_type",
    [None, "image/jpeg", "application/x-www-form-urlencoded", "application/json", "multipart/form-data", "?"],
)
def test_every_form_of_body_works_under_any_content_type(server, expected, content_type):
    headers = {"Content-Type": content_type} if content_type else {}
    for body in (png(1), multipart(png(1)), as_json(in_base64(png(1)))):
        assert results(server.predict(body, headers=headers, top_k=10)) == [expected(png(1))]


def test_an_offer_of_http_2_is_declined_and_the_body_kept(server, expected):
    offer = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAEAAEAA"}
    for body in (png(1), iter([png(1)]), png(1) + bytes(2**20)):
        assert results(server.predict(body, headers=offer, top_k=10)) == [expected(png(1))]
    lines = "".join(f"{name}: {value}\r\n" for name, value in offer.items())
    with server.begin_request(PREDICT, len(png()), png(), lines) as in_one_packet:
        assert in_one_packet.recv(12) == b"HTTP/1.1 200"


@pytest.mark.parametrize("head", [b"CONNECT test:1 HTTP/1.1\r\n\r\n", b"\x16\x03\x01 TLS"])
def test_what_is_not_a_plain_http_request_gets_400(server, head):
    with socket.create_connection(("127.0.0.1", server.port), PATIENCE) as client:
        client.sendall(head)
        assert client.recv(12) == b"HTTP/1.1 400"


def test_more_images_than_a_batch_come_back_in_order(server, expected):
    files = [png(seed) for seed in range(11)]
    wanted = [expected(file) for file in files]
    parts = [("file", (f"{index}.png", file)) for index, file in enumerate(files)]
    assert results(server.post(PREDICT, files=parts, params={"top_k": 10})) == wanted
    assert results(server.predict(as_json(*map(in_base64, files)), top_k=10)) == wanted


def test_a_part_needs_either_the_name_file_or_a_filename(server, expected):
    unnamed = multipart(png()).replace(b'; filename="0.png"', b"")
    for body in (unnamed, multipart(png(), name="image"), b"\r\n" + multipart(png())):
        assert results(server.predict(body, top_k=10)) == [expected(png())]


UNPADDED = png(2) + b"\xff" * (3 + (1 - len(png(2))) % 3)  # its base64 has a "/" and ends in "=="
BASE64_BODIES = {
    "data URI": as_json("data:image/png;base64," + in_base64(UNPADDED)),
    "line breaks": as_json(base64.encodebytes(UNPADDED).decode().replace("\n", "\r\n")),
    "bare line breaks": '{"images": ["' + base64.encodebytes(UNPADDED).decode() + '"]}',
    "no padding": as_json(in_base64(UNPADDED).removesuffix("==")),
    "URL-safe": as_json(base64.urlsafe_b64encode(UNPADDED).decode()),
    "byte-order mark": ("\r\n" + as_json(in_base64(UNPADDED))).encode("utf-8-sig"),
    "UTF-16": as_json(in_base64(UNPADDED)).encode("utf-16"),
}


@pytest.mark.parametrize("body", BASE64_BODIES.values(), ids=BASE64_BODIES)
def test_base64_as_people_write_it_gives_the_same_answer(server, expected, body):
    assert results(server.predict(body, top_k=10)) == [expected(png(2))]


@pytest.mark.parametrize("format", ["JPEG", "WEBP", "AVIF", "HEIF", "TIFF", "BMP", "GIF"])
def test_no_image_format_is_mistaken_for_json_or_multipart(server, expected, format):
    file = encode(picture(), format)
    assert results(server.predict(file, top_k=10)) == [expected(file)]


def test_a_photo_taken_sideways_gives_the_upright_answer(server, expected):
    exif = Image.Exif()
    exif[0x0112] = 6
    file = encode(picture(3).transpose(Image.Transpose.ROTATE_90), exif=exif)
    assert results(server.predict(file, top_k=10)) == [expected(png(3))]


@pytest.mark.parametrize(
    ("encoding", "body"),
    [
        ("gzip", gzip.compress(png())),
        ("deflate", zlib.compress(png())),
        ("gzip", gzip.compress(png()[:50]) + gzip.compress(png()[50:])),
        ("gzip", gzip.compress(png() + bytes(3 * 2**20))),
    ],
    ids=["gzip", "deflate", "two members", "several steps"],
)
def test_a_compressed_body_gives_the_same_answer(server, expected, encoding, body):
    assert results(server.predict(body, headers={"Content-Encoding": encoding}, top_k=10)) == [
        expected(png())
    ]


@pytest.mark.parametrize(
    ("encoding", "body", "status", "complaint"),
    [
        ("br", png(), 415, "use gzip or deflate"),
        ("gzip", png(), 400, "not valid gzip"),
        ("gzip", gzip.compress(png())[:-4], 400, "cut off"),
    ],
    ids=["unknown", "not compressed", "cut off"],
)
def test_bad_compression_is_named(server, encoding, body, status, complaint):
    assert complaint in refusal(server.predict(body, headers={"Content-Encoding": encoding}), status)


NOISE = encode(Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)), "JPEG")
BAD_BODIES = {
    "empty": (b"", "the body is empty"),
    "text": (b"hello", "image 1 of 1: .*not an image"),
    "a decoder that is off": (encode(picture(), "PPM"), "not an image"),
    "cut off": (NOISE[: len(NOISE) // 2], "image 1 of 1: .*cut off"),
    "empty part": (multipart(png(), b""), r"image 2 of 2 \('1.png'\): .*empty"),
    "cut-off part": (multipart(png(), NOISE[:-900], png()), r"image 2 of 3 \('1.png'\): .*cut off"),
    "no closing boundary": (multipart(png())[:-11], "cut off"),
    "malformed multipart": (b"--XYZ\r\n: :\r\n\r\n", "multipart"),
    "form field": (
        b'--X\r\nContent-Disposition: form-data; name="top_k"\r\n\r\n3\r\n--X--\r\n',
        "'top_k'.*query",
    ),
    "broken JSON": ('{"images": [', "not valid JSON"),
    "deep JSON": ("[" * 100_000, "not valid JSON"),
    "no images": (as_json(), "at least one image"),
    "another key": ('{"image": "AAAA"}', r'must be \{"images"'),
    "option in JSON": ('{"images": ["AAAA"], "top_k": 3}', "'top_k'.*query"),
    "number": (as_json(in_base64(png()), 7), "image 2 of 2: .*base64 string"),
    "not base64": (as_json("photo.jpg"), "image 1 of 1: .*not valid base64"),
    "not ASCII": (as_json("\ud800é"), "not valid base64"),
    "URL": (as_json("http://127.0.0.1/photo.jpg"), "fetches no URLs"),
}


@pytest.mark.parametrize(("body", "complaint"), BAD_BODIES.values(), ids=BAD_BODIES)
def test_a_bad_body_is_told_which_image_and_why(server, body, complaint):
    assert re.search(complaint, refusal(server.predict(body), 400))


@pytest.mark.parametrize("top_k", [0, -1, 11, "many", "", 10**30])
def test_a_bad_top_k_is_named(server, top_k):
    assert "top_k" in refusal(server.predict(png(), top_k=top_k), 400)


def test_unknown_models_routes_and_methods_get_the_one_shape_of_error(server):
    assert "tiny, pair" in refusal(server.predict(png(), "other"), 404)
    assert "/nowhere" in refusal(server.get("/nowhere"), 404)
    assert "method not allowed" in refusal(server.get(PREDICT), 405)
    assert server.get(PREDICT).headers["Allow"] == "POST"


def test_a_photo_that_curl_took_for_text_gets_the_right_flag(server):
    assert "--data-binary" in refusal(server.predict(png().translate(None, b"\0\r\n")), 400)


def test_a_model_that_takes_no_images_says_why(server):
    for route in ("predict", "trace"):
        reply = server.post(f"/v1/models/pair/{route}", content=png())
        assert "takes tensors but no images: it takes [2, 3] and [2, 3]" in refusal(reply, 400)


def test_embeddings_and_heat_maps_are_added_on_request(server, library):
    wanted = classify(library, [runner_of(library).prepare(open_image(png()))], embedding=True, heatmap=True)[
        0
    ]
    reply = server.predict(png(), embedding=True, heatmap=True).json()
    PredictReply.model_validate(reply)
    np.testing.assert_allclose(reply["results"][0]["embedding"], wanted.embedding, atol=1e-6)
    assert reply["results"][0]["heatmap"] == {
        "values": wanted.heatmap.values,
        "box": list(wanted.heatmap.box),
    }


def test_a_trace_lists_every_layer_and_opens_in_perfetto(server, library):
    steps = server.post("/v1/models/tiny/trace", content=png()).json()["steps"]
    layers = [node.name for node in runner_of(library).checkpoint.graph.nodes]
    assert [step["layers"] for step in steps] == [[name] for name in (*layers, "classification:top")]
    assert sum(step["ms"] for step in steps) > 0
    events = server.post("/v1/models/tiny/trace?format=chrome", content=png()).json()["traceEvents"]
    assert [event["args"]["layers"] for event in events if event["ph"] == "X"] == [s["layers"] for s in steps]
    assert "one image" in refusal(server.post("/v1/models/tiny/trace", content=multipart(png(), png())), 400)


def test_the_models_say_what_they_take_and_give(server):
    tiny, pair = server.get("/v1/models").json()["models"]
    assert tiny == server.get("/v1/models/tiny").json()
    assert (tiny["device"], tiny["classes"], tiny["embedding"], tiny["heatmap"]) == ("cpu", 10, True, True)
    assert tiny["preprocessing"]["resize"] == [36, 36]
    assert (pair["preprocessing"], pair["classes"], pair["embedding"]) == (None, 0, False)


def test_the_summary_comes_as_json_or_as_a_table(server, library):
    summary = library.summary(batch_size=3)
    assert server.get("/v1/models/tiny/summary?batch_size=3").json() == json.loads(
        json.dumps(asdict(summary))
    )
    assert server.get("/v1/models/tiny/summary?batch_size=3&format=text").text == f"{summary}\n"
    assert "batch_size" in refusal(server.get("/v1/models/tiny/summary?batch_size=0"), 400)


def test_a_server_on_the_cpu_shows_the_plan_for_a_gpu(server, library):
    plan = runner_of(library).plan(batch_size=2)
    assert server.get("/v1/models/tiny/plan?batch_size=2").json() == json.loads(json.dumps(asdict(plan)))
    assert server.get("/v1/models/tiny/plan?batch_size=2&format=text").text == f"{plan}\n"


def test_every_json_reply_is_typed_and_every_route_is_in_the_manual(server):
    manual = (ROOT / "docs/reference/routes.md").read_text()
    for path, operations in server.get("/openapi.json").json()["paths"].items():
        assert path.replace("/versions/{version}", "") in manual
        for operation in operations.values():
            assert any(kind.get("schema") for kind in operation["responses"]["200"]["content"].values()), path
            assert operation["responses"].keys() == {"200", "4XX", "5XX"}


def test_the_page_may_load_nothing_from_elsewhere(server):
    for path in ("/", "/static/index.html"):
        reply = server.get(path)
        assert reply.text == (ROOT / "service/front_end/http/page/index.html").read_text()
        assert "default-src 'none'; script-src 'self';" in reply.headers["Content-Security-Policy"]
        assert "img-src 'self' blob: data:" in reply.headers["Content-Security-Policy"]


@pytest.mark.parametrize(
    "path", ["%2e%2e/app.py", "..%2fapp.py", f"{ROOT}/service/app.py", "%00", "a" * 300, ""]
)
def test_static_files_come_only_from_the_page_folder(server, path):
    assert "not found" in refusal(server.get(f"/static/{path}"), 404)
