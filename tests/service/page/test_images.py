"""Answers that are images: a segmenter's mask, a depth map and an enlarged photo."""

import base64

import numpy as np
import pytest
from PIL import Image, ImageColor

from tests.service import scenes
from tests.service.page.steps import on_screen, place_in_photo, record_uploads, saved_by, try_model
from tests.service.servers import encode

pytestmark = pytest.mark.system

GREY_RED_BLUE = [8, 48, 112], [48, 16, 48]
"""The rows and columns of a pixel of each colour in the turned photo."""


def result(server, model, photo):
    return server.predict(photo, model).json()["results"][0]


def with_mask(page, blend=100):
    page.wait_for_selector("#mask[width]")
    page.fill("#blend", str(blend))
    return on_screen(page)


def test_a_mask_has_the_colours_of_its_legend_and_leaves_class_0_as_it_is(page, expect, tasks):
    photo = scenes.turned_photo("PNG")
    try_model(page, tasks, "mask", photo)
    expect(page.locator("#classes .number")).to_have_text(["75.0%", "12.5%", "12.5%"])
    expect(page.locator("#threshold")).to_be_hidden()
    assert place_in_photo(page, page.locator("#mask")) == pytest.approx([0, 0, 64, 128], abs=0.5)
    legend = page.locator(".swatch").evaluate_all(
        "all => all.map(each => getComputedStyle(each).backgroundColor)"
    )
    red, blue = map(ImageColor.getrgb, legend[1:])
    assert red != blue
    np.testing.assert_allclose(with_mask(page)[GREY_RED_BLUE], [(128, 128, 128), red, blue], atol=2)

    page.locator("#classes button").nth(1).hover()
    grey_part, red_part, blue_part = with_mask(page)[GREY_RED_BLUE]
    assert tuple(red_part) == red
    assert max(*grey_part, *blue_part) < 30
    assert saved_by(page, "Save the mask") == (
        "photo.mask.png",
        base64.b64decode(result(tasks, "mask", photo)["mask"]),
    )


def test_white_paper_stays_white_and_the_mask_follows_its_threshold(page, expect, tasks):
    paper = Image.new("RGB", (64, 128), "white")
    paper.paste("black", (0, 32, 64, 48))
    uploads = record_uploads(page, "predict")
    try_model(page, tasks, "ink", encode(paper))
    expect(page.locator("#verdict")).to_have_text("12.5% ink")
    screen = with_mask(page, 80)
    assert (screen[64:120, 4:60] == 255).all()
    assert screen[40, 32].max() > 100

    page.evaluate(
        """() => { for (let percent = 51; percent < 100; percent++) {
            threshold.value = percent / 100;
            threshold.dispatchEvent(new Event("input"));
        } }"""
    )
    expect(page.locator("#verdict")).to_have_text("Only background")
    assert [request.url.partition("?")[2] for request in uploads] == ["", "threshold=0.99"]


def test_a_depth_map_is_shown_with_its_range_and_saved_in_16_bits(page, expect, tasks):
    photo = scenes.turned_photo("PNG")
    try_model(page, tasks, "depth", photo)
    expect(page.locator("#classes li")).to_have_text(["Black stands for3", "White stands for13"])
    page.get_by_label("Compare").fill("100")
    np.testing.assert_allclose(on_screen(page)[GREY_RED_BLUE], np.outer([128, 255, 0], [1, 1, 1]), atol=1)
    png = base64.b64decode(result(tasks, "depth", photo)["image"])
    assert saved_by(page, "Save the image") == ("photo.result.png", png)


def test_an_enlarged_photo_lies_left_of_a_line_and_the_photo_right_of_it(page, expect, tasks):
    try_model(page, tasks, "enlarger", scenes.turned_photo("PNG"))
    expect(page.locator("#verdict")).to_have_text("128×256 colour image")
    expect(page.locator("#hint")).to_contain_text("2× the photo's size")
    page.get_by_label("Compare").fill("50")
    swapped_red, blue = (0, 0, 255), (0, 0, 128)
    np.testing.assert_allclose(on_screen(page)[GREY_RED_BLUE], [(128, 128, 128), swapped_red, blue], atol=3)
