"""What a user does on the page, and sees there."""

import io

import numpy as np
from PIL import Image

from tests.service.servers import wait_until


def pick(page, data, name="photo.png"):
    page.set_input_files("#file", {"name": name, "mimeType": "", "buffer": data})


def shown(predictions):
    return [f"{each.label}{each.score:.1%}" for each in predictions]


def try_model(page, server, model, photo):
    """Opens the page at a model, chooses the photo, and waits for the answer."""
    page.goto(f"{server.url}/?model={model}")
    pick(page, photo)
    page.wait_for_selector("#timings dt")


def rectangles(elements):
    """Each one's left, top, right and bottom on the screen, without the width of an outline."""
    script = (
        "all => all.map(each => each.getBoundingClientRect()).map(r => [r.left, r.top, r.right, r.bottom])"
    )
    return np.reshape(elements.evaluate_all(script), (-1, 4))


def places_in_photo(page, elements, size=(64, 128)):
    """The same in the pixels of the upright photo, which has this width and height."""
    ((left, top, right, bottom),) = rectangles(page.locator("#photo"))
    return (rectangles(elements) - np.tile((left, top), 2)) * np.tile(
        np.divide(size, (right - left, bottom - top)), 2
    )


def place_in_photo(page, element):
    return places_in_photo(page, element)[0]


def on_screen(page, size=(64, 128)):
    """The photo with whatever lies over it, as the screen shows it, scaled to `size`."""
    screenshot = Image.open(io.BytesIO(page.locator("#frame").screenshot())).convert("RGB")
    return np.asarray(screenshot.resize(size, Image.Resampling.NEAREST), int)


def saved_by(page, button):
    """The name and contents of the file that a button saves."""
    with page.expect_download() as started:
        page.get_by_role("button", name=button).click()
    return started.value.suggested_filename, started.value.path().read_bytes()


def record_uploads(page, route):
    """A list that will hold each request to this route."""
    requests = []
    page.on("request", lambda request: f"/{route}" in request.url and requests.append(request))
    return requests


def wait_for_calls(page, calls, count):
    """Playwright runs a route's handler only while it is being waited on."""
    wait_until(lambda: page.wait_for_timeout(10) or len(calls) >= count)


def layer_names(page):
    return sorted(page.locator("#steps .layer .name").all_text_contents())
