"""The Grafana dashboard's queries, asked of a real Prometheus that scrapes a real server under known traffic."""

import json
import math
import re
import time
from bisect import bisect_left
from contextlib import contextmanager, suppress
from statistics import mean
from types import SimpleNamespace

import httpx
import psutil
import pytest
import yaml

from convserve.service.shared.statistics import SECONDS
from tests.deploy.tools import background, free_ports
from tests.service.servers import PATIENCE, ROOT, ServerThread, png, wait_until

pytestmark = pytest.mark.deploy

DASHBOARD = json.loads((ROOT / "deploy/grafana-dashboard.json").read_text())
PANELS = {panel["title"]: panel for panel in DASHBOARD["panels"] if panel["type"] != "row"}
VARIABLES = {each["name"]: each for each in DASHBOARD["templating"]["list"] if each["type"] == "query"}
ALL = {name: variable["allValue"] for name, variable in VARIABLES.items()}


class Prometheus:
    def __init__(self, http):
        self._http = http

    def get(self, path, **params):
        reply = self._http.get(f"/api/v1/{path}", params=params).json()
        assert reply["status"] == "success", reply
        return reply["data"]

    def next_scrape(self):
        """Waits for a scrape that begins after now, and returns its time."""

        def newest():
            with suppress(httpx.ConnectError, json.JSONDecodeError):  # while it starts
                found = self.get("query", query='timestamp(convserve_live{job="convserve"})')["result"]
                return found and float(found[0]["value"][1])

        now = time.time()
        return wait_until(lambda: (when := newest()) and when > now and when)


@contextmanager
def scraping(folder, server):
    """It scrapes itself too, as a neighbour whose `process_*` metrics the dashboard must leave out."""
    (port,) = free_ports(1)
    jobs = [
        {"job_name": job, "static_configs": [{"targets": [f"127.0.0.1:{target}"], "labels": labels}]}
        for job, target, labels in [("convserve", server.port, {"namespace": "vision"}), ("other", port, {})]
    ]
    config = folder / "prometheus.yaml"
    config.write_text(yaml.dump({"global": {"scrape_interval": "500ms"}, "scrape_configs": jobs}))
    flags = f"--config.file={config}", f"--storage.tsdb.path={folder}/data"
    with (
        background("prometheus", *flags, f"--web.listen-address=127.0.0.1:{port}"),
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=PATIENCE, trust_env=False) as http,
    ):
        yield Prometheus(http)


def burst(server):
    """Five photos answered in batches of 1, 3 and 1, then a bad one and one refused. Returns the answers' timings."""
    gate = server.occupy()
    answers = [gate.first, *(server.predict_later(png()) for _ in range(3))]
    server.wait_for_rows(4)
    assert server.predict(png()).status_code == 503
    gate.open()
    replies = [*(answer.result() for answer in answers), server.predict(png())]
    assert server.predict(b"not a photo").status_code == 400
    return [reply.json() for reply in replies]


@pytest.fixture(scope="module")
def seen(tmp_path_factory, tiny):
    """Two bursts between two scrapes, at the second of which three requests wait behind a fourth."""
    with (
        ServerThread(tiny, max_queue=3) as server,
        scraping(tmp_path_factory.mktemp("prometheus"), server) as prometheus,
    ):
        quiet = prometheus.next_scrape()
        server.predict(png())
        prometheus.next_scrape()
        server.predict(png())
        healthy = prometheus.next_scrape()

        burst(server)  # a rate needs its series to be there at the start
        cpu, start = time.process_time(), prometheus.next_scrape()
        replies = burst(server) + burst(server)
        gate = server.occupy()
        for _ in range(3):
            server.predict_later(png())
        server.wait_for_queue(3)
        prometheus.next_scrape()
        end = prometheus.next_scrape()
        cpu = time.process_time() - cpu
        gate.open()

        def panel(title, start=start, end=end, **chosen):
            """The values by their legends, as Grafana would fill them in."""
            # Prometheus 3 leaves out a sample at the very start of a range.
            values = ALL | chosen | {"__rate_interval": f"{round((end - start) * 1000) + 1}ms"}
            shown = {}
            for target in PANELS[title]["targets"]:
                query = re.sub(r"\$(\w+)", lambda name: values[name[1]], target["expr"])
                legend = target["legendFormat"].replace("{{", "{").replace("}}", "}")
                for series in prometheus.get("query", query=query, time=f"{end:.3f}")["result"]:
                    assert legend.format_map(series["metric"]) not in shown
                    shown[legend.format_map(series["metric"])] = float(series["value"][1])
            return shown

        yield SimpleNamespace(
            panel=panel,
            prometheus=prometheus,
            replies=replies,
            seconds=end - start,
            cpu=cpu,
            instance=f"127.0.0.1:{server.port}",
            healthy={"start": quiet, "end": healthy},
        )


