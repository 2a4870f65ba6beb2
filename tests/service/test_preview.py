"""What a client needs in order to show answers: the upright picture, and which model it is talking to."""

import io
import shutil

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from tests.models.checkpoints import save_tiny_resnet
from tests.service import scenes
from tests.service.servers import ServerThread, encode, picture, png, refusal

PREVIEW = "/v1/models/tiny/preview"


@pytest.fixture(scope="module")
def server(tiny):
    with ServerThread(tiny, max_pixels=10_000) as server:
        yield server


@pytest.mark.parametrize("format", ["JPEG", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_preview_is_upright_and_has_no_metadata(server, format, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    file = encode(picture(), format, exif=exif)
    upright = encode(ImageOps.exif_transpose(Image.open(io.BytesIO(file))), "JPEG", quality=90, subsampling=0)
    reply = server.post(PREVIEW, content=file)
    found = Image.open(io.BytesIO(reply.content))
    assert (reply.headers["Content-Type"], found.format) == ("image/jpeg", "JPEG")
    assert not found.getexif()
    np.testing.assert_array_equal(found, Image.open(io.BytesIO(upright)))


def test_a_large_photo_shrinks_and_a_sensors_bits_are_scaled_as_for_the_model(tmp_path):
    with ServerThread(scenes.save_segmenter(tmp_path, bit_depth=12)) as server:
        reply = server.post("/v1/models/mask/preview", content=encode(Image.new("I;16", (2560, 100), 2048)))
    found = Image.open(io.BytesIO(reply.content))
    assert (found.size, found.getpixel((0, 0))) == ((1280, 50), (128, 128, 128))


@pytest.mark.parametrize(
    ("file", "status"),
    [(b"junk", 400), (png()[:-60], 400), (encode(picture(size=(200, 100))), 413)],
    ids=["junk", "cut off", "many pixels"],
)
def test_a_preview_refuses_what_a_prediction_does(server, file, status):
    assert refusal(server.post(PREVIEW, content=file), status) == refusal(server.predict(file), status)


def test_a_preview_takes_one_image(server):
    assert "one image, not 2" in refusal(server.post(PREVIEW, files=[("file", png())] * 2), 400)


def test_a_preview_is_shed_with_the_queue_and_runs_no_model(tiny):
    with ServerThread(tiny, max_queue=1) as server:
        gate = server.occupy()
        assert server.post(PREVIEW, content=png()).status_code == 200
        server.predict_later(png())
        server.wait_for_queue(1)
        assert "overloaded" in refusal(server.post(PREVIEW, content=png()), 503)
        gate.open()


def test_replies_and_the_listing_change_with_the_weights_alone(tmp_path):
    def fingerprints():
        replies = [server.post(f"/v1/models/tiny/{route}", content=png()) for route in ("predict", "preview")]
        replies += [server.get(f"/v1/models/tiny/summary?format={format}") for format in ("json", "text")]
        listed = server.get("/v1/models").json()["models"][0]["fingerprint"]
        return {listed, *(reply.headers["X-Model-Fingerprint"] for reply in replies)}

    folder = save_tiny_resnet(tmp_path / "tiny")
    with ServerThread(folder, allow_load=True) as server:
        (first,), unchanged = fingerprints(), {"If-None-Match": server.get("/v1/models").headers["ETag"]}
        server.post("/v2/repository/models/tiny/load")
        assert server.get("/v1/models", headers=unchanged).status_code == 304
        shutil.rmtree(folder)
        save_tiny_resnet(folder, seed=1)
        server.post("/v2/repository/models/tiny/load")
        assert server.get("/v1/models", headers=unchanged).status_code == 200
        (second,) = fingerprints()
    assert second != first
