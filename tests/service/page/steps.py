"""What a user does on the page, and sees there."""

import numpy as np

from tests.service.servers import wait_until


def pick(page, data, name="photo.png"):
    page.set_input_files("#file", {"name": name, "mimeType": "", "buffer": data})


def shown(predictions):
    return [f"{each.label}{each.score:.1%}" for each in predictions]


def place_in_photo(page, element):
    """Its left, top, right and bottom, in the pixels of the upright photo of 64×128."""
    photo, box = page.locator("#photo").bounding_box(), element.bounding_box()
    left, top = box["x"] - photo["x"], box["y"] - photo["y"]
    return np.array([left, top, left + box["width"], top + box["height"]]) * 64 / photo["width"]


def wait_for_calls(page, calls, count):
    """Playwright runs a route's handler only while it is being waited on."""
    wait_until(lambda: page.wait_for_timeout(10) or len(calls) >= count)


def layer_names(page):
    return sorted(page.locator("#steps .layer .name").all_text_contents())
