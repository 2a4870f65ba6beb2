"""No file can take the server from its neighbours."""

import os
import re
import signal
import struct
import sys
import time

import numpy as np
import psutil
import pytest
import yaml
from PIL import Image

from convserve.models.images.decoding import decode_pixels, open_image
from convserve.service.decoder.decoding import BYTES_PER_PIXEL, base_memory
from convserve.service.settings import MEGABYTE, Settings
from convserve.service.supervisor.server import default_workers
from tests.service import costly, misbehaving
from tests.service.neighbours import Neighbour, processes
from tests.service.servers import (
    ROOT,
    ServerProcess,
    ServerThread,
    encode,
    picture,
    png,
    refusal,
    scores,
    wait_until,
)
from tests.service.test_workers import is_running

PREDICT = "/v1/models/tiny/predict"


def decoders(server):
    """The processes that the front ends' fork servers have forked."""
    parts = psutil.Process(server.process.pid).children()
    return [
        decoder for part in parts for fork_server in part.children() for decoder in fork_server.children()
    ]


def busy_decoder(server):
    """One that is past its first try."""

    def find():
        try:
            return next((one for one in decoders(server) if one.cpu_times().user > 1), None)
        except psutil.NoSuchProcess:
            return None

    return wait_until(find)


def test_a_costly_file_is_refused_with_its_name_and_the_reason(tiny, expected):
    with ServerThread(tiny, max_decode_seconds=0.1) as server:
        files = [("file", png()), ("file", ("scans.jpg", costly.repeated_scans(2000)))]
        assert refusal(server.post(PREDICT, files=files), 413) == (
            "image 2 of 2 ('scans.jpg'): decoding the file takes over 0.1 s, which is the limit"
        )
        assert scores(server.predict(png(), top_k=10).json()["results"][0]) == expected(png())


def test_an_image_that_is_copied_out_in_strips_keeps_every_pixel():
    pixels = np.random.default_rng(0).integers(0, 256, (1100, 1001, 3), np.uint8)
    file = encode(Image.fromarray(pixels), "BMP")
    np.testing.assert_array_equal(decode_pixels(open_image(file)), pixels, strict=True)


def test_the_manuals_sum_is_that_of_the_defaults_and_the_chart_covers_it():
    limits = yaml.safe_load((ROOT / "deploy/chart/values.yaml").read_text())["resources"]["limits"]
    settings, workers = Settings(), default_workers(1, limits["cpu"])
    terms = [
        2 * 9 / 8 * settings.max_inflight_mb,
        2 * workers * 3 * base_memory(settings.max_body_bytes) / MEGABYTE,
        BYTES_PER_PIXEL * settings.max_inflight_pixels / MEGABYTE,
        workers * 160,
    ]
    manual = (ROOT / "docs/internals/limits.md").read_text().partition("## Worst-case memory")[2]
    stated = re.findall(r"\| ([\d,]+) \|$", manual, re.MULTILINE)
    assert stated == [f"{term:,.0f}" for term in (*terms, sum(terms))]
    assert int(limits["memory"].removesuffix("Gi")) * 1024 - sum(terms) > 1024  # for the engine


def test_a_request_in_the_slow_queue_delays_and_sheds_only_others_like_it(tiny):
    large = encode(picture(size=(200, 200)))
    with ServerThread(tiny, decode_threads=1, max_inflight_pixels=100_000, timeout=4) as server:
        gate = server.gate_decoders("decode")
        waiting = [server.predict_later(large) for _ in range(3)]
        server.wait_for_queue(3)
        time.sleep(2)  # half the deadline
        assert server.predict(png()).status_code == 200
        assert "half the deadline" in refusal(server.predict(large), 503)
        gate.open()
        assert {reply.result().status_code for reply in waiting} == {200}


def test_a_short_request_takes_turns_with_a_long_one(tiny):
    with ServerThread(tiny, decode_threads=1) as server:
        gate = server.gate_decoders()
        long = server.background.submit(server.post, PREDICT, files=[("file", png(0))] * 20)
        wait_until(lambda: gate.files)
        short = server.predict_later(png(1))
        server.wait_for_queue(2)
        gate.open()
        assert long.result().status_code == short.result().status_code == 200
        assert (len(gate.files), gate.files.count(png(1))) == (21, 1)
        assert gate.files.index(png(1)) <= 4


def test_one_request_does_not_get_every_slow_decoder(tiny):
    large = [encode(picture(seed, size=(200, 200))) for seed in (0, 1)]
    with ServerThread(tiny, decode_threads=2, max_inflight_pixels=100_000) as server:
        quick, slow = server.gate_decoders(), server.gate_decoders("decode")
        quick.open()
        long = server.background.submit(server.post, PREDICT, files=[("file", large[0])] * 3)
        wait_until(lambda: slow.files and len(quick.files) == 3)
        short = server.predict_later(large[1])
        wait_until(lambda: len(slow.files) == 2)
        assert slow.files == large
        slow.open()
        assert long.result().status_code == short.result().status_code == 200


@pytest.fixture
def server(tiny, tmp_path):
    """With the default limits, and the decoders of two cores whatever the machine."""
    with ServerProcess(tmp_path, tiny, "--workers", 1, "--decode-threads", 2) as server:
        yield server
    assert "Traceback" not in server.log


@pytest.mark.system
@pytest.mark.parametrize("make", [costly.shared_tags, costly.huge_tile, costly.understated_avif])
def test_files_that_take_more_memory_than_their_pixels_explain_are_refused(server, make):
    file = make()
    with Neighbour(server):
        for reply in [server.predict_later(file) for _ in range(8)]:
            assert "takes over 96 MB of memory" in refusal(reply.result(), 413)


