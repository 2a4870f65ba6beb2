"""The alerts and the autoscaler's query, evaluated by Prometheus's own promtool."""

import re

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.deploy.charts import NAMESPACE, render
from tests.deploy.tools import run
from tests.service.servers import ROOT, ServerThread, png

pytestmark = pytest.mark.deploy

OURS = f'namespace="{NAMESPACE}",service="convserve",pod="a"'
READY = 'model_ready{model="m"}'
LIVE = "live{}"
ANSWERED = 'requests_total{model="m",route="predict",status="200"}'
TIMED_OUT = 'requests_total{model="m",route="infer",status="504"}'
UNREADY = 'requests_total{model="m",route="model_ready",status="503"}'
SHED = 'shed_total{model="m",reason="queue"}'
BRIEF, LONG, ANY = (f'queue_seconds_bucket{{model="m",le="{le}"}}' for le in ("0.25", "1.0", "+Inf"))
# A sample a minute, in promtool's notation.
RISING, ZERO = "0+600x20", "0x20"
HEALTHY = {
    READY: "1x20",
    LIVE: "1x20",
    TIMED_OUT: "0+1x20",
    SHED: "7x20",
    **dict.fromkeys([ANSWERED, UNREADY, BRIEF, LONG, ANY], RISING),
}


@pytest.fixture(scope="module")
def objects():
    return render(alerts={"enabled": True}, autoscaling={"enabled": True})


@pytest.fixture(scope="module")
def adapter():
    (rule,) = yaml.safe_load((ROOT / "deploy/prometheus-adapter.yaml").read_text())["rules"]["custom"]
    return rule


def assert_evaluates(folder, rules, series, query, samples):
    """That after twenty minutes of `series`, the query gives `samples`: values by their labels."""
    test = {
        "interval": "1m",
        "input_series": [
            {"series": f"convserve_{name.replace('{', '{' + OURS + ',')}", "values": values}
            for name, values in series.items()
        ],
        "promql_expr_test": [
            {
                "expr": query,
                "eval_time": "20m",
                "exp_samples": [{"labels": labels, "value": value} for labels, value in samples.items()],
            }
        ],
    }
    (folder / "rules.yaml").write_text(yaml.dump(rules))
    (folder / "test.yaml").write_text(yaml.dump({"rule_files": ["rules.yaml"], "tests": [test]}))
    run("promtool", "check", "rules", folder / "rules.yaml")
    run("promtool", "test", "rules", folder / "test.yaml")


@pytest.mark.parametrize(
    ("trouble", "alerts"),
    [
        ({}, []),
        ({READY: "1x9 stale"}, ["ConvserveDown"]),
        ({READY: ZERO}, ["ConvserveDown"]),
        ({LIVE: "1x9 0 1x9"}, ["ConvserveFaulted"]),
        ({TIMED_OUT: "0+12x20"}, ["ConvserveErrors"]),
        ({SHED: RISING}, ["ConvserveShedding"]),
        ({BRIEF: ZERO}, ["ConvserveSlowQueue"]),
    ],
)
def test_each_alert_fires_for_its_own_trouble_alone(tmp_path, objects, trouble, alerts):
    query = 'count by (alertname) (ALERTS{alertstate="firing"})'
    firing = {f'{{alertname="{alert}"}}': 1 for alert in alerts}
    assert_evaluates(tmp_path, objects["PrometheusRule"]["spec"], {**HEALTHY, **trouble}, query, firing)


@pytest.mark.parametrize(("seconds", "requests", "mean"), [("0+30x20", "0+120x20", 0.25), (ZERO, ZERO, 0)])
def test_the_autoscaler_reads_the_mean_wait(tmp_path, objects, adapter, seconds, requests, mean):
    (metric,) = objects["HorizontalPodAutoscaler"]["spec"]["metrics"]
    assert metric["pods"]["metric"]["name"] == adapter["name"]["as"]
    query = adapter["metricsQuery"].replace("<<.GroupBy>>", "pod").replace("<<.LabelMatchers>>", 'pod=~"a|b"')
    series = {"queue_seconds_sum{}": seconds, "queue_seconds_count{}": requests}
    assert_evaluates(tmp_path, {"groups": []}, series, query, {'{pod="a"}': mean})


def test_the_queries_name_only_what_the_server_exports(objects, adapter, tiny):
    with ServerThread(tiny) as server:
        server.predict(png())
        server.post("/v2/models/tiny/infer", json={})
        families = text_string_to_metric_families(server.get("/metrics").text)
    samples = [sample for family in families for sample in family.samples]
    exported = {sample.name: sample.labels.keys() for sample in samples}

    (group,) = objects["PrometheusRule"]["spec"]["groups"]
    queries = [adapter["seriesQuery"], adapter["metricsQuery"], *(rule["expr"] for rule in group["rules"])]
    for query in queries:
        names = set(re.findall(r"convserve_\w+", query))
        assert names
        assert names <= exported.keys()
    # The series that stand for the server's in the tests above have its labels.
    for series in HEALTHY:
        assert exported[f"convserve_{series.partition('{')[0]}"] == set(re.findall(r"(\w+)=", series))
    (routes,) = set(re.findall(r'route=~"(.*?)"', " ".join(queries)))
    assert set(routes.split("|")) == {
        sample.labels["route"] for sample in samples if "route" in sample.labels
    }
