"""Pipelines and tiles in a server."""

import base64
import gc
import io
import json

import pytest
from PIL import Image, ImageOps

from convserve.engine.decoded import HostPhoto
from convserve.models.detector import MAX_REGIONS
from convserve.service.front_end import decoded_photos, regions
from convserve.service.front_end.request import Request, Span
from convserve.service.front_end.telemetry.tracing import stages
from tests.models.pipelines.tiny import blotches, classifier, crop_of, crowd, finder, pipeline
from tests.models.tasks.tiny import colour_finder, painted, turned
from tests.models.tasks.tiny_text import marks, recognizer, stripes, text_detector
from tests.service.servers import ServerThread, encode, refusal, wait_until

BOXES = [(2.1, 3.3, 14.7, 12.2, 0), (16, 1, 31.9, 20.5, 2), (5, 14, 8, 31, 0)]
PHOTO = encode(blotches(), "JPEG")
ON_GPU = {"device": "cuda", "no_tune": True, "max_batch_size": 2}


@pytest.fixture
def both(tmp_path):
    return pipeline(tmp_path, finder(tmp_path, BOXES), classifier(tmp_path))


@pytest.fixture
def crowded(tmp_path):
    return pipeline(tmp_path, crowd(tmp_path, 1000), classifier(tmp_path))


def result(reply):
    assert reply.status_code == 200, reply.text
    return reply.json()["results"][0]


def rows_run(server):
    return server.metric("convserve_batch_size_sum", model="both")


@pytest.mark.parametrize("options", [{}, pytest.param(ON_GPU, marks=pytest.mark.matrix)], ids=["cpu", "cuda"])
def test_each_box_gets_the_reply_for_its_crop_sent_alone(both, tmp_path, options):
    damaged = PHOTO[:-2] + bytes(range(1, 41)) + PHOTO[-2:]  # only Pillow overlooks these bytes
    with ServerThread(both, tmp_path / "kinds.onnx", **options) as server:
        decoders, held = server.gate_decoders(), server.gate("both", "decode_photos")
        held.open()
        decoders.open()
        for file, needs_decoder in (
            (turned(blotches(), "JPEG"), False),
            (turned(blotches()), True),
            (damaged, True),
        ):
            decoders.files.clear()
            detections = result(server.predict(file, "both", top_k=4))["detections"]
            assert (len(detections), bool(decoders.files)) == (3, needs_decoder)
            photo = ImageOps.exif_transpose(Image.open(io.BytesIO(file)))
            for each in detections:
                alone = result(server.predict(encode(crop_of(photo, each["box"])), "kinds", top_k=4))
                assert each["then"]["size"] == alone["size"]
                assert each["then"]["predictions"] == [
                    pytest.approx(x, abs=1e-6) for x in alone["predictions"]
                ]
        assert len(held.calls) == 2 * bool(options)  # a GPU is given each JPEG once
        assert server.metric("convserve_regions_total", model="both") == 9
        assert server.metric("convserve_queue_depth") == server.metric("convserve_inflight_bytes") == 0


@pytest.mark.matrix
def test_each_gpu_cuts_the_regions_of_its_own_photos_and_then_frees_them(both, emulator):
    with ServerThread(both, **ON_GPU | {"device": "cuda:1,cuda:2"}) as server:
        files = [encode(blotches(seed=seed), "JPEG") for seed in range(4)]
        expected = [result(server.predict(file, "both"))["detections"] for file in files]
        memory = [server.model("both", engine).device_bytes for engine in (0, 1)]
        assert [result(server.predict(file, "both"))["detections"] for file in files] == expected
        assert [server.model("both", engine).device_bytes for engine in (0, 1)] == memory
        replies = [server.predict_later(file, "both") for file in files]
        for reply, detections in zip(replies, expected, strict=True):
            for ours, theirs in zip(result(reply.result())["detections"], detections, strict=True):
                assert ours["then"]["predictions"] == [
                    pytest.approx(x, abs=1e-3) for x in theirs["then"]["predictions"]
                ]


