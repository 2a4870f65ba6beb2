"""The page and /docs behind HAProxy, which forwards nothing outside the prefix."""

import socket

import pytest

from tests.deploy.tools import background, free_ports
from tests.service.page.steps import pick, shown
from tests.service.servers import ServerThread, png, wait_until

pytestmark = pytest.mark.system

PREFIX = "/ml/vision"
PROXY = """
defaults
    mode http
    retries 0
    timeout connect 10s
    timeout client 60s
    timeout server 60s

listen convserve
    bind 127.0.0.1:{port}
    http-request deny unless {{ path_beg {prefix} }}
    {rule}
    server one 127.0.0.1:{backend}
"""
RULES = {"kept": "", "stripped": rf"http-request replace-path ^{PREFIX}(/.*) \1"}


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture(params=RULES.values(), ids=RULES)
def proxy(request, tmp_path):
    """The URL under which HAProxy offers the server, and a function that starts that server."""
    (port, backend), config = free_ports(2), tmp_path / "haproxy.cfg"
    config.write_text(PROXY.format(port=port, prefix=PREFIX, rule=request.param, backend=backend))
    with background("haproxy", "-db", "-f", config):
        wait_until(lambda: is_listening(port))
        yield (
            f"http://127.0.0.1:{port}{PREFIX}",
            lambda model: ServerThread(model, port=backend, root_path=PREFIX),
        )


def test_the_page_works_under_a_prefix_and_outlasts_its_server(page, expect, proxy, tiny, library):
    url, start = proxy
    with start(tiny):
        page.goto(url)
        pick(page, png(0))
        expect(page.locator("#classes li")).to_have_text(shown(*library.predict(png(0))))
        expect(page.locator("#measure")).to_have_text("Share of time")
        expect(page.locator("#photo")).to_be_visible()
        expect(page.locator("#curl")).to_contain_text(f"{url}/v1/models/tiny/predict")
    expect(page.get_by_role("alert")).to_contain_text("answered 503")
    pick(page, png(1))
    with start(tiny):
        expect(page.locator("#classes li")).to_have_text(shown(*library.predict(png(1))))
        expect(page.get_by_role("alert")).to_be_hidden()


def test_the_docs_make_a_call_under_a_prefix(page, expect, proxy, tiny):
    url, start = proxy
    with start(tiny):
        page.goto(url)
        page.get_by_role("link", name="API").click()
        route = page.locator(".opblock", has=page.locator('[data-path="/v1/models"]'))
        route.locator(".opblock-summary-control").click()
        route.get_by_role("button", name="Try it out").click()
        route.get_by_role("button", name="Execute").click()
        expect(route.locator(".request-url pre")).to_have_text(f"{url}/v1/models")
        expect(route.locator(".live-responses-table")).to_contain_text('"name": "tiny"')
