"""The page shows any photo that the server reads, and explains a file or a model that won't do."""

import io

import numpy as np
import pillow_heif
import pytest
from PIL import Image

from tests.service import scenes
from tests.service.page.steps import pick, place_in_photo
from tests.service.servers import ServerThread, encode, picture, png, refusal

pytestmark = pytest.mark.system


@pytest.fixture(scope="module")
def server(tiny):
    with ServerThread(tiny, max_body_mb=1, max_pixels=10_000) as server:
        yield server


@pytest.mark.parametrize("format", ["HEIF", "TIFF", "WEBP", "JPEG", "PNG"])
def test_a_turned_photo_is_shown_upright_under_its_boxes(page, expect, tasks, format):
    pillow_heif.register_heif_opener()
    page.goto(tasks.url)
    pick(page, scenes.turned_photo(format))
    expect(page.locator("#verdict")).to_have_text("2 objects")
    for box, expected in zip(page.locator(".box").all(), (scenes.BLUE, scenes.RED), strict=True):
        assert place_in_photo(page, box) == pytest.approx(expected, abs=0.5)
    screen = Image.open(io.BytesIO(page.locator("#photo").screenshot())).convert("RGB")
    assert screen.height == pytest.approx(2 * screen.width, abs=3)
    seen = np.asarray(screen.resize((64, 128)))[[48, 112, 8], [16, 48, 48]]
    np.testing.assert_allclose(seen, [(255, 0, 0), (0, 0, 128), (128, 128, 128)], atol=6)


@pytest.mark.parametrize(
    ("contents", "sentence"),
    [
        (b"Dear diary", "the file is not an image in any of JPEG"),
        (b'{"images": ["notes"]}', "the file is not an image in any of JPEG"),
        (b"--rule\r\nunder a line", "the file is not an image in any of JPEG"),
        (b"", "the file is empty."),
        (png()[:-60], "the PNG file is cut off"),
        (encode(picture(size=(200, 100))), "the image has 200x100 pixels, over the limit of 10,000."),
        (bytes(3 << 20), "the file has 3 MB, over this server's limit of 1 MB."),
        (bytes(1 << 20), "the file is too large for this server."),
    ],
    ids=["text", "json", "dashes", "empty", "cut off", "many pixels", "huge", "too large once wrapped"],
)
def test_a_bad_file_gets_a_sentence_about_it_and_the_layers_stay(
    page, expect, server, library, contents, sentence
):
    page.goto(server.url)
    for photo_before in (False, True):
        if photo_before:
            pick(page, png())
            expect(page.locator("#classes li")).to_have_count(5)
        pick(page, contents, "my <file>")
        expect(page.get_by_role("alert")).to_contain_text(f"my <file>: {sentence}")
        expect(page.locator("#status")).to_have_text("No answer")
        expect(page.locator("#classes li")).to_have_count(0)
        expect(page.locator("#photo")).to_be_hidden()
        expect(page.locator("#steps")).to_be_visible()
        expect(page.locator("#steps .layer")).to_have_count(len(library.summary().layers))


def test_a_file_that_has_since_moved_is_not_blamed_on_the_server(page, expect, server, tmp_path):
    (file := tmp_path / "hen.png").write_bytes(png())
    page.goto(server.url)
    page.set_input_files("#file", file)
    expect(page.locator("#legend")).to_contain_text("Trace of hen.png")
    moved = file.rename(tmp_path / "moved.png")
    page.click("#trace")
    expect(page.get_by_role("alert")).to_contain_text("hen.png: the file has been moved")
    expect(page.locator("#steps")).to_be_visible()
    page.set_input_files("#file", moved)
    expect(page.locator("#legend")).to_contain_text("Trace of moved.png")
    expect(page.get_by_role("alert")).to_be_hidden()


def test_a_model_without_settings_shows_the_servers_reason_and_invites_no_photo(page, expect, tiny, tmp_path):
    bare = scenes.save_vector(tmp_path, "classification")
    (tmp_path / "classification.convserve.json").unlink()
    with ServerThread(bare, tiny) as server:
        reason = refusal(server.predict(png(), "classification"), 400)
        assert "classification.convserve.json" in reason
        page.goto(server.url)
        expect(page.locator("#reason")).to_have_text(reason)
        expect(page.locator("#invitation")).to_be_hidden()
        expect(page.locator("#choose")).to_be_disabled()
        expect(page.locator("#steps")).to_be_visible()
        page.select_option("#model", "tiny")
        expect(page.locator("#invitation")).to_be_visible()
        expect(page.locator("#choose")).to_be_enabled()
        expect(page.locator("#reason")).to_be_hidden()
