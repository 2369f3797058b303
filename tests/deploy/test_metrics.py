"""The metrics port of a server process."""

import os
import re
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor, as_completed

import kernelserve
import numpy as np
import pytest
from rig import attempt, run, serve
from support import PROGRAM, ROOT, tool, wait_until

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
    for phase in ("queue", "upload", "kernel", "download"):
        assert metrics[f'phase_seconds_count{{op="gemm",phase="{phase}"}}'] == 3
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
    with serve(tmp_path, "--device", device, **variables) as server:
        metrics = server.metrics()
        assert server.stop() == 0
    assert metrics["device_healthy"] == 1
    assert {name: value for name, value in metrics.items() if name.startswith("gpu_")} == expected


def test_a_hung_driver_costs_one_scrape(tmp_path):
    hanging = serve(tmp_path, "--device", "cuda:0", STAND_IN_HANGS="1")
    with ThreadPoolExecutor() as pool, hanging as server:
        scrapes = [pool.submit(server.metrics) for _ in range(2)]
        metrics = next(as_completed(scrapes)).result()
        assert metrics["ready"] == 1 and "gpu_power_watts" not in metrics
        assert server.get("/readyz")[0] == 200


def test_a_new_worker_reports_the_restart(tmp_path):
    with serve(tmp_path, "--device", "cpu") as server:
        first = server.metrics()
        os.kill(server.pid, signal.SIGKILL)
        wait_until(lambda: server.metrics()["restarts_total"] == 1, server.process)
        wait_until(lambda: server.get("/readyz")[0] == 200, server.process)
        assert server.metrics()["start_time_seconds"] > first["start_time_seconds"]


def test_waiting_work_shows_in_requests_and_seconds(tmp_path):
    stop = threading.Event()

    def queue():
        metrics = server.metrics()
        return metrics["queued_requests"], metrics["queued_seconds"]

    def multiply():
        while not stop.is_set():
            client.run("gemm", {"a": x, "b": x}, keep=True)

    with (
        serve(tmp_path, "--device", "cpu", "--streams", "1") as server,
        kernelserve.connect(server.address) as client,
        ThreadPoolExecutor() as pool,
    ):
        assert queue() == (0, 0)
        x = client.zeros((1024, 1024))
        callers = [pool.submit(multiply) for _ in range(3)]
        try:
            wait_until(lambda: all(queue()))
        finally:
            stop.set()
        for caller in callers:
            caller.result()
        assert queue() == pytest.approx((0, 0), abs=1e-9)


def test_regions_and_refused_tokens_are_counted(tmp_path):
    token = "a-token-for-the-test"
    (tmp_path / "tokens").write_text(f"alice {token}\n")
    with serve(tmp_path, "--device=cpu", "--tokens", tmp_path / "tokens", socket=True) as server:
        attempt(PROGRAM, "status", "--server", server.address)
        assert any('status="UNAUTHENTICATED"' in series for series in server.metrics())
        assert server.metrics()["regions"] == 0
        with kernelserve.connect(server.local, token=token) as client:
            x = kernelserve.shared_array((1024, 1024))
            client.run("add", {"a": x, "b": x}, keep=True)
            assert server.metrics()["regions"] == 1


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