@pytest.mark.system
def test_compressed_text_costs_nothing(server):
    file = costly.compressed_text()
    with Neighbour(server):
        assert {reply.result().status_code for reply in [server.predict_later(file) for _ in range(32)]} == {
            200
        }


@pytest.mark.system
def test_endless_files_are_refused_and_liveness_does_not_depend_on_them(tiny, tmp_path):
    file, photo = costly.repeated_scans(), encode(picture(size=(4000, 3000)), "JPEG")
    options = "--workers", 1, "--decode-threads", 2, "--max-decode-seconds", 2, "--hang-timeout", 1
    with (
        ServerProcess(tmp_path, tiny, *options, "--timeout", 55) as server,
        Neighbour(server, ask=lambda http: http.post(PREDICT, content=photo)),
    ):
        before = server.metric("process_cpu_seconds_total")
        for reply in [server.predict_later(file) for _ in range(4)]:
            assert "decoding the file takes over 2 s" in refusal(reply.result(), 413)
        assert server.metric("process_cpu_seconds_total") > before + 4 * 2


@pytest.mark.system
@pytest.mark.parametrize("ending", ["client", "deadline"])
def test_a_decoder_is_killed_when_its_request_ends(tiny, tmp_path, ending):
    file, timeout = costly.repeated_scans(), 8 if ending == "deadline" else 600
    with (
        ServerProcess(tmp_path, tiny, "--max-decode-seconds", 600, "--timeout", timeout) as server,
        Neighbour(server),
    ):
        with server.begin_request(PREDICT, len(file), file) as client:
            decoder = busy_decoder(server)
            if ending == "deadline":
                assert client.recv(12) == b"HTTP/1.1 504"
        wait_until(lambda: not decoder.is_running())


@pytest.mark.system
def test_a_request_of_many_large_images_shares_the_decoders(tiny, tmp_path):
    files = [("file", costly.flat_png())] * 128
    photo = encode(picture(size=(3000, 2000)))  # large enough to wait in the same queue
    with (
        ServerProcess(tmp_path, tiny, "--workers", 1, "--decode-threads", 2, "--timeout", 20) as server,
        Neighbour(server),
        Neighbour(server, ask=lambda http: http.post(PREDICT, content=photo)),
    ):
        assert server.post(PREDICT, files=files).status_code in (200, 504)


@pytest.mark.system
@pytest.mark.parametrize(
    ("format", "options"),
    [("JPEG", {}), ("JPEG", {"progressive": True}), ("HEIF", {"enc_params": {"preset": "ultrafast"}})],
    ids=["baseline", "progressive", "HEIC"],
)
def test_a_50_megapixel_phone_photo_gets_its_answer(server, expected, format, options):
    pytest.importorskip("pillow_heif").register_heif_opener()
    upright = picture(size=(8160, 6144))
    exif = upright.getexif()
    exif[0x0112] = 6  # as from a phone held upright
    photo = encode(upright, format, exif=exif.tobytes(), **options)
    with Neighbour(server):
        (result,) = server.predict(photo, top_k=10).json()["results"]
    assert (scores(result), result["size"]) == (expected(photo), [6144, 8160])


@pytest.mark.system
def test_a_format_that_needs_over_12_bytes_a_pixel_gets_twice_the_room(server, expected):
    translucent = picture(size=(6000, 4000))
    translucent.putalpha(200)
    photo = encode(translucent, "WEBP", method=0)
    with Neighbour(server):
        assert scores(server.predict(photo, top_k=10).json()["results"][0]) == expected(photo)


@pytest.mark.system
def test_a_file_as_long_as_a_body_may_be_is_read_whatever_its_decoder_has_kept(tiny, tmp_path, expected):
    """As an animation can be, with few pixels."""
    path = [misbehaving.at_startup(misbehaving.keep_40_mb, tmp_path), *sys.path]
    still = encode(picture(), "WEBP")
    size = 32 * MEGABYTE - len(still) - 8
    chunks = still[8:] + b"JUNK" + struct.pack("<I", size) + bytes(size)
    with ServerProcess(tmp_path, tiny, environment={"PYTHONPATH": os.pathsep.join(map(str, path))}) as server:
        reply = server.predict(b"RIFF" + struct.pack("<I", len(chunks)) + chunks, top_k=10)
    assert reply.status_code == 200, reply.text
    assert scores(reply.json()["results"][0]) == expected(still)


@pytest.mark.system
@pytest.mark.parametrize(
    ("number", "status", "complaint"),
    [(signal.SIGSEGV, 400, "the file crashes its process"), (signal.SIGKILL, 503, "has lost a decoder")],
    ids=["a crash", "out of memory"],
)
def test_a_decoder_that_dies_fails_only_its_own_request(server, number, status, complaint):
    with Neighbour(server):
        reply = server.predict_later(costly.repeated_scans())
        busy_decoder(server).send_signal(number)
        assert complaint in refusal(reply.result(), status)


@pytest.mark.system
def test_a_fork_server_that_dies_is_replaced(server):
    before = decoders(server)
    before[0].parent().kill()
    wait_until(lambda: not any(map(is_running, before)))
    assert server.predict(png()).status_code == 200


@pytest.mark.system
@pytest.mark.parametrize("frozen", [False, True])
def test_a_busy_decoder_does_not_outlive_a_server_that_is_killed(server, frozen):
    file = costly.repeated_scans()
    with server.begin_request(PREDICT, len(file), file):
        busy_decoder(server)
        everything = processes(server)
        for process in everything if frozen else ():
            process.suspend()
        server.process.kill()
        try:
            wait_until(lambda: not any(map(is_running, everything)))
        finally:
            for process in filter(is_running, everything):
                process.kill()
