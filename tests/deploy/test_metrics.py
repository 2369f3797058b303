"""The metrics port of a server process."""

import re
import socket
import time

import kernelserve
import numpy as np
import pytest
from rig import PROGRAM, ROOT, run, serve, tool

GIB = 1 << 30
MEMORY = {"gpu_memory_used_bytes": 30 * GIB, "gpu_memory_size_bytes": 80 * GIB}
SENSORS = {
    "gpu_utilization_ratio": 0.75,
    "gpu_power_watts": 350.5,
    "gpu_power_limit_watts": 700,
    "gpu_temperature_celsius": 61,
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serve(tmp_path_factory.mktemp("server"), "--device", "cuda:0") as started:
        yield started


@pytest.fixture(scope="module")
def products(server):
    a, b = np.ones((4, 8), np.float32), np.ones((8, 16), np.float32)
    with kernelserve.connect(server.address) as client:
        return [client.run("gemm", {"a": a, "b": b}) for _ in range(3)]


def test_steps_add_up_their_time_flops_and_bytes(server, products):
    metrics = server.metrics()
    labels = f'{{kernel="{products[0].kernel}",op="gemm"}}'
    assert metrics["steps_total" + labels] == 3
    assert metrics["step_flops_total" + labels] == 3 * 2 * 4 * 8 * 16
    assert metrics["step_bytes_total" + labels] == 3 * 4 * (4 * 8 + 8 * 16 + 4 * 16)
    seconds = sum(product.kernel_us for product in products) * 1e-6
    assert metrics["step_seconds_total" + labels] == pytest.approx(seconds)


def test_the_process_describes_itself(server):
    metrics = server.metrics()
    version = run(PROGRAM, "--version").split()[-1]
    assert metrics[f'build_info{{version="{version}"}}'] == 1
    [device] = (series for series in metrics if series.startswith("device_info"))
    assert device.endswith(r'device="cuda:0",name="Stand-in \"card\"",uuid="GPU-stand-in-0"}')
    assert 0 <= time.time() - metrics["start_time_seconds"] < 3600
    assert 1 << 20 < metrics["process_resident_bytes"] < 8 * GIB
    assert metrics["restarts_total"] == 0


@pytest.mark.parametrize(
    ("device", "variables", "expected"),
    [
        ("cuda:0", {}, MEMORY | SENSORS),
        ("cuda:1", {}, MEMORY),
        ("cuda:2", {}, {}),
        ("cuda:0", {"STAND_IN_NO_DRIVER": "1"}, {}),
        ("cpu", {}, {}),
    ],
)
def test_only_what_the_card_reports_is_exported(tmp_path, device, variables, expected):
    with serve(tmp_path, "--device", device, env=variables) as server:
        metrics = server.metrics()
    assert metrics["device_healthy"] == 1
    assert {name: value for name, value in metrics.items() if name.startswith("gpu_")} == expected
    assert server.process.returncode == 0


def test_nothing_else_is_served(server):
    assert server.get("/healthz?verbose") == (200, "ok\n")
    assert server.get("/healthz", "HEAD") == (200, "")
    assert server.get("/metrics", "DELETE")[0] == 405
    for path in ["/", "/ready", "/metrics/more"]:
        assert server.get(path) == (404, "this port serves /metrics, /healthz and /readyz\n")


def test_silent_and_garbled_connections_do_not_stop_probes(server):
    host, port = server.metrics_address.split(":")
    connections = [socket.create_connection((host, int(port))) for _ in range(10)]
    connections[0].sendall(b"\x16\x03\x01 not http\r\n\r\n")
    assert server.get("/healthz")[0] == 200
    for connection in connections:
        connection.close()


def test_promtool_accepts_the_names_and_the_format(server, products):
    run(tool("promtool"), "check", "metrics", input=server.get("/metrics")[1])


def test_the_manual_lists_exactly_what_is_exported(server, products):
    exported = re.findall(r"^# TYPE kernelserve_(\w+) (\w+)$", server.get("/metrics")[1], re.M)
    page = (ROOT / "docs/metrics.md").read_text()
    rows = re.findall(r"^\| (`.*`) \| (counter|gauge|histogram) \|", page, re.M)
    listed = [(name, kind) for names, kind in rows for name in re.findall(r"\w+", names)]
    assert sorted(listed) == sorted(exported)
