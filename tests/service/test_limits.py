import base64
import gc
import gzip
import socket
import struct
import zlib

import pytest

from convserve.service.front_end.decoders import Upload
from convserve.service.front_end.request import Request
from tests.service.servers import PATIENCE, ServerThread, encode, picture, png, refusal, scores, wait_until

PREDICT = "/v1/models/tiny/predict"
LIMIT = 2**18


@pytest.fixture(scope="module")
def server(tiny):
    with ServerThread(tiny, max_body_mb=0.25, max_images=3, max_rows=2) as server:
        yield server


def padded(size):
    return png().ljust(size, b"\0")


def blank_png(width, height):
    """Its pixels are missing, so only a server that goes by the header can call it too large."""
    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 0, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n\0\0\0\r" + header + struct.pack(">I", zlib.crc32(header)) + b"\0\0\0\0IDAT"


def test_a_body_may_reach_the_limit_however_it_is_sent(server):
    gzipped = {"Content-Encoding": "gzip"}
    for size, status in ((LIMIT, 200), (LIMIT + 1, 413)):
        body = padded(size)
        assert server.predict(body).status_code == status
        assert server.predict(iter([body[:999], body[999:]])).status_code == status
        assert server.predict(gzip.compress(body), headers=gzipped).status_code == status
    assert "decompressed body" in refusal(server.predict(gzip.compress(bytes(2**25)), headers=gzipped), 413)


def test_a_body_declared_too_large_is_refused_before_it_is_sent(server):
    with server.begin_request(PREDICT, 10**12, headers="Expect: 100-continue\r\n") as client:
        assert client.recv(12) == b"HTTP/1.1 413"


def test_the_repository_calls_limit_their_bodies_too(server):
    assert "limit" in refusal(server.post("/v2/repository/index", content=b" " * LIMIT), 413)


def test_headers_without_end_are_cut_off(server):
    with server.begin_request(PREDICT, 0, headers="X-Padding: " + "x" * 66_000) as client:
        assert client.recv(12) == b"HTTP/1.1 400"


def test_a_connection_that_sends_no_whole_request_is_closed(tiny, monkeypatch):
    monkeypatch.setattr("convserve.service.front_end.slow_clients.KEEP_ALIVE_SECONDS", 0.2)
    with ServerThread(tiny) as server:
        gate = server.occupy()
        silent = socket.create_connection(("127.0.0.1", server.port), PATIENCE)
        with silent, server.begin_request(PREDICT, 0, headers="X-Unfinished: 1") as unfinished:
            assert silent.recv(1) == unfinished.recv(1) == b""
        gate.open()
        assert gate.first.result().status_code == 200


def test_too_many_images_are_refused_before_any_is_looked_at(server):
    assert server.post(PREDICT, files=[("file", png())] * 3).status_code == 200
    assert "limit of 3" in refusal(server.post(PREDICT, files=[("file", b"junk")] * 4), 413)
    assert "limit of 3" in refusal(server.post(PREDICT, json={"images": ["!"] * 4}), 413)
    uri = "data:image/png;base64," + base64.b64encode(png()).decode()
    assert server.post(PREDICT, json={"images": [uri] * 3}).status_code == 200


@pytest.mark.parametrize("route", ["predict", "trace"])
def test_too_many_pixels_are_refused_from_the_header(server, route):
    path = f"/v1/models/tiny/{route}"
    assert "13000x13000" in refusal(server.post(path, content=blank_png(13000, 13000)), 413)
    assert "resizing" in refusal(server.post(path, content=blank_png(1, 60000)), 413)


@pytest.mark.system
def test_a_50_megapixel_photo_is_within_the_default_limits(tiny, expected):
    photo = encode(picture(size=(8660, 5774)), "JPEG")
    with ServerThread(tiny) as server:
        assert scores(server.predict(photo, top_k=10).json()["results"][0]) == expected(photo)


