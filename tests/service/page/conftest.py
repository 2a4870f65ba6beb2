"""Headless Chromium, for tests of the page against real servers."""

import shutil

import pytest

from tests.service import scenes
from tests.service.page import planted
from tests.service.servers import PATIENCE, ServerThread

CHROMIUM_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-sync"]


@pytest.fixture(scope="package")
def playwright():
    return pytest.importorskip("playwright.sync_api")


@pytest.fixture(scope="package")
def expect(playwright):
    playwright.expect.set_options(timeout=PATIENCE * 1000)
    return playwright.expect


@pytest.fixture(scope="package")
def browser(playwright):
    chromium = shutil.which("chromium") or shutil.which("google-chrome")
    if not chromium:
        pytest.skip("needs chromium on the PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, args=CHROMIUM_FLAGS)


@pytest.fixture
def page(browser):
    """Fails the test on a script error, a breach of the content policy, or a request to another host."""
    context = browser.new_context(permissions=["clipboard-read", "clipboard-write"])
    page, complaints, urls = context.new_page(), [], []
    page.on("pageerror", complaints.append)
    page.on("console", lambda line: "Content Security Policy" in line.text and complaints.append(line.text))
    page.on("request", lambda request: urls.append(request.url))
    yield page
    context.close()
    assert not complaints
    assert all(url.startswith(("http://127.0.0.1:", "blob:http://127.0.0.1:")) for url in urls)


@pytest.fixture(scope="package")
def tasks(tmp_path_factory):
    """One server with a tiny model for each kind of answer. The first is the detector `boxes`."""
    folder = tmp_path_factory.mktemp("tasks")
    vectors = (scenes.save_vector(folder, task) for task in ("regression", "embedding"))
    others = (save(folder) for save in planted.MODELS)
    with ServerThread(
        scenes.save_detector(folder), scenes.save_segmenter(folder), *vectors, *others
    ) as server:
        yield server