def test_the_regions_of_several_requests_share_a_batch(both, monkeypatch):
    monkeypatch.setattr(regions, "GROUP_SECONDS", 1000)  # so that a slow machine sends full groups too
    with ServerThread(both) as server:
        server.predict(PHOTO, "both")  # which shows how quick a region is
        gate = server.gate("both", network=1)
        replies = [server.predict_later(PHOTO, "both")]
        wait_until(lambda: gate.calls)
        replies += [server.predict_later(PHOTO, "both") for _ in range(3)]
        wait_until(lambda: rows_run(server) == 4 + 4)
        server.wait_for_rows(12)
        gate.open()
        assert len({json.dumps(result(each.result())["size"]) for each in replies}) == 1
        assert gate.batch_sizes == [3, 9]


def test_a_neighbour_waits_for_two_groups_of_a_crowds_regions_and_not_for_all(crowded):
    with ServerThread(crowded, max_queue=2) as server:
        backend, is_black = server.model("both", network=1).backend, []

        def run_pictures(pictures, *names, run=backend.run_pictures):
            is_black.extend(not picture.pixels.any() for picture in pictures)
            return run(pictures, *names)

        backend.run_pictures = run_pictures
        gate = server.gate("both", network=1)
        crowd_reply = server.predict_later(PHOTO, "both")
        wait_until(lambda: gate.calls)
        neighbour = server.predict_later(encode(Image.new("RGB", (150, 150))), "both", max_detections=1)
        server.wait_for_rows(2 + 1)
        gate.open()
        assert len(result(neighbour.result())["detections"]) == 1
        assert all("then" in each for each in result(crowd_reply.result())["detections"])
        assert (len(is_black), is_black.index(True)) == (1001, 2)
        assert max(gate.batch_sizes) > 2


@pytest.mark.parametrize("options", [{}, pytest.param(ON_GPU, marks=pytest.mark.matrix)], ids=["cpu", "cuda"])
def test_a_departed_clients_regions_never_run(tmp_path, options):
    with ServerThread(pipeline(tmp_path, crowd(tmp_path, 100), classifier(tmp_path)), **options) as server:
        gate = server.gate("both", network=1)
        with server.begin_request("/v1/models/both/predict", len(PHOTO), PHOTO):
            wait_until(lambda: gate.calls)
        wait_until(lambda: server.metric("convserve_cancelled_total", reason="disconnect") == 1)
        gate.open()
        server.wait_for_rows(0)
        assert (
            sum(gate.batch_sizes) <= server.model("both", network=1).backend.lanes + 1
        )  # sent before it left
        assert len(result(server.predict(PHOTO, "both", max_detections=2))["detections"]) == 2


def test_regions_count_against_the_deadline(both):
    with ServerThread(both, timeout=0.3) as server:
        server.gate("both", network=1)
        assert "deadline" in refusal(server.predict(PHOTO, "both"), 504)


def test_regions_count_against_the_replys_budget_before_they_run(crowded):
    with ServerThread(crowded, max_reply_mb=2) as server:
        assert "over the limit of 2 MB" in refusal(server.predict(PHOTO, "both", top_k=4), 413)
        assert rows_run(server) == 1
        assert len(result(server.predict(PHOTO, "both", top_k=1))["detections"]) == 1000


def test_too_many_regions_or_tiles_are_refused(tmp_path):
    with ServerThread(pipeline(tmp_path, crowd(tmp_path, MAX_REGIONS + 1), classifier(tmp_path))) as server:
        assert "4,097 regions, over the limit of 4,096" in refusal(server.predict(PHOTO, "both"), 413)
        large = encode(blotches((1000, 1000)), "JPEG")
        assert "1,521 tiles of 32 pixels" in refusal(server.predict(large, "both", tile=32), 413)
        assert rows_run(server) == 1


