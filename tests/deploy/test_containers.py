"""The Dockerfile and the Compose files, without a Docker engine."""

import json
import re
import shlex
from pathlib import Path

import pytest
import yaml
from rig import DEPLOY, attempt, check_variables, run, serve
from support import PROGRAM, ROOT, tool, wait_until

TARGETS = ["cpu", "cuda", "rocm"]


def stage(target):
    """The instructions of a Dockerfile's stage, as pairs."""
    text = (ROOT / "Dockerfile").read_text()
    body = re.search(rf"^FROM \S+ AS {target}\n(.*?)(^FROM|\Z)", text, re.M | re.S)[1]
    return re.findall(r"^([A-Z]+) (.*)$", body, re.M)


def image_variables(target):
    words = (word for verb, rest in stage(target) if verb == "ENV" for word in shlex.split(rest))
    return dict(word.split("=", 1) for word in words)


@pytest.fixture(scope="module", params=TARGETS)
def compose(request, tmp_path_factory):
    files = [ROOT / "compose.yaml", *DEPLOY.glob(f"compose/{request.param}.yaml")]
    flags = [f"--file={file}" for file in files]
    variables = {"RENDER_GID": "109", "HOME": str(tmp_path_factory.mktemp("home"))}
    config = run(tool("docker-compose"), *flags, "config", "--format=json", env=variables)
    services = json.loads(config)["services"]
    assert services["server"]["build"]["target"] == request.param
    return services


@pytest.mark.parametrize("target", TARGETS)
def test_the_targets_differ_only_in_their_device(target):
    assert stage(target)[0][0] == "ENV"
    assert stage(target)[2:] == stage("cpu")[2:]
    assert ("USER", "10001:10001") in stage(target)
    assert "KERNELSERVE_INSECURE" not in image_variables(target)


def test_the_server_starts_and_is_healthy_with_the_containers_settings(compose, tmp_path):
    target = compose["server"]["build"]["target"]
    assert dict(stage(target))["CMD"] == '["serve"]'
    variables = image_variables(target) | compose["server"]["environment"]
    check_variables(variables)
    with serve(tmp_path, **variables) as server:
        listening = {"KERNELSERVE_METRICS_LISTEN": server.metrics_address}
        run(DEPLOY / "image/ready.sh", env=listening)


def test_compose_serves_the_models_that_it_mounts(tmp_path):
    files = [f"--file={ROOT / name}" for name in ("compose.yaml", "deploy/compose/models.yaml")]
    variables = {"MODELS": "./tests/e2e/models", "HOME": str(tmp_path)}
    config = run(tool("docker-compose"), *files, "config", "--format=json", env=variables)
    service = json.loads(config)["services"]["server"]
    [volume], given = service["volumes"], image_variables("cpu") | service["environment"]
    check_variables(given)
    assert volume["read_only"] and volume["target"] == given["KERNELSERVE_MODELS"]
    with serve(tmp_path, **given | {"KERNELSERVE_MODELS": volume["source"]}) as server:
        assert "version1" in run(PROGRAM, "models", "--server", server.address)


def test_the_health_check_fails_once_the_server_drains(tmp_path):
    with serve(tmp_path, "--device", "cpu", "--drain-seconds", "600") as server:
        listening = {"KERNELSERVE_METRICS_LISTEN": server.metrics_address}
        server.process.terminate()
        wait_until(lambda: server.get("/readyz")[0] == 503)
        checked = attempt(DEPLOY / "image/ready.sh", env=listening)
        assert (checked.returncode, checked.stdout) == (1, "/readyz: 503\n")
        assert server.get("/healthz")[0] == 200
        assert server.metrics()["ready"] == 0


def test_without_a_metrics_port_the_health_check_asks_grpc(tmp_path):
    with serve(tmp_path, "--device", "cpu") as server:
        variables = {"KERNELSERVE_METRICS_LISTEN": "off", "KERNELSERVE_SERVER": server.address}
        run(DEPLOY / "image/ready.sh", env=variables | {"PATH": f"{PROGRAM.parent}:/usr/bin:/bin"})


def test_compose_publishes_on_loopback_alone_and_mounts_what_exists(compose):
    for service in compose.values():
        assert {port["host_ip"] for port in service["ports"]} == {"127.0.0.1"}
        for volume in service.get("volumes", []):
            if volume["type"] == "bind":
                assert volume["read_only"] and Path(volume["source"]).exists()


def test_the_services_find_each_other(compose):
    def read(name):
        return yaml.safe_load((DEPLOY / name).read_text())

    metrics_port = image_variables("cpu")["KERNELSERVE_METRICS_LISTEN"].split(":")[1]
    [job] = read("prometheus/prometheus.yaml")["scrape_configs"]
    assert job["static_configs"] == [{"targets": [f"server:{metrics_port}"]}]
    [source] = read("grafana/datasources.yaml")["datasources"]
    assert source["url"] == f"http://prometheus:{compose['prometheus']['ports'][0]['target']}"
    [provider] = read("grafana/dashboards.yaml")["providers"]
    home = compose["grafana"]["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"]
    assert home in [volume["target"] for volume in compose["grafana"]["volumes"]]
    assert str(Path(home).parent) == provider["options"]["path"]
