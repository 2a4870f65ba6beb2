"""Pipelines, text and tiles on the page."""

import numpy as np
import pytest
from PIL import Image

from tests.models.tasks import tiny, tiny_text
from tests.service import scenes
from tests.service.page import planted
from tests.service.page.steps import (
    layer_names,
    on_screen,
    pick,
    places_in_photo,
    record_uploads,
    rectangles,
    saved_by,
    try_model,
)
from tests.service.servers import ServerThread, encode

pytestmark = pytest.mark.system

pytest.importorskip("cv2")

PIPELINES = {
    "to-classes": "detector: boxes.onnx\nthen: tags.onnx",
    "to-values": "detector: boxes.onnx\nthen: regression.onnx",
    "to-vector": "detector: boxes.onnx\nthen: embedding.onnx",
    "to-image": "detector: boxes.onnx\nthen: enlarger.onnx",
    "to-mask": "detector: boxes.onnx\nthen: mask.onnx",
    "to-pose": "detector: boxes.onnx\nthen: pose.onnx",
    "to-cut": "detector: boxes.onnx\nthen: cut.onnx",
    "plates": "detector: boxes.onnx\nthen: reader.onnx\nlabels: [0]",
    "nested": "detector: pose.onnx\nthen: plates.yaml",
    "tiled": "detector: colours.onnx\nthen: tags.onnx\ntile: 48",
    "ocr": "detector: lines.onnx\nthen: reader.onnx",
}
MARKUP = "<img src=x>"
"""What the recogniser reads in red."""
SQUARES = scenes.turned_photo("PNG")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pipelines")
    for save in planted.save_tagger, planted.save_enlarger, planted.save_pose, planted.save_cut:
        save(folder)
    scenes.save_detector(folder)
    scenes.save_segmenter(folder)
    for task in "regression", "embedding":
        scenes.save_vector(folder, task)
    for name, text in PIPELINES.items():
        (folder / f"{name}.yaml").write_text(text)
    networks = (
        tiny.colour_finder(folder, name="colours"),
        tiny_text.text_detector(folder, {"mean": 0.1, "std": 0.2, "unclip_ratio": 0.2}),
        tiny_text.recognizer(folder, alphabet=f"{MARKUP}\ng\nb"),
    )
    with ServerThread(*networks, *(folder / f"{name}.yaml" for name in PIPELINES)) as server:
        yield server


def detections(server, model, photo, **query):
    return server.predict(photo, model, **query).json()["results"][0]["detections"]


def page_of_lines(rows):
    """Two columns of lines. The dim ones, which score lower, come first."""
    image = Image.new("RGB", (736, 736))
    for row in range(rows):
        image.paste((0, 235, 0) if row < rows / 2 else "lime", (40, 16 + 24 * row, 300, 26 + 24 * row))
        image.paste("red", (400, 16 + 24 * row, 660, 26 + 24 * row))
    return encode(image)


def test_a_box_is_labelled_by_the_second_model_and_its_row_has_both(page, expect, server):
    explanations = record_uploads(page, "explain")
    found = detections(server, "to-classes", SQUARES)
    try_model(page, server, "to-classes", SQUARES)
    assert page.locator(".tags .tag").all_text_contents() == ["a hen 0%"] * 2
    assert page.locator("#classes li").all_text_contents() == [
        f"{rank}{each['label']}{each['score']:.1%}a hen{each['then']['predictions'][0]['score']:.1%}"
        for rank, each in enumerate(found, 1)
    ]
    expect(page.locator("#legend")).to_contain_text("stands in for one region")
    assert {name.split("/")[0] for name in layer_names(page)} == {"detector", "then"}
    page.locator("#steps summary").last.click()
    expect(page.locator("#methods")).to_be_hidden()
    expect(page.get_by_role("alert")).to_be_hidden()
    assert not explanations


@pytest.mark.parametrize(
    ("model", "words"),
    [
        ("to-values", f"{scenes.LABELS[0]} 1, "),
        ("to-vector", "2 features"),
        ("to-image", "64×64 image"),
        ("to-mask", f"100.0% {scenes.LABELS[0]}"),
        ("to-pose", "thing"),
        ("to-cut", "0"),
        ("plates", MARKUP),
    ],
)
def test_any_tasks_result_is_put_in_words(page, expect, server, model, words):
    try_model(page, server, model, SQUARES)
    expect(page.locator(".detail").first).to_contain_text(words)
    expect(page.locator("#legend")).to_contain_text("Trace of")
    expect(page.locator("img[src=x]")).to_have_count(0)
    expect(page.get_by_role("alert")).to_be_hidden()


def test_a_second_detectors_shapes_lie_in_their_region_and_light_with_it(page, expect, server):
    red, _ = detections(server, "to-pose", SQUARES)
    (person,), corner = red["then"]["detections"], np.floor(red["box"][:2])
    try_model(page, server, "to-pose", SQUARES)
    page.locator("#classes button").first.hover()
    expect(page.locator(".lit")).to_have_count(2)
    boxes = [person["box"] + np.tile(corner, 2), red["box"]]
    np.testing.assert_allclose(places_in_photo(page, page.locator(".lit .box")), boxes, atol=0.1)
    points = np.array(person["keypoints"])[:16, :2] + corner
    np.testing.assert_allclose(places_in_photo(page, page.locator(".lit .keypoint"))[:, :2], points, atol=0.1)


