"""How the page shows each task's answer."""

import json
import os
import subprocess

import numpy as np
import pytest
from PIL import ExifTags, Image

from tests.models.checkpoints import save_tiny_resnet
from tests.service import scenes
from tests.service.page.steps import pick, saved_by, shown, try_model
from tests.service.servers import PATIENCE, ServerThread, encode, picture, png

pytestmark = pytest.mark.system

MARKUP = "<img src=x onerror=alert({})>"


@pytest.fixture(scope="module")
def server(tiny, pair, tmp_path_factory):
    folder = save_tiny_resnet(tmp_path_factory.mktemp("models") / "marked", classes=3, size=96)
    config = json.loads((folder / "config.json").read_text())
    labels = [MARKUP.format(index) + "w" * 60 for index in range(3)]
    (folder / "config.json").write_text(json.dumps({**config, "label_names": labels}))
    with ServerThread(tiny, folder, pair) as server:
        yield server


def test_a_photo_gets_bars_timings_and_each_steps_share(page, expect, server, library):
    page.goto(server.url)
    expect(page.locator("#measure")).to_have_text("Share of MACs")
    pick(page, png())
    (predictions,) = library.predict(png())
    expect(page.locator("#classes li")).to_have_text(shown(predictions))
    lengths = page.locator("#classes .bar").evaluate_all(
        "all => all.map(bar => +bar.style.getPropertyValue('--share'))"
    )
    assert lengths == pytest.approx([each.score for each in predictions], abs=1e-5)
    expect(page.locator("#timings dt")).to_have_text(["decode", "queue", "inference"])

    expect(page.locator("#measure")).to_have_text("Share of time")
    shares = [float(text.rstrip("%")) for text in page.locator("#steps .share").all_text_contents()]
    assert sum(shares) == pytest.approx(100, abs=0.05 * len(shares))
    names = page.locator("#steps .layer .name").all_text_contents()
    assert sorted(names) == sorted(layer.name for layer in library.summary().layers)
    page.locator("#skyline .bar").first.click()
    assert page.locator("details[open] .layer .name").all_inner_texts()[:3] == ["conv1", "bn1", "act1"]


def test_the_heat_map_lies_on_the_crop_of_the_upright_photo(page, expect, server):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    portrait = encode(picture(size=(200, 100)), "JPEG", exif=exif)
    heatmap = server.predict(portrait, "marked", heatmap=True).json()["results"][0]["heatmap"]
    page.goto(server.url)
    page.select_option("#model", "marked")
    pick(page, portrait)
    expect(page.locator("#heat")).to_be_visible()
    photo, heat = (page.locator(name).bounding_box() for name in ("#photo", "#heat"))
    assert photo["height"] == pytest.approx(2 * photo["width"], abs=1)
    left, top = (heat["x"] - photo["x"]) / photo["width"], (heat["y"] - photo["y"]) / photo["height"]
    box = left, top, left + heat["width"] / photo["width"], top + heat["height"] / photo["height"]
    assert box == pytest.approx(heatmap["box"], abs=0.005)

    greens = page.locator("#heat").evaluate(
        """canvas => [37, 112, 186].flatMap(y => [37, 112, 186].map(
            x => canvas.getContext("2d").getImageData(x, y, 1, 1).data[1]))"""
    )
    assert (np.argmin(greens), np.argmax(greens)) == (
        np.argmin(heatmap["values"]),
        np.argmax(heatmap["values"]),
    )


@pytest.mark.parametrize(
    "event", ["new DragEvent('drop', {dataTransfer", "new ClipboardEvent('paste', {clipboardData"]
)
def test_a_photo_can_be_dropped_or_pasted(page, expect, server, library, event):
    page.goto(server.url)
    page.evaluate(
        f"""bytes => {{
            const transfer = new DataTransfer();
            transfer.items.add(new File([new Uint8Array(bytes)], "photo.png"));
            document.body.dispatchEvent({event}: transfer, bubbles: true, cancelable: true}}));
        }}""",
        list(png(1)),
    )
    expect(page.locator("#classes li")).to_have_text(shown(*library.predict(png(1))))


def test_by_keyboard_alone_a_photo_is_chosen_and_the_copied_line_repeats_the_request(
    page, expect, tiny, library, tmp_path
):
    def tab_to(selector):
        for _ in range(16):
            page.keyboard.press("Tab")
            if page.evaluate("selector => document.activeElement.matches(selector)", selector):
                return
        pytest.fail(f"Tab does not reach {selector}")

    file = tmp_path / "it's $(my) photo.png"
    file.write_bytes(png())
    # Early, because Playwright starts to intercept a moment after it is asked, and a key press is faster.
    page.on("filechooser", lambda chooser: chooser.set_files(file))
    with ServerThread(tiny, api_key="sesame") as server:
        page.goto(server.url)
        expect(page.get_by_role("alert")).to_contain_text("needs its API key")
        expect(page.locator("#key")).to_be_focused()
        page.keyboard.type("sesame\n")
        expect(page.locator("#model")).to_have_value("tiny")
        expect(page.get_by_role("alert")).to_be_hidden()
        tab_to("#choose")
        page.keyboard.press("Enter")
        expect(page.locator("#measure")).to_have_text("Share of time")
        tab_to("#copy")
        page.keyboard.press("Enter")
        expect(page.locator("#copy")).to_have_text("Copied")
        tab_to("summary")
        page.keyboard.press("Enter")
        expect(page.locator("details[open]")).to_have_count(1)

        line = page.evaluate("navigator.clipboard.readText()")
        assert "sesame" not in line
        environment = {"PATH": os.environ["PATH"], "CONVSERVE_API_KEY": "sesame"}
        reply = subprocess.check_output(["sh", "-c", line], cwd=tmp_path, env=environment, timeout=PATIENCE)
    indices = [each["index"] for each in json.loads(reply)["results"][0]["predictions"]]
    assert indices == [each.index for each in library.predict(file)[0]]


