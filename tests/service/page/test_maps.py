"""The map that a click on a class or a layer lays over the photo."""

import shutil

import numpy as np
import pytest
from PIL import Image

import convserve
from convserve import Model
from tests.models.checkpoints import save_tiny_resnet
from tests.service import scenes
from tests.service.page.heads import save_deep_head
from tests.service.page.steps import pick, record_uploads, rectangles, try_model, wait_for_calls
from tests.service.servers import ServerThread, encode, png, refusal

pytestmark = pytest.mark.system

POOLED = "the layer that the head pools"
RAMP_GREENS = [8, 42, 54, 122, 232]
"""Of the page's colours, from cold to hot. Green rises all along the ramp."""


@pytest.fixture(scope="module")
def net(tmp_path_factory):
    """Large enough for its last layer to have 3×3 places."""
    return save_tiny_resnet(tmp_path_factory.mktemp("models") / "net", size=96)


@pytest.fixture(scope="module")
def model(net):
    return convserve.load(net, device="cpu")


@pytest.fixture(scope="module")
def server(net, tmp_path_factory):
    folder = tmp_path_factory.mktemp("heads")
    heads = save_deep_head(folder, "deep", "Relu"), save_deep_head(folder, "odd", "Cos")
    with ServerThread(net, *heads) as server:
        yield server


@pytest.fixture
def shows(page, expect):
    """Checks the caption against an explanation, and every pixel of the canvas against its values."""

    def check(found, layer=None):
        values, size = found.values, "×".join(map(str, found.values.shape))
        title = f"Grad-CAM for {found.label} at {layer or found.layer}, {size}"
        if found.method == "saliency":
            values, title = np.sqrt(values), f"Saliency for {found.label}, {size}, on a square-root scale"
        expect(page.locator("#map-title")).to_have_text(title)
        expect(page.locator("#heat")).to_be_visible()
        greens = page.locator("#heat").evaluate(
            """canvas => canvas.getContext("2d").getImageData(0, 0, 224, 224).data
                .filter((_, at) => at % 4 === 1).join()"""
        )
        for axis, count in enumerate(values.shape):
            centres = (np.arange(224) + 0.5) * count / 224 - 0.5
            values = np.apply_along_axis(stretch, axis, values, centres)
        wanted = np.interp(values, np.linspace(0, 1, len(RAMP_GREENS)), RAMP_GREENS)
        # A canvas rounds to bytes three times: as it is given a colour, premultiplies it, and gives it back.
        np.testing.assert_allclose(np.array(greens.split(","), int).reshape(224, 224), wanted, atol=2)

    return check


def stretch(line, centres):
    return np.interp(centres, np.arange(len(line)), line)


def explained(model, photo, rank=0, **options):
    return model.explain([photo], model.predict(photo)[0][rank].index, **options)[0]


def step_of(page, layer):
    return page.locator("details", has=page.locator(f'button[data-layer="{layer}"]'))


def click_layer(page, layer):
    step_of(page, layer).evaluate("step => step.open = true")
    page.click(f'button[data-layer="{layer}"]')


def test_a_click_maps_a_class_at_a_layer_or_by_saliency(page, expect, shows, server, model):
    asked = record_uploads(page, "explain")
    page.goto(server.url)
    pick(page, png())
    shows(explained(model, png()), POOLED)
    assert not asked

    classes = page.locator("#classes button")
    classes.nth(2).click()
    shows(explained(model, png(), 2))
    expect(page.locator("#classes [aria-current=true] .label")).to_have_text(model.predict(png())[0][2].label)
    click_layer(page, "layer2.0.bn1")
    shows(explained(model, png(), 2, layer="layer2.0.bn1"))
    expect(page.locator(".layer[aria-current=true] .name")).to_have_text("layer2.0.bn1")

    page.get_by_role("button", name="Saliency").click()
    shows(explained(model, png(), 2, method="saliency"))
    expect(page.locator(".layer[aria-current=true]")).to_have_count(0)
    classes.nth(1).click()
    shows(explained(model, png(), 1, method="saliency"))
    page.locator("summary").first.click()
    shows(explained(model, png(), 1, layer="maxpool"))
    page.get_by_role("button", name="Reset").click()
    shows(explained(model, png()), POOLED)