@pytest.mark.parametrize("model", ["to-mask", "to-image"])
def test_a_regions_mask_or_image_covers_it(page, server, model):
    try_model(page, server, model, SQUARES)
    page.wait_for_function("() => document.querySelectorAll('.instance[width]').length === 2")
    places = places_in_photo(page, page.locator(".instance"))
    np.testing.assert_allclose(places, [scenes.RED, scenes.BLUE], atol=0.1)
    assert on_screen(page)[112, 48, :2].max() > 50  # the photo has only blue there


def test_a_nested_pipelines_text_is_shown(page, expect, server):
    photo = encode(Image.new("RGB", (128, 128), "red"))
    (person,) = detections(server, "nested", photo)
    lines = [each["then"]["text"] for each in person["then"]["detections"]]
    assert lines
    try_model(page, server, "nested", photo)
    expect(page.locator(".box")).to_have_count(1 + len(lines))
    assert page.text_content("#text") == "\n".join(lines)
    expect(page.locator(".tags .tag").nth(1)).to_contain_text(MARKUP)


def test_a_page_is_selectable_text_in_reading_order(page, expect, server):
    photo = page_of_lines(29)
    found = detections(server, "ocr", photo)
    lines = [each["then"]["text"] for each in found]
    assert lines == ["g", MARKUP] * 29
    assert found[0]["score"] < found[-1]["score"]
    try_model(page, server, "ocr", photo)
    expect(page.locator("#verdict")).to_have_text("58 lines")
    expect(page.locator(".tag, img[src=x]")).to_have_count(0)

    first, _, third = rectangles(page.locator(".line .label"))[:3]
    page.mouse.move(first[0] + 1, first[1] + 8)
    page.mouse.down()
    page.mouse.move(third[2] - 1, third[1] + 8, steps=3)
    page.mouse.up()
    assert page.evaluate("getSelection().toString()").split("\n") == lines[:3]
    page.get_by_role("button", name="Copy the text").click()
    assert page.evaluate("navigator.clipboard.readText()") == "\n".join(lines)
    assert saved_by(page, "Save the text") == ("photo.txt", "\n".join([*lines, ""]).encode())

    page.locator(".objects g[data-position='55']").click()
    expect(page.locator(".lit-tag")).to_contain_text(MARKUP)
    expect(page.locator(".line[aria-pressed=true]")).to_be_in_viewport()
    page.locator(".line").first.press("ArrowDown")
    expect(page.locator(".lit")).to_have_attribute("data-position", "1")


def test_a_text_detector_alone_keeps_the_servers_order(page, expect, server):
    photo = page_of_lines(2)
    found = detections(server, "lines", photo)
    try_model(page, server, "lines", photo)
    expect(page.locator("#verdict")).to_have_text("4 lines")
    rows = [f"{rank}text{each['score']:.1%}" for rank, each in enumerate(found, 1)]
    assert page.locator("#classes li").all_text_contents() == rows


@pytest.mark.parametrize(
    ("steps", "verdict"), [("rg b", f"{MARKUP}g b"), ("--", "No text"), ("gb" * 25, "50 characters")]
)
def test_a_recogniser_shows_its_line(page, expect, server, steps, verdict):
    try_model(page, server, "reader", encode(tiny_text.stripes(steps)))
    expect(page.locator("#verdict")).to_have_text(verdict)
    expect(page.locator("#tile")).to_be_hidden()
    assert page.locator("#text").all_text_contents() == [steps] * (len(steps) > 40)


def test_tiles_find_what_the_whole_photo_hides(page, expect, server):
    photo = encode(tiny.painted((128, 128), red=(8, 8, 16, 16)))
    uploads = record_uploads(page, "predict")
    try_model(page, server, "colours", photo)
    expect(page.locator("#verdict")).to_have_text("Nothing above the threshold")
    page.get_by_label("Tiles").select_option("32")
    expect(page.locator("#verdict")).to_have_text("1 object")
    page.fill("#threshold", "0.5")
    expect(page.locator("#curl")).to_contain_text("predict?threshold=0.5&tile=32")
    expect(page.locator("#verdict")).to_have_text("1 object")
    assert uploads[-1].url.endswith("predict?threshold=0.5&tile=32")
    page.get_by_label("Tiles").select_option("Off")
    expect(page.locator("#verdict")).to_have_text("Nothing above the threshold")
    assert len(uploads) == 3


def test_a_models_own_tiles_can_be_turned_off_when_they_are_too_many(page, expect, server):
    page.goto(f"{server.url}/?model=tiled")
    expect(page.locator("#tile")).to_have_value("48")
    pick(page, encode(Image.new("RGB", (1400, 1400))), "wide.png")
    expect(page.get_by_role("alert")).to_contain_text("use larger tiles")
    page.select_option("#tile", "Off")
    expect(page.locator("#verdict")).to_have_text("Nothing above the threshold")
    expect(page.locator("#curl")).to_contain_text("predict?tile=0")
    expect(page.locator("#legend")).to_contain_text("Trace of wide.png")
    expect(page.get_by_role("alert")).to_be_hidden()