def test_labels_stay_text_and_fit_a_phone(page, expect, server):
    page.set_viewport_size({"width": 320, "height": 640})
    page.goto(server.url)
    page.select_option("#model", "marked")
    pick(page, png(), MARKUP.format("name"))
    expect(page.locator("#measure")).to_have_text("Share of time")
    assert sorted(page.locator("#classes .label").all_inner_texts()) == list(
        server.model("marked").checkpoint.labels
    )
    expect(page.locator("#curl")).to_contain_text(MARKUP.format("name"))
    expect(page.locator("img[src=x]")).to_have_count(0)
    assert page.evaluate("document.documentElement.scrollWidth") == 320


def test_a_model_for_tensors_shows_its_layers_and_no_answer(page, expect, server):
    page.goto(server.url)
    pick(page, png())
    expect(page.locator("#classes li")).to_have_count(5)
    page.select_option("#model", "pair")
    expect(page.locator("#reason")).to_contain_text("pair takes tensors but no images")
    expect(page.locator("#steps .layer")).to_have_count(2)
    expect(page.locator("#heat")).to_be_hidden()


def test_a_slow_answer_shows_as_busy_and_never_overwrites_a_newer_one(page, expect, server, library):
    held = []
    page.route("**/predict*", lambda route: route.continue_() if held else held.append(route))
    page.goto(server.url)
    with page.expect_request("**/predict*"):
        pick(page, png(0))
    expect(page.locator("#stage")).to_have_class("busy")
    with page.expect_event("requestfailed"):
        pick(page, png(1))
    expect(page.locator("#classes li")).to_have_text(shown(*library.predict(png(1))))
    expect(page.get_by_role("alert")).to_be_hidden()


def test_tiny_sigmoid_scores_are_told_apart(page, expect, tasks):
    try_model(page, tasks, "tags", encode(Image.new("RGB", (8, 8), "white")))
    expect(page.locator("#classes li")).to_have_text(["a hen0.034%", "a car0.0017%"])
    expect(page.locator("#verdict")).to_have_text("a hen")
    pick(page, encode(Image.new("RGB", (8, 8), "black")))
    expect(page.locator("#verdict")).to_have_text("No good match")


def test_a_regression_shows_its_raw_values(page, expect, tasks):
    photo = scenes.turned_photo("PNG")
    values = tasks.predict(photo, "embedding").json()["results"][0]["embedding"]
    try_model(page, tasks, "boxes", photo)
    page.select_option("#model", "regression")
    expect(page.locator("#verdict")).to_have_text("2 values")
    found = page.locator("#classes .number").all_inner_texts()
    assert list(map(float, found)) == pytest.approx(values, rel=1e-4)
    expect(page.locator(".box, #classes .bar")).to_have_count(0)


def test_an_embedding_can_be_copied_saved_and_compared_with_earlier_photos(page, expect, tasks):
    photos = {
        MARKUP.format(colour): encode(Image.new("RGB", (8, 8), colour)) for colour in ("blue", "olive", "red")
    }
    blue, olive, red = (
        np.array(tasks.predict(photo, "embedding").json()["results"][0]["embedding"])
        for photo in photos.values()
    )
    page.goto(f"{tasks.url}/?model=embedding")
    for earlier, (name, photo) in enumerate(photos.items()):
        pick(page, photo, name)
        expect(page.locator("#classes li")).to_have_count(earlier)
        expect(page.locator("#hint")).to_contain_text(
            "Cosine similarity" if earlier else "Choose another photo"
        )
    cosines = [red @ other / np.linalg.norm(red) / np.linalg.norm(other) for other in (olive, blue)]
    expect(page.locator("#classes .number")).to_have_text([f"{cosine:.3f}" for cosine in cosines])
    expect(page.locator("#classes .label")).to_have_text([MARKUP.format("olive"), MARKUP.format("blue")])
    expect(page.locator("#vector .negative")).to_have_count(1)

    assert json.loads(saved_by(page, "Save as JSON")[1]) == red.tolist()
    page.get_by_role("button", name="Copy the vector").click()
    expect(page.get_by_role("button", name="Copied")).to_be_visible()
    assert json.loads(page.evaluate("navigator.clipboard.readText()")) == red.tolist()

    page.evaluate("() => { navigator.clipboard.writeText = undefined }")  # as over plain HTTP
    page.click("#copy")
    expect(page.locator("#copy")).to_have_text("Copied")
    assert page.evaluate("navigator.clipboard.readText()") == page.inner_text("#curl")


def test_a_reload_keeps_the_model_while_the_server_has_it(page, expect, tasks):
    page.goto(tasks.url)
    page.select_option("#model", "mask")
    page.reload()
    expect(page.locator("#curl")).to_contain_text("/v1/models/mask/predict")
    expect(page.locator("#model")).to_have_value("mask")
    page.goto(f"{tasks.url}/?model=gone")
    expect(page.locator("#model")).to_have_value("boxes")