def test_one_requests_photos_leave_room_for_anothers(both, monkeypatch):
    monkeypatch.setattr(decoded_photos, "MAX_SMALL_PIXELS", 4 * 150 * 150)
    with ServerThread(both) as server:
        gate = server.gate("both", network=1)
        body = json.dumps({"images": [base64.b64encode(PHOTO).decode()] * 6})
        many = server.predict_later(body, "both")
        wait_until(lambda: gate.calls)
        assert result(server.predict(PHOTO, "both", threshold=1))["detections"] == []
        assert rows_run(server) == 2
        gate.open()
        assert [len(each["detections"]) for each in many.result().json()["results"]] == [3] * 6


def test_lines_of_new_widths_are_planned_and_read(tmp_path):
    detector = text_detector(tmp_path, {"pixel_threshold": 0.05, "threshold": 0.05, "unclip_ratio": 0.01})
    page = marks((900, 736))
    for top, steps in (100, "rrrrggggbbbb"), (200, "r" * 40 + "b" * 40), (300, "g" * 30 + "r" * 30):
        page.paste(stripes(steps), (40, top))
    with ServerThread(pipeline(tmp_path, detector, recognizer(tmp_path))) as server:
        lines = result(server.predict(encode(page), "both"))["detections"]
    assert [each["then"]["text"] for each in lines] == ["rgb", "rb", "gr"]


def test_tiles_on_request(tmp_path):
    photo = encode(painted((132, 57), blue=(116, 41, 124, 49)))
    with ServerThread(colour_finder(tmp_path, settings={"threshold": 0.9})) as server:
        assert result(server.predict(photo, "model"))["detections"] == []
        assert [x["box"] for x in result(server.predict(photo, "model", tile=32))["detections"]] == [
            [116, 41, 124, 49]
        ]
        assert "tiles and pipelines take many" in refusal(
            server.predict(photo, "model", tile=32, layers="pure"), 400
        )
        assert "image 1 of 1: the file is not an image" in refusal(
            server.predict(b"text", "model", tile=32), 400
        )


def test_it_is_described_traced_and_served_under_v2(both):
    with ServerThread(both) as server:
        description = server.get("/v1/models/both").json()
        assert (description["task"], description["format"]) == ("detection", "pipeline")
        assert description["then"]["task"] == "classification"
        tensors = [{"name": name, "datatype": "BYTES", "shape": [-1]} for name in ("image", "result")]
        metadata = server.get("/v2/models/both").json()
        assert metadata["inputs"] + metadata["outputs"] == tensors

        expected = result(server.predict(PHOTO, "both", top_k=1))
        image = tensors[0] | {"shape": [1], "data": [base64.b64encode(PHOTO).decode()]}
        reply = server.post("/v2/models/both/infer", json={"inputs": [image], "parameters": {"top_k": 1}})
        assert json.loads(reply.json()["outputs"][0]["data"][0]) == expected
        tensor = {"name": "x", "datatype": "FP32", "shape": [1], "data": [0]}
        assert "needs photos" in refusal(server.post("/v2/models/both/infer", json={"inputs": [tensor]}), 400)

        steps = server.post("/v1/models/both/trace", content=PHOTO).json()["steps"]
        layers = {layer["name"] for layer in server.get("/v1/models/both/summary").json()["layers"]}
        assert {name for step in steps for name in step["layers"]} >= layers >= {"detector/g", "then/scores"}
        assert server.get("/v1/models/both/plan").json()["launches"]
        assert server.post("/v1/models/both/preview", content=PHOTO).status_code == 200
        assert refusal(server.post("/v1/models/both/explain", content=PHOTO), 400)