def test_one_image_over_the_limit_spares_the_others_their_decoding(server):
    runs = server.metric("convserve_batch_size_count")
    files = [("file", png()), ("file", ("bomb.png", blank_png(13000, 13000)))]
    assert "image 2 of 2 ('bomb.png')" in refusal(server.post(PREDICT, files=files), 413)
    assert server.metric("convserve_batch_size_count") == runs


def test_json_that_would_swell_in_memory_is_not_parsed(tiny):
    body = b'{"images": [' + b"[]," * 1_000_000  # unfinished, so parsing it would give 400
    with ServerThread(tiny) as server:
        assert "tensors go to /v2" in refusal(server.predict(body), 413)
        assert "flat or binary" in refusal(server.post("/v2/models/tiny/infer", content=body), 413)


def test_a_tensor_batch_is_refused_by_its_declared_shape(server):
    entry = {"name": "input", "datatype": "FP32", "shape": [3, 3, 32, 32], "data": []}
    assert "limit of 2" in refusal(server.post("/v2/models/tiny/infer", json={"inputs": [entry]}), 413)


def test_bytes_in_flight_are_shared_between_the_models(tiny):
    with ServerThread(tiny, f"other={tiny}", max_body_mb=0.25, max_inflight_mb=1) as server:
        gate = server.occupy()
        admitted = [server.predict_later(padded(200_000)) for _ in range(2)]
        server.wait_for_queue(2)
        assert server.metric("convserve_inflight_bytes") == 400_000 + len(png())
        assert "bytes in flight" in refusal(server.predict(padded(200_000)), 503)
        assert "bytes in flight" in refusal(server.predict(iter([padded(200_000)])), 503)
        assert server.metric("convserve_shed_total", reason="bytes") == 2
        assert server.predict(padded(LIMIT), "other").status_code == 200
        gate.open()
        assert [reply.result().status_code for reply in admitted] == [200, 200]
        assert server.metric("convserve_inflight_bytes") == 0


def test_stalled_uploads_take_no_room_and_end_in_408(tiny):
    with ServerThread(tiny, max_queue=1, max_body_mb=0.25, max_inflight_mb=0.25, timeout=1) as server:
        stalled = [server.begin_request(PREDICT, 200_000, b"some") for _ in range(3)]
        wait_until(lambda: server.metric("convserve_inflight_bytes") == 12)
        assert server.predict(padded(200_000)).status_code == 200
        for client in stalled:
            with client:
                assert client.recv(12) == b"HTTP/1.1 408"


def test_large_images_wait_for_their_pixels_before_they_are_decoded_and_small_ones_do_not(tiny):
    with ServerThread(tiny, decode_threads=4, max_inflight_pixels=25_000) as server:
        gate = server.gate_decoders("decode")
        replies = [server.predict_later(encode(picture(size=(100, 100)))) for _ in range(4)]
        server.wait_for_queue(4)
        wait_until(lambda: len(gate.files) >= 2)
        assert server.predict(png()).status_code == server.probe("live") == 200
        assert len(gate.files) == 2
        gate.open()
        assert {reply.result().status_code for reply in replies} == {200}
        assert server.predict(encode(picture(size=(200, 200)))).status_code == 200


@pytest.mark.parametrize(
    "files",
    [[png()], [png()[:-40]], [b"junk"], [png(), png()[:-40], png()[:-41]], [png(), b"junk"]],
    ids=["good", "cut off", "junk", "some cut off", "some junk"],
)
def test_a_request_is_freed_without_the_cycle_collector(server, files):
    """The collector goes by counts of objects, so it would let large bodies pile up."""

    def requests():
        return sum(type(each) in (Request, Upload) for each in gc.get_objects())

    gc.collect()
    gc.disable()
    try:
        before = requests()
        server.post(PREDICT, files=[("file", file) for file in files], headers={"Connection": "close"})
        wait_until(lambda: requests() == before)
    finally:
        gc.enable()