def timings(seen, stage):
    return sorted(reply["timing_ms"][stage] / 1000 for reply in seen.replies)


@pytest.mark.parametrize("title", PANELS)
def test_every_panel_has_numbers_and_follows_the_variables(seen, title):
    shown = seen.panel(title)
    assert len(shown) >= len(PANELS[title]["targets"])
    assert all(map(math.isfinite, shown.values()))
    assert seen.panel(title, namespace="vision", job="convserve", model="tiny") == shown
    assert seen.panel(title, namespace="elsewhere") == seen.panel(title, job="other") == {}
    assert not [legend for legend in seen.panel(title, model="absent") if "tiny" in legend]


def test_the_variables_list_what_is_there(seen):
    def choices(variable):
        selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        match = re.sub(r"\$(\w+)", lambda name: ALL[name[1]], selector)
        return seen.prometheus.get(f"label/{label}/values", **{"match[]": match})

    found = {name: choices(variable) for name, variable in VARIABLES.items()}
    assert found == {"namespace": ["vision"], "job": ["convserve"], "model": ["tiny"]}


@pytest.mark.parametrize(
    ("title", "counts"),
    [
        ("Images a second", {"tiny": 10}),
        ("Requests by status", {"tiny 200": 10, "tiny 400": 2, "tiny 503": 2}),
        (
            "Refused and dropped",
            {
                "tiny refused: queue": 2,
                "tiny refused: bytes": 0,
                "tiny dropped: deadline": 0,
                "tiny dropped: disconnect": 0,
            },
        ),
    ],
)
def test_the_rates_add_up_to_what_the_client_sent(seen, title, counts):
    totals = {legend: rate * seen.seconds for legend, rate in seen.panel(title).items()}
    assert totals == pytest.approx(counts, rel=0.002)  # the range is a millisecond longer than its samples'


def test_the_levels_are_those_of_the_last_scrape(seen):
    assert seen.panel("Replicas serving") == {"tiny": 1}
    assert seen.panel("Replicas faulted") == {"faulted": 0}
    assert seen.panel("Requests waiting") == {"tiny": 3}
    assert seen.panel("Bodies and replies in memory") == {"tiny": 4 * len(png())}
    assert seen.panel("Loads") == {"tiny success": 1}
    assert seen.panel("GPU memory") == {"tiny": 0}


def test_the_share_that_fails_counts_only_the_servers_failures_and_starts_at_zero(seen):
    assert seen.panel("Requests that fail") == pytest.approx({"failed": 2 / 14})
    assert seen.panel("Requests that fail", **seen.healthy) == {"failed": 0}


def test_the_means_are_those_of_the_replies(seen):
    batches = sum(1 / reply["batch_size"] for reply in seen.replies)
    assert seen.panel("Mean batch size") == pytest.approx({"tiny": 10 / batches})
    means = {f"tiny {stage}": mean(timings(seen, stage)) for stage in ("decode", "queue", "inference")}
    assert seen.panel("Mean time in each stage") == pytest.approx(means, abs=1e-6)


def test_the_percentiles_lie_in_the_right_buckets(seen):
    bounds = (0, *SECONDS)
    slowest = bisect_left(bounds, timings(seen, "queue")[-1])
    assert bounds[slowest - 1] <= seen.panel("Wait")["tiny p95"] <= bounds[slowest]
    median, *higher = (seen.panel("Latency")[f"tiny p{percent}"] for percent in (50, 95, 99))
    assert bounds[slowest - 1] <= higher[0] < higher[1]  # a request takes at least its wait
    assert 0 < median < higher[0]


def test_the_process_panels_show_the_server_and_not_its_neighbour(seen):
    assert seen.panel("Host memory") == pytest.approx(
        {seen.instance: psutil.Process().memory_info().rss}, rel=0.5
    )
    ((instance, cores),) = seen.panel("Cores in use").items()
    assert instance == seen.instance
    assert 0 < cores * seen.seconds <= seen.cpu + 0.02  # Linux counts user and system time in steps of 0.01 s