def test_the_keyboard_chooses_and_keeps_its_place_through_a_trace(page, expect, shows, server, model):
    held = []
    page.route("**/trace", lambda route: held.append(route))
    page.goto(server.url)
    pick(page, png())
    wait_for_calls(page, held, 1)
    page.locator("#classes button").first.focus()
    for key in ("Tab", "Space"):
        page.keyboard.press(key)
    shows(explained(model, png(), 1))
    page.locator("summary").first.focus()
    for key in ("Enter", "Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    shows(explained(model, png(), 1, layer="bn1"))
    held[0].continue_()
    expect(page.locator("#measure")).to_have_text("Share of time")
    expect(page.locator(".layer[aria-current=true]")).to_be_focused()
    assert len(held) == 1


@pytest.mark.parametrize("width", [320, 1280])
def test_an_open_row_has_its_map_covers_nothing_and_closes_on_escape(
    page, expect, shows, server, model, width
):
    page.set_viewport_size({"width": width, "height": 640})
    page.goto(server.url)
    pick(page, png())
    expect(page.locator("#measure")).to_have_text("Share of time")
    click_layer(page, "layer4.0.bn1")
    shows(explained(model, png(), layer="layer4.0.bn1"))
    row = step_of(page, "layer4.0.bn1")
    for part in (".heat", ".map-title", ".layer[aria-current=true] .shape"):
        expect(row.locator(part)).to_be_in_viewport(ratio=0.99)
    assert len(set(page.locator(".heat").evaluate_all("all => all.map(canvas => canvas.toDataURL())"))) == 1
    ((_, top, _, bottom),), rows = rectangles(row.locator("figure")), rectangles(page.locator(".row:visible"))
    assert ((rows[:, 3] <= top) | (rows[:, 1] >= bottom)).all()
    assert page.evaluate("document.documentElement.scrollWidth") == width

    page.keyboard.press("Escape")
    expect(page.locator("details[open]")).to_have_count(0)
    expect(row.locator("summary")).to_be_focused()
    shows(explained(model, png()), POOLED)


def test_a_layer_that_is_opened_before_a_photo_says_so_and_is_mapped_with_it(
    page, expect, shows, server, model
):
    page.goto(server.url)
    page.locator("summary").first.click()
    expect(page.locator("details[open]")).to_contain_text("Choose a photo to see this layer's Grad-CAM map.")
    pick(page, png())
    shows(explained(model, png(), layer="maxpool"))
    expect(page.locator("details[open] .heat")).to_be_visible()
    expect(page.locator(".map-hint")).to_have_count(0)


def test_a_detectors_layer_opens_with_a_hint_and_asks_for_no_map(page, expect, tasks):
    asked = record_uploads(page, "explain")
    try_model(page, tasks, "boxes", scenes.turned_photo())
    page.locator("summary", has_text="cells").click()
    expect(page.locator("details[open]")).to_contain_text("Only a classifier of photos has Grad-CAM maps")
    pick(page, png(), "next.png")
    expect(page.locator("#legend")).to_contain_text("an earlier photo")
    expect(page.locator("#status")).to_have_text("Found, on cpu")
    expect(page.locator("#map-caption:visible, #methods:visible, #problem:visible")).to_have_count(0)
    assert not asked


def test_a_model_without_a_heat_map_gets_one_unasked(page, expect, shows, server):
    deep, photo = Model(server.model("deep")), scenes.turned_photo("PNG")
    assert refusal(server.predict(photo, "deep", heatmap=True), 400)
    page.goto(server.url)
    page.select_option("#model", "deep")
    pick(page, photo)
    shows(explained(deep, photo))
    page.locator("#classes button", has_text=scenes.LABELS[0]).click()
    shows(deep.explain([photo], 0)[0])
    expect(page.locator("img[src=x]")).to_have_count(0)


def test_a_layer_or_a_model_that_cannot_be_explained_gets_the_servers_reason(
    page, expect, shows, server, model
):
    def says_why(server, name, **query):
        reason = refusal(server.post(f"/v1/models/{name}/explain", content=png(), params=query), 400)
        expect(page.locator("#map-title")).to_contain_text(reason)
        expect(page.locator("#heat")).to_be_hidden()
        expect(page.locator("#map-retry")).to_be_hidden()
        expect(page.get_by_role("alert")).to_be_hidden()

    page.goto(server.url)
    pick(page, png())
    click_layer(page, "fc")
    says_why(server, "net", layer="fc")
    expect(page.locator("#layer-map .map-title")).to_be_in_viewport()
    pick(page, png())  # the refusal does not come back with the next photo
    shows(explained(model, png()), POOLED)
    click_layer(page, "conv1")
    shows(explained(model, png(), layer="conv1"))
    page.select_option("#model", "odd")
    says_why(server, "odd")
    expect(page.locator("#classes li")).to_have_count(2)


def test_a_map_of_one_place_is_called_flat(page, expect, tiny):
    with ServerThread(tiny) as server:
        page.goto(server.url)
        pick(page, png())
        expect(page.locator("#map-title")).to_contain_text("1×1, the same everywhere")


@pytest.mark.parametrize("change", ["class", "photo", "model"])
def test_a_map_that_is_no_longer_wanted_is_given_up(page, expect, shows, server, model, change):
    held = []
    page.route("**/explain*", lambda route: route.continue_() if held else held.append(route))
    page.goto(server.url)
    pick(page, png(0))
    page.locator("#classes button").nth(1).click()
    wait_for_calls(page, held, 1)
    expect(page.locator("#map-title")).to_contain_text("Computing Grad-CAM for ")
    expect(page.locator("#heat")).to_be_hidden()
    with page.expect_event("requestfailed", lambda request: request == held[0].request):
        if change == "class":
            page.locator("#classes button").nth(3).click()
            shows(explained(model, png(0), 3))
        elif change == "photo":
            pick(page, png(1))
            shows(explained(model, png(1)), POOLED)
        else:
            page.select_option("#model", "deep")
            shows(explained(Model(server.model("deep")), png(0)))


def test_a_new_photo_has_no_map_until_its_own_comes_at_the_same_layer(page, expect, shows, server, model):
    held = []
    page.goto(server.url)
    pick(page, png(0))
    page.locator("#classes button").nth(1).click()
    click_layer(page, "maxpool")
    shows(explained(model, png(0), 1, layer="maxpool"))
    page.route("**/predict*", lambda route: held.append(route))
    pick(page, png(1))
    wait_for_calls(page, held, 1)
    expect(page.locator("#photo")).to_be_visible()
    expect(page.locator("#heat")).to_be_hidden()
    expect(page.locator("#map-caption")).to_be_hidden()
    held[0].continue_()
    shows(explained(model, png(1), layer="maxpool"))


def test_other_weights_never_map_the_old_answer(page, expect, shows, tmp_path):
    folder = save_tiny_resnet(tmp_path / "net", size=96)
    with ServerThread(folder, allow_load=True) as server:
        listing = server.get("/v1/models").json()
        page.route("**/v1/models", lambda route: route.fulfill(json=listing))
        page.goto(server.url)
        pick(page, png())
        expect(page.locator("#measure")).to_have_text("Share of time")
        shutil.rmtree(folder)
        new = convserve.load(save_tiny_resnet(folder, size=96, seed=1), device="cpu")
        assert server.post("/v2/repository/models/net/load").status_code == 200
        page.locator("#classes button").nth(1).click()
        expect(page.locator("#map-title")).to_contain_text("The model has just been replaced.")
        expect(page.locator("#heat")).to_be_hidden()
        page.unroute("**/v1/models")
        shows(explained(new, png()), POOLED)


def test_a_model_that_is_chosen_during_an_outage_does_not_inherit_the_map(page, expect, shows, server, model):
    page.goto(server.url)
    pick(page, png())
    shows(explained(model, png()), POOLED)
    page.route("**/v1/models", lambda route: route.abort())
    expect(page.locator("#status")).to_have_text("No connection")
    page.select_option("#model", "deep")
    expect(page.locator("#heat")).to_be_hidden()
    expect(page.locator("#steps")).to_be_hidden()
    page.unroute("**/v1/models")
    shows(explained(Model(server.model("deep")), png()))


@pytest.mark.parametrize("cure", ["the server is back", "a click"])
def test_a_map_that_failed_in_an_outage_is_fetched_again(page, expect, shows, server, model, cure):
    try_model(page, server, "net", png())
    expect(page.locator("#measure")).to_have_text("Share of time")
    page.route("**/v1/models", lambda route: route.abort())
    expect(page.locator("#status")).to_have_text("No connection")
    page.route("**/explain*", lambda route: route.abort(), times=1)
    page.locator("#classes button").nth(1).click()
    expect(page.locator("#map-title")).to_contain_text("The server cannot be reached.")
    if cure == "a click":
        page.click("#map-retry")
    else:
        page.unroute("**/v1/models")
    shows(explained(model, png(), 1))


@pytest.mark.usefixtures("gpu")
def test_on_a_gpu_a_click_draws_the_devices_map(page, expect, shows, tiny, library):
    with ServerThread(tiny, device="cuda", max_batch_size=1, no_tune=True, no_check=True) as server:
        page.goto(server.url)
        pick(page, png())
        expect(page.locator("#legend")).to_contain_text("Trace of photo.png")
        expect(page.locator("#status")).to_contain_text("on cuda:0")
        click_layer(page, "layer2.0.act3")
        found = explained(Model(server.model("tiny")), png(), layer="layer2.0.act3")
        shows(found)
    np.testing.assert_allclose(found.values, explained(library, png(), layer="layer2").values, atol=5e-2)


def test_an_empty_map_says_that_nothing_speaks_for_the_class(page, expect, tmp_path):
    with ServerThread(scenes.save_vector(tmp_path, "classification")) as server:
        page.goto(server.url)
        pick(page, encode(Image.new("RGB", (16, 32), "blue")))
        page.locator("#classes button").nth(1).click()
        expect(page.locator("#map-title")).to_contain_text("and no place speaks for this class")