def test_a_reload_reads_the_file_and_its_models_again(both, tmp_path):
    with ServerThread(model_dir=tmp_path, allow_load=True) as server:

        def load():
            reply = server.post("/v2/repository/models/both/load")
            found = server.predict(PHOTO, "both", top_k=1)
            labels = [
                x["then"]["predictions"][0]["label"] if "then" in x else None
                for x in result(found)["detections"]
            ]
            return reply, labels, found.headers["X-Model-Fingerprint"]

        _, before, first = load()
        both.write_text(both.read_text() + "labels: [blue]\n")
        _, labels, second = load()
        assert labels == [None, before[1], None]
        classifier(tmp_path, labels=["ANT", "BEE", "CAT", "DOG"])
        _, labels, third = load()
        assert labels == [None, before[1].upper(), None]
        assert len({first, second, third}) == 3
        both.write_text("detector: finder\nthen: missing.onnx\n")
        reply, labels, fingerprint = load()
        assert "line 2" in reply.json()["error"]
        assert fingerprint == third


def test_large_photos_that_fill_their_limit_hold_up_no_small_one(both, monkeypatch):
    monkeypatch.setattr(decoded_photos, "SMALL_PIXELS", 100 * 100)
    monkeypatch.setattr(decoded_photos, "MAX_LARGE_PIXELS", 2 * 150 * 150)
    with ServerThread(both) as server:
        gate = server.gate("both", network=1)
        large = [server.predict_later(PHOTO, "both") for _ in range(3)]
        wait_until(lambda: rows_run(server) == 2)
        server.wait_for_queue(1)
        assert result(server.predict(encode(blotches((90, 90))), "both", threshold=1))["detections"] == []
        assert rows_run(server) == 3
        gate.open()
        assert [len(result(each.result())["detections"]) for each in large] == [3] * 3


def test_the_regions_in_flight_are_bounded_for_each_request_and_for_all(crowded):
    with ServerThread(crowded) as server:
        gate = server.gate("both", network=1)
        body = json.dumps({"images": [base64.b64encode(PHOTO).decode()] * 8})
        replies = []
        for requests, groups in (1, 2), (2, 4), (3, 4):  # a group is one region until a batch has been timed
            replies.append(server.predict_later(body, "both", max_detections=10))
            wait_until(lambda: rows_run(server) == 8 * requests)  # noqa: B023
            server.wait_for_rows(groups)
        gate.open()
        assert [len(each.result().json()["results"]) for each in replies] == [8] * 3


def test_a_request_leaves_nothing_for_the_garbage_collector(both):
    with ServerThread(both) as server:
        gc.collect()
        gc.disable()
        try:
            for _ in range(3):
                result(server.predict(PHOTO, "both"))
            server.probe("ready")
            wait_until(lambda: not any(isinstance(each, Request | HostPhoto) for each in gc.get_objects()))
        finally:
            gc.enable()


def test_a_yaml_file_hides_no_model_of_its_name(both, tmp_path):
    (tmp_path / "kinds.yaml").write_text("names: [ant, bee]")
    with ServerThread(model_dir=tmp_path, allow_load=True) as server:
        assert server.post("/v2/repository/models/kinds/load").is_success
        assert result(server.predict(PHOTO, "kinds"))["predictions"]


def test_the_description_has_the_defaults_with_tiles(tmp_path):
    with ServerThread(pipeline(tmp_path, finder(tmp_path, BOXES), classifier(tmp_path), tile=64)) as server:
        description = server.get("/v1/models/both").json()
    assert (description["tile"], description["max_detections"]) == (64, MAX_REGIONS)


@pytest.mark.parametrize(("runs", "spans"), [(3, 3), (1000, 1)])
def test_a_trace_has_a_bounded_number_of_spans(runs, spans):
    request = Request()
    request.queued_at, request.runs = 1, [Span(2 + index, 0.5, 32) for index in range(runs)]
    found = [stage for stage in stages(request, None) if stage.name == "inference"]
    assert (len(found), found[0].start, found[-1].end) == (spans, 2, runs + 1.5)
