"""A detector's objects on the page: their shapes, labels and colours, and the threshold."""

import base64
import io
import re
from itertools import combinations

import numpy as np
import pytest
from PIL import Image, ImageColor

from convserve.models.images.boxes import PALETTE, class_colours
from tests.service import scenes
from tests.service.page.planted import CROWD_LABELS
from tests.service.page.steps import (
    on_screen,
    pick,
    place_in_photo,
    places_in_photo,
    record_uploads,
    rectangles,
    try_model,
)
from tests.service.servers import encode

pytestmark = pytest.mark.system

STREET_SIZE = 320, 200
STREET = encode(Image.new("RGB", STREET_SIZE, "grey"))
BLACK = encode(Image.new("RGB", (64, 128)))


def detections(server, model, photo, **query):
    return server.predict(photo, model, **query).json()["results"][0]["detections"]


def assert_shows(page, found):
    """The list and the photo have exactly these detections of the street."""
    rows = [f"{rank}{each['label']}{each['score']:.1%}" for rank, each in enumerate(found, 1)]
    assert page.locator("#classes li").all_text_contents() == rows
    boxes = np.reshape([each["box"] for each in found], (-1, 4))
    np.testing.assert_allclose(
        places_in_photo(page, page.locator(".box"), STREET_SIZE)[::-1], boxes, atol=0.1
    )


def computed(page, selector, name):
    return page.locator(selector).evaluate_all(f"all => all.map(each => getComputedStyle(each).{name})")


def test_boxes_lie_on_the_upright_photo_and_follow_the_threshold(page, expect, tasks):
    page.goto(tasks.url)
    pick(page, scenes.turned_photo())
    expect(page.locator("#verdict")).to_have_text("2 objects")
    expect(page.locator("#frame")).to_be_visible()
    assert page.locator("#frame").bounding_box()["height"] == pytest.approx(440, abs=1)
    for box, expected in zip(page.locator(".box").all(), (scenes.BLUE, scenes.RED), strict=True):
        assert place_in_photo(page, box) == pytest.approx(expected, abs=0.5)
    expect(page.locator(".tag").first).to_contain_text(scenes.LABELS[0])
    expect(page.locator("img[src=x]")).to_have_count(0)

    expect(page.locator("#threshold")).to_have_value("0.25")
    page.fill("#threshold", "0.6")
    expect(page.locator(".box")).to_have_count(1)
    expect(page.locator("#curl")).to_contain_text("predict?threshold=0.6")
    page.fill("#threshold", "0.99")
    expect(page.locator("#verdict")).to_have_text("Nothing above the threshold")


def test_every_box_of_a_crowd_has_a_readable_tag_in_its_classs_own_colour(page, expect, tasks):
    found = detections(tasks, "crowd", STREET)
    assert len(found) == 60
    try_model(page, tasks, "crowd", STREET)
    for width in (1280, 360):
        page.set_viewport_size({"width": width, "height": 720})
        page.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")
        texts = page.locator(".tags .tag").all_text_contents()
        for rank, (text, each) in enumerate(zip(texts, found, strict=True), 1):
            assert text in (f"{each['label']} {each['score']:.0%}", str(rank))
        assert not texts[0].isdigit()
        assert computed(page, ".tags .tag", "width") == page.locator(".tags .tag").evaluate_all(
            "all => all.map(tag => `${tag.scrollWidth}px`)"
        )
        tags, (photo,) = rectangles(page.locator(".tags .tag")), rectangles(page.locator("#photo"))
        assert (tags[:, :2] >= photo[:2]).all()
        assert (tags[:, 2:] <= photo[2:] + 0.5).all()  # the photo's size is not whole
        for a, b in combinations(tags, 2):
            assert (np.minimum(a[2:], b[2:]) <= np.maximum(a[:2], b[:2])).any()
        assert page.evaluate("document.documentElement.scrollWidth") == width

    colours = computed(page, ".box", "stroke")[::-1]
    assert (
        colours
        == computed(page, ".tags .tag", "backgroundColor")
        == computed(page, ".swatch", "backgroundColor")
    )
    pairs = {(each["label"], colour) for each, colour in zip(found, colours, strict=True)}
    assert len(pairs) == len(set(colours)) == len(CROWD_LABELS)
    page.get_by_label("Labels").uncheck()
    expect(page.locator(".tags")).to_be_hidden()


def test_classes_get_the_colours_that_draw_gives_them(page, tasks):
    indices = [*range(0, 500, 20), 7, 20, -1]  # multiples of 20 all want the same colour
    page.goto(tasks.url)
    colours = page.evaluate(
        "async indices => [...(await import('./static/palette.js')).classColours(indices)]", indices
    )
    assert dict(colours) == class_colours(indices)
    assert len({colour for _, colour in colours[:20]}) == 20


