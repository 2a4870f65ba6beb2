"""The page's table of layers, and the trace that is laid over it."""

from collections import Counter

import pytest

from tests.service.page.steps import pick, try_model, wait_for_calls
from tests.service.servers import ServerThread, encode, picture, png

pytestmark = pytest.mark.system


@pytest.fixture(scope="module")
def server(tiny):
    with ServerThread(tiny) as server:
        yield server


def titles(page):
    return page.locator("summary .name").evaluate_all("all => all.map(name => name.firstChild.data)")


def test_a_trace_says_which_photo_it_is_of_and_names_its_slowest_step(page, expect, server):
    page.goto(server.url)
    pick(page, png(0), "hen.png")
    expect(page.locator("#legend")).to_contain_text("Trace of hen.png: ")
    pick(page, png(1), "cat.png")
    expect(page.locator("#legend")).to_contain_text("Trace of hen.png, an earlier photo: ")
    with page.expect_response("**/trace") as reply:
        page.get_by_role("button", name="Trace this photo").click()
    expect(page.locator("#legend")).to_contain_text("Trace of cat.png: ")

    launches = server.get("/v1/models/tiny/plan").json()["launches"]
    owners = {name: index for index, launch in enumerate(launches) for name in launch["layers"]}
    ms = Counter()
    for step in reply.value.json()["steps"]:
        ms[owners.get(step["layers"][0])] += step["ms"]
    ((slowest, _),) = ms.most_common(1)
    expect(page.locator("#legend")).to_contain_text(f"The slowest step is {titles(page)[slowest]}, at ")


def test_each_layer_shows_the_type_that_it_computes_in(page, expect, server, library):
    page.goto(server.url)
    pick(page, png())
    expect(page.locator("#measure")).to_have_text("Share of time")
    shown = page.locator(".layer .name + span").all_text_contents()
    assert sorted(shown) == sorted(f"{layer.type} · fp32" for layer in library.summary().layers)


def test_rows_sort_by_any_number_and_back(page, expect, server, library):
    page.goto(server.url)
    pick(page, png())
    expect(page.locator("#measure")).to_have_text("Share of time")
    in_order, layers = titles(page), {layer.name: layer for layer in library.summary().layers}

    page.click("#measure")
    shares = [float(text.rstrip("%")) for text in page.locator("#steps .share").all_text_contents()]
    assert shares == sorted(shares, reverse=True)
    expect(page.locator("#legend strong")).to_have_text(titles(page)[0])
    columns = {"Trainable": "trainable_params", "Statistics": "non_trainable_params", "MACs": "macs"}
    for column, field in columns.items():
        for largest_first in (True, False):
            page.get_by_role("button", name=column).click()
            rows = [row.locator(".layer .name").all_text_contents() for row in page.locator("details").all()]
            sums = [sum(getattr(layers[name], field) for name in row) for row in rows]
            assert sums == sorted(sums, reverse=largest_first)
    page.get_by_role("button", name="Layers").click()
    assert titles(page) == in_order


def test_rows_stay_open_focused_and_sorted_when_a_trace_ends(page, expect, server):
    held = []
    page.route("**/trace", lambda route: held.append(route))
    page.goto(server.url)
    pick(page, png())
    wait_for_calls(page, held, 1)
    page.get_by_role("button", name="Trainable").click()
    before = titles(page)
    page.locator("summary").nth(2).press("Enter")
    held[0].continue_()
    expect(page.locator("#measure")).to_have_text("Share of time")
    assert titles(page) == [*before, "top_k"]  # which has no layers, and so no row until it is timed
    expect(page.locator("details[open] > summary")).to_be_focused()
    expect(page.locator("summary").nth(2)).to_be_focused()

    page.press("#trace", "Enter")
    wait_for_calls(page, held, 2)
    expect(page.locator("#legend")).to_have_text("Tracing photo.png…")
    held[1].continue_()
    expect(page.locator("#legend")).to_contain_text("Trace of photo.png")
    expect(page.locator("#trace")).to_be_focused()
    expect(page.locator("details[open]")).to_have_count(1)


def test_rows_tell_trainable_parameters_from_moving_statistics(page, expect, server):
    """The stem has 64 filters of 3×7×7, and its batch norm two trained and two stored numbers for each."""
    page.goto(server.url)
    stem = page.locator("details").first
    expect(stem.locator("summary .wide.number")).to_have_text(["9.54K", "128"])
    expect(stem.locator(".layer").nth(0).locator(".wide.number")).to_have_text(["9.41K", ""])
    expect(stem.locator(".layer").nth(1).locator(".wide.number")).to_have_text(["128", "128"])


def test_a_cut_is_explained_and_the_hosts_part_is_one_row_with_its_time(page, expect, tasks):
    page.goto(f"{tasks.url}/?model=cut")
    expect(page.locator("#cut")).to_contain_text(
        "Cut at summed (operator CumSum): 33.3% of the MACs can run on a GPU"
    )
    assert titles(page) == ["first", "summed"]
    expect(page.locator("#steps .share")).to_have_text(["33.3%", "66.7%"])
    with page.expect_response("**/trace") as reply:
        pick(page, png())
    expect(page.locator("#measure")).to_have_text("Share of time")
    on_device, on_host = (step["ms"] for step in reply.value.json()["steps"])
    expect(page.locator("details.host summary")).to_contain_text("4 nodes on the host")
    expect(page.locator("details.host .share")).to_have_text(f"{on_host / (on_device + on_host):.1%}")
    page.select_option("#model", "boxes")
    expect(page.locator("#cut")).to_be_empty()


def test_a_trace_at_the_photos_own_size_says_that_size(page, expect, tasks):
    usual = "×".join(
        map(str, tasks.get("/v1/models/any-size/summary").json()["layers"][0]["input_shapes"][0][1:])
    )
    try_model(page, tasks, "any-size", encode(picture(size=(200, 100))))
    expect(page.locator("#legend")).to_contain_text(
        f"This photo ran at 3×32×64, while the table's outputs and MACs are for {usual}."
    )


@pytest.mark.usefixtures("gpu")
def test_on_a_gpu_the_answer_is_the_cpus_and_the_rows_are_the_traced_launches(page, expect, tiny, library):
    files = {"photo.png": png(), "photo.jpg": encode(picture(1), "JPEG")}
    with ServerThread(tiny, device="cuda", max_batch_size=1, no_tune=True) as server:
        page.goto(server.url)
        for name, file in files.items():
            pick(page, file, name)
            if name == "photo.jpg":
                page.get_by_role("button", name="Trace this photo").click()
            expect(page.locator("#legend")).to_contain_text(f"Trace of {name}: ")
            expect(page.locator("#legend")).not_to_contain_text("CPU")
            expect(page.locator("#status")).to_contain_text("on cuda:0")
            expect(page.locator("#verdict")).to_have_text(library.predict(file)[0][0].label)
            expect(page.locator("#heat")).to_be_visible()
            steps = server.post("/v1/models/tiny/trace", content=file).json()["steps"]
            kernels = [step["kernel"] for step in steps]
            assert kernels[0].startswith("jpeg") == (name == "photo.jpg")
            # A row has the type of its layers. Decoding and ranking are no layers of the model.
            rows = [each if each.startswith(("jpeg", "top_k")) else f"{each} · fp16" for each in kernels]
            expect(page.locator("summary > :nth-child(2)")).to_have_text(rows)
