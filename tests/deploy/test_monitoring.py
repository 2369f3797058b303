"""The dashboard, the alerts and the autoscaler's query, on a real Prometheus and a busy server."""

import json
import math
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlencode

import kernelserve
import numpy as np
import pytest
import yaml
from rig import DEPLOY, background, run, serve
from support import ROOT, fetch, free_address, tool, wait_until

DASHBOARD = json.loads((DEPLOY / "grafana/dashboard.json").read_text())
PANELS = [panel for panel in DASHBOARD["panels"] if panel["type"] != "row"]
ALERTS = yaml.safe_load((DEPLOY / "prometheus/alerts.yaml").read_text())["groups"][0]["rules"]
GRAFANA = {"$job": "kernelserve", "$instance": ".+", "$__rate_interval": "5m", "$__range": "1h"}


def load(address, stop):
    x = np.ones((32, 32), np.float32)
    with kernelserve.connect(address) as client:
        weights = client.put(x)
        step = kernelserve.Step("gemm", {"a": kernelserve.Input("x"), "b": weights})
        program = client.program([step], batch_axis=0)
        while not stop.wait(0.05):
            program(x=x)
            client.run("gemm", {"a": x, "b": weights})
            with pytest.raises(kernelserve.Error):
                client.run("gemm", {"a": x[:, :3], "b": weights})


class Prometheus:
    def __init__(self, address):
        self.address = address

    def get(self, path, **parameters):
        status, body = fetch(self.address, f"/api/v1/{path}?{urlencode(parameters)}")
        assert status == 200, body
        return json.loads(body)["data"]

    def values(self, query, replacements=GRAFANA):
        for old, new in replacements.items():
            query = query.replace(old, new)
        return [float(series["value"][1]) for series in self.get("query", query=query)["result"]]


def write_config(folder, busy, idle):
    """The shipped file, with these targets in place of its own, labelled as Kubernetes would."""
    config = yaml.safe_load((DEPLOY / "prometheus/prometheus.yaml").read_text())
    config["global"] = {"scrape_interval": "1s"}
    config["rule_files"] = [str(DEPLOY / "prometheus" / name) for name in config["rule_files"]]
    [job] = config["scrape_configs"]
    job["static_configs"] = [
        {"targets": [server.metrics_address], "labels": {"namespace": "test", "pod": pod}}
        for pod, server in {"busy": busy, "idle": idle}.items()
    ]
    (folder / "prometheus.yaml").write_text(yaml.safe_dump(config))
    return folder / "prometheus.yaml"


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory):
    program, folder, api = tool("prometheus"), tmp_path_factory.mktemp, Prometheus(free_address())
    with (
        serve(folder("busy"), "--device", "cuda:0") as busy,
        serve(folder("idle"), "--device", "cpu") as idle,
        background(
            program,
            f"--config.file={write_config(folder('config'), busy, idle)}",
            f"--storage.tsdb.path={folder('data')}",
            f"--web.listen-address={api.address}",
        ) as process,
        ThreadPoolExecutor() as pool,
    ):
        wait_until(lambda: fetch(api.address, "/-/ready")[0] == 200, process)
        stop = threading.Event()
        loading = pool.submit(load, busy.address, stop)
        # All three kinds of run have grown over a few scrapes, and both servers have been seen.
        seen = 'count(changes(kernelserve_requests_total{rpc="Run"}[5m]) > 2) + sum(up) == 5'
        try:
            wait_until(lambda: loading.done() or api.values(seen), process)
        finally:
            stop.set()
        loading.result()
        yield api


@pytest.mark.parametrize("panel", PANELS, ids=lambda panel: panel["title"])
def test_every_query_of_the_panel_returns_numbers(prometheus, panel):
    assert panel["targets"]
    for target in panel["targets"]:
        assert any(map(math.isfinite, prometheus.values(target["expr"]))), target["expr"]


def test_the_dashboards_variables_have_values(prometheus):
    for variable in DASHBOARD["templating"]["list"][1:]:
        selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        selector = selector.replace("$job", GRAFANA["$job"])
        assert prometheus.get(f"label/{label}/values", **{"match[]": selector})


def test_no_two_panels_overlap():
    cells = [
        (box["x"] + x, box["y"] + y)
        for box in (panel["gridPos"] for panel in DASHBOARD["panels"])
        for x in range(box["w"])
        for y in range(box["h"])
    ]
    assert len(cells) == len(set(cells))


def test_the_alerts_load_and_read_metrics_that_exist(prometheus):
    [group] = prometheus.get("rules")["groups"]
    assert [rule["name"] for rule in group["rules"]] == [rule["alert"] for rule in ALERTS]
    for rule in ALERTS:
        selectors = re.findall(r"\w+\{.*?\}", rule["expr"])
        assert selectors
        for selector in selectors:
            # The load causes none of the statuses that alerts look for.
            assert prometheus.values(re.sub(r'status="\w+"', 'status="OK"', selector)), selector


def test_the_alerts_pass_their_unit_tests():
    run(tool("promtool"), "test", "rules", DEPLOY / "prometheus/alerts_test.yaml")


@pytest.mark.parametrize("alert", [rule["alert"] for rule in ALERTS])
def test_the_alert_has_a_unit_test_and_advice(alert):
    assert f"- alertname: {alert}\n" in (DEPLOY / "prometheus/alerts_test.yaml").read_text()
    assert f"| `{alert}` |" in (ROOT / "docs/operations.md").read_text()


def test_the_autoscaler_gets_a_queue_time_from_busy_and_idle_pods(prometheus):
    adapter = yaml.safe_load((DEPLOY / "helm/prometheus-adapter.yaml").read_text())
    [rule] = adapter["rules"]["custom"]

    def queue_time(pod):
        matchers = {"<<.GroupBy>>": "pod", "<<.LabelMatchers>>": f'namespace="test",pod="{pod}"'}
        [seconds] = prometheus.values(rule["metricsQuery"], matchers)
        return seconds

    assert len(prometheus.values(rule["seriesQuery"])) == 2
    assert 0 < queue_time("busy") < 200
    assert queue_time("idle") == 0