def test_every_row_can_be_reached_and_lights_its_box(page, expect, tasks):
    def assert_lit(position):
        expect(page.locator(".lit-tag")).to_contain_text(found[position]["label"])
        (box,) = places_in_photo(page, page.locator(".lit .box"), STREET_SIZE)
        assert box == pytest.approx(found[position]["box"], abs=0.1)
        assert computed(page, ".objects g", "opacity").count("1") == 1
        expect(page.locator(".lit-tag .tag")).to_be_in_viewport(ratio=0.99)

    found, rows = detections(tasks, "crowd", STREET), page.locator("#classes button")
    try_model(page, tasks, "crowd", STREET)
    rows.nth(2).hover()
    assert_lit(2)
    page.get_by_role("button", name="Show 52 more").press("Enter")
    page.keyboard.press("Tab")
    assert_lit(9)

    page.set_viewport_size({"width": 360, "height": 640})
    rows.last.click()
    page.mouse.move(0, 0)
    assert_lit(59)
    page.keyboard.press("Escape")
    expect(page.locator(".lit")).to_have_count(0)
    page.locator(".tags .tag").nth(30).click()
    expect(rows.nth(30)).to_have_attribute("aria-pressed", "true")


def test_dragging_the_threshold_gives_the_servers_boxes_with_no_upload(page, expect, tasks):
    """Every score is a value of the slider, where a comparison in float64 would often keep a box too many."""
    uploads = record_uploads(page, "predict")
    try_model(page, tasks, "crowd", STREET)
    assert_shows(page, detections(tasks, "crowd", STREET))
    for percent in range(99, 9, -7):
        page.fill("#threshold", str(percent / 100))
        assert_shows(page, detections(tasks, "crowd", STREET, threshold=percent / 100))
    assert len(uploads) == 1

    page.fill("#threshold", "0.09")
    for _ in range(8):
        page.keyboard.press("ArrowLeft")
    expect(page.locator(".box")).to_have_count(100)
    assert_shows(page, detections(tasks, "crowd", STREET, threshold=0.01))
    assert len(uploads) == 2


def test_a_threshold_whose_request_fails_has_no_boxes_beside_it(page, expect, tasks):
    try_model(page, tasks, "crowd", STREET)
    page.route("**/predict*", lambda route: route.fulfill(status=504, json={"error": "too late"}))
    page.fill("#threshold", "0.05")
    expect(page.get_by_role("alert")).to_have_text("too late")
    expect(page.locator("#status")).to_have_text("No answer")
    assert_shows(page, [])
    page.fill("#threshold", "0.5")
    assert_shows(page, detections(tasks, "crowd", STREET, threshold=0.5))
    expect(page.get_by_role("alert")).to_be_hidden()


def test_the_visible_keypoints_are_drawn_and_joined_by_their_skeleton(page, tasks):
    (person,) = detections(tasks, "pose", BLACK)
    points = np.array(person["keypoints"])[:, :2]
    limbs = [points[pair] for pair in tasks.get("/v1/models/pose").json()["skeleton"] if 16 not in pair]
    try_model(page, tasks, "pose", BLACK)
    np.testing.assert_allclose(places_in_photo(page, page.locator(".keypoint"))[:, :2], points[:16], atol=0.1)
    spans = [[*ends.min(0), *ends.max(0)] for ends in limbs]
    np.testing.assert_allclose(places_in_photo(page, page.locator(".limb")), spans, atol=0.1)
    x, y = (points[15] * 220 / 64).astype(int)
    assert tuple(on_screen(page, (220, 440))[y, x]) == ImageColor.getrgb(PALETTE[0])


def test_an_oriented_box_is_drawn_by_its_corners(page, tasks):
    (found,) = detections(tasks, "obb", BLACK)
    try_model(page, tasks, "obb", BLACK)
    corners = re.split("[ ,]", page.get_attribute(".box", "points"))
    assert list(map(float, corners)) == np.ravel(found["polygon"]).tolist()
    assert place_in_photo(page, page.locator(".box")) == pytest.approx(found["box"], abs=0.1)


def test_an_instances_mask_tints_its_own_pixels(page, tasks):
    (found,) = detections(tasks, "segment", BLACK)
    wanted = Image.new("1", (64, 128))
    wanted.paste(Image.open(io.BytesIO(base64.b64decode(found["mask"]))), tuple(map(int, found["box"][:2])))
    assert 0.1 < np.mean(wanted) < 0.3
    try_model(page, tasks, "segment", BLACK)
    page.wait_for_function("() => document.querySelector('.instance').hasAttribute('width')")
    page.evaluate("document.querySelectorAll('.objects > :not(canvas)').forEach(each => each.remove())")
    reds = on_screen(page)[..., 0]
    np.testing.assert_array_equal(reds > reds.max() / 2, wanted)
