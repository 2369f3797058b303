"""Faults, crashes and signals, on real processes."""

import os
import signal
import socket
import subprocess
import threading
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from grpc import StatusCode
from serving import FAKE, LIBRARIES, PROBE, Caller
from support import Server, command, fetch, free_address, is_gone, wait_until

CRASH = {"op": "add", "kernel": "crash", "inputs": {name: {"handle": "w"} for name in "ab"}}


def where(worker):
    return worker["listen"], worker["metrics"], worker["socket"]


def crash(server):
    os.kill(server.worker()["pid"], signal.SIGKILL)


def add(worker, *flags):
    return command("run", "add", "a=1,2", "b=10,20", "--server", worker["listen"], *flags)


def test_a_fault_fails_its_call_and_a_fresh_worker_takes_the_same_ports(fake):
    server = fake()
    first = server.worker()
    failed = Caller(first).iota(77, fail="device_fault")
    assert failed.code() == StatusCode.INTERNAL
    assert "illegal memory access" in failed.details()

    second = server.worker(restarts=1)
    assert where(second) == where(first)
    assert is_gone(first["pid"]) and not is_gone(second["pid"])
    assert Caller(second).works()
    assert "iota" in server.logged("fault") and "n=77" in server.logged("fault")
    assert "\nkernelserve_restarts_total 1" in fetch(second["metrics"], "/metrics")[1]
    assert fetch(second["metrics"], "/readyz")[0] == 200
    assert server.stop() == 0
    assert is_gone(second["pid"]) and not server.ready_file.exists()


def test_auto_is_settled_by_the_first_worker(fake):
    server = fake("--device", "auto")
    crash(server)
    assert server.worker(restarts=1)["device"] == "cpu"


def test_the_watchdog_ends_a_hang_and_the_calls_behind_it(fake):
    server = fake("--streams", "1", "--watchdog-seconds", "2")
    caller = Caller(server.worker())
    hung = caller.iota(78, hold=True)
    wait_until(lambda: hung.done() or caller.usage().running_requests)
    queued = caller.iota()
    assert (hung.code(), queued.code()) == (StatusCode.INTERNAL, StatusCode.UNAVAILABLE)
    assert Caller(server.worker(restarts=1)).works()
    assert "n=78" in server.logged("fault")


def test_a_stopped_worker_is_replaced_and_a_briefly_paused_one_is_not(fake):
    server = fake("--device", "cpu,cpu", "--watchdog-seconds", "2")
    paused, stopped = server.workers()
    os.kill(paused["pid"], signal.SIGSTOP)
    os.kill(stopped["pid"], signal.SIGSTOP)
    os.kill(paused["pid"], signal.SIGCONT)
    assert Caller(server.worker(1, restarts=1)).works()
    assert "has been stopped" in server.logged("fault")
    assert is_gone(stopped["pid"]) and server.worker(0) == paused


def test_a_crash_keeps_its_last_words_and_the_socket_and_preloads_return(serve, tmp_path):
    np.savez(tmp_path / "weights.npz", w=np.float32([5, 6]))
    path = tmp_path / "socket"
    server = serve("--plugin", PROBE, "--preload", tmp_path / "weights.npz", "--socket", path)
    first = server.worker()
    # Clients would retry UNAVAILABLE, and so crash every replica.
    failed = Caller(first).start("Run", {"steps": [CRASH]})
    assert failed.code() == StatusCode.INTERNAL and "signal 6" in failed.details()
    assert "add a=f32[2] b=f32[2]" in server.logged("fault")
    second = server.worker(restarts=1)
    assert where(second) == where(first)
    assert "signal 6" in server.logged("restart")
    assert 'last \x1b[31m\ufffd "words"' in server.logged("stderr")
    assert "6 8" in command("run", "add", "a=@w", "b=1,2", "--server", f"unix:{path}").stdout


def test_a_crash_loop_ends_in_a_failure(fake):
    server = fake("--max-restarts", "2")
    for restarts in range(3):
        failed = Caller(server.worker(restarts=restarts)).iota(fail="device_fault")
        assert failed.code() == StatusCode.INTERNAL
    assert server.wait() == 1
    assert len(server.log("restart")) == 2
    assert "after 2 restarts" in server.logged("crash_loop")


def test_a_worker_that_can_no_longer_start_is_a_crash_loop_too(fake, tmp_path):
    np.savez(tmp_path / "weights.npz", w=np.int32([5]))
    server = fake("--max-restarts", "2", "--preload", tmp_path / "weights.npz")
    server.worker()
    (tmp_path / "weights.npz").unlink()
    crash(server)
    assert server.wait() == 1
    assert server.logged("failed").count("weights.npz") == 2


def free_ports(count):
    for _ in range(100):
        first = int(free_address().rpartition(":")[2])
        with suppress(OSError, OverflowError):
            for port in range(first, first + count):
                socket.create_server(("127.0.0.1", port)).close()
            return [f"127.0.0.1:{port}" for port in range(first, first + count)]
    raise AssertionError("no free ports")


def test_a_fault_on_one_device_leaves_the_other_serving(fake, tmp_path):
    ports, path = free_ports(4), tmp_path / "socket"
    flags = ["--listen", ports[0], "--metrics-listen", ports[2], "--socket", path]
    server = fake("--device", "all", "--max-restarts", "1", *flags)
    one, other = server.workers()
    assert (one["device"], *where(one)) == ("cuda:0", ports[0], ports[2], f"{path}.0")
    assert (other["device"], *where(other)) == ("cuda:1", ports[1], ports[3], f"{path}.1")

    for restarts in range(2):
        failed = Caller(server.worker(0, restarts)).iota(fail="device_fault")
        assert failed.code() == StatusCode.INTERNAL
        assert Caller(other).works()
    assert "cuda:0" in server.logged("crash_loop")
    assert {line["device"] for line in server.log("fault")} == {"cuda:0"}
    assert server.worker(1) == other and Caller(other).works()
    assert server.stop() == 1


def test_two_real_devices_get_ports_of_their_own(serve):
    server = serve("--device", "cpu,cpu")
    workers = server.workers()
    assert len({worker["listen"] for worker in workers}) == 2
    assert all("11 22" in add(worker).stdout for worker in workers)
    os.killpg(server.process.pid, signal.SIGINT)  # As Ctrl-C does.
    assert server.wait() == 0
    assert not server.log("restart")


@pytest.mark.parametrize(
    ("device", "status", "cause"),
    [("gpu", 2, "unknown device 'gpu'"), ("cpu,cuda:99", 1, "cuda"), ("cpu,", 2, "--device")],
)
def test_an_error_at_the_first_start_ends_everything(serve, device, status, cause):
    server = serve("--device", device)
    assert server.wait() == status
    assert cause in server.logged("failed")
    assert not server.log("restart") and not server.ready_file.exists()
    assert all(is_gone(line["pid"]) for line in server.log())


@pytest.mark.parametrize(
    ("flag", "port"), [("--listen", "listen"), ("--metrics-listen", "metrics")]
)
def test_a_second_server_leaves_the_first_its_port_and_ready_file(fake, flag, port):
    first = fake()
    worker = first.worker()
    second = fake(flag, worker[port], "--ready-file", first.ready_file)
    assert second.wait() == 1
    assert worker[port] in second.logged("failed") and not second.log("restart")
    assert first.worker() == worker and Caller(worker).works()


def test_sigterm_under_load_answers_every_call(fake):
    server = fake("--device", "cpu,cpu")
    answered, ends = [], []

    def load(caller):
        while (call := caller.iota(1000)).code() == StatusCode.OK:
            answered.append(bytes(call.result()[1][0]))
        ends.append(call.code())

    threads = [threading.Thread(target=load, args=[Caller(w)]) for w in 2 * server.workers()]
    for thread in threads:
        thread.start()
    wait_until(lambda: len(answered) > 50)
    assert server.stop() == 0
    for thread in threads:
        thread.join()
    assert set(answered) == {np.arange(1000, dtype=np.int32).tobytes()}
    # gRPC cancels a call that arrives as the listener closes, before the server has seen it.
    assert len(ends) == 4 and set(ends) <= {StatusCode.UNAVAILABLE, StatusCode.CANCELLED}


def test_while_it_drains_it_is_not_ready_but_serves(fake):
    server = fake("--drain-seconds", "600")
    worker = server.worker()
    server.process.terminate()
    wait_until(lambda: fetch(worker["metrics"], "/readyz")[0] == 503)
    assert command("health", "--server", worker["listen"]).returncode == 3
    assert fetch(worker["metrics"], "/healthz")[0] == 200
    assert Caller(worker).works()
    # A fault cuts the wait short, and brings no new worker.
    assert Caller(worker).iota(fail="device_fault").code() == StatusCode.INTERNAL
    assert server.wait() == 1 and not server.log("restart")


def test_a_crash_while_accepted_calls_finish_fails_its_call(serve, tmp_path):
    hold, weights = tmp_path / "hold", tmp_path / "weights.npz"
    hold.touch()
    np.savez(weights, w=np.float32([5, 6]))
    flags = ["--plugin", PROBE, "--preload", weights, "--shutdown-seconds", "600"]
    server = serve(*flags, PROBE_HOLD=str(hold))
    worker = server.worker()
    caller = Caller(worker)
    failed = caller.start("Run", {"steps": [CRASH]})
    wait_until(lambda: caller.usage().running_requests)
    server.process.terminate()
    wait_until(lambda: caller.start("Run", {}).code() == StatusCode.UNAVAILABLE)
    hold.unlink()
    assert failed.code() == StatusCode.INTERNAL and "signal 6" in failed.details()
    assert "add a=f32[2] b=f32[2]" in server.logged("fault")
    assert server.wait() == 1 and not server.log("restart")


def test_sigterm_is_bounded_on_a_busy_device_and_on_a_frozen_worker(fake):
    server = fake("--device", "cpu,cpu", "--shutdown-seconds", "0", "--watchdog-seconds", "0")
    busy, frozen = server.workers()
    caller = Caller(busy)
    hung = caller.iota(hold=True)
    wait_until(lambda: caller.usage().running_requests)
    os.kill(frozen["pid"], signal.SIGSTOP)
    assert server.stop() == 1
    assert hung.code() == StatusCode.UNAVAILABLE
    assert "does not stop" in server.logged("failed")
    wait_until(lambda: is_gone(busy["pid"]) and is_gone(frozen["pid"]))


def test_workers_die_with_the_supervisor(fake):
    server = fake("--device", "cpu,cpu")
    workers = server.workers()
    server.process.kill()
    wait_until(lambda: all(is_gone(worker["pid"]) for worker in workers))


def test_it_works_as_process_one(serve):
    launcher = ["unshare", "--user", "--map-root-user", "--pid", "--fork", "--kill-child"]
    if subprocess.run([*launcher, "true"], capture_output=True).returncode != 0:
        pytest.skip("this system allows no process namespace")
    server = serve(program=[*launcher, FAKE])
    assert Caller(server.worker()).iota(fail="device_fault").code() == StatusCode.INTERNAL
    assert Caller(server.worker(restarts=1)).works()
    assert server.log("restart")[0]["pid"] == 1
    parent = f"PPid:\t{server.process.pid}\n"
    for status in Path("/proc").glob("[0-9]*/status"):
        with suppress(OSError):
            if parent in status.read_text():
                os.kill(int(status.parent.name), signal.SIGTERM)
    assert server.wait() == 0


@pytest.mark.parametrize("kernel", ["illegal", "endless"])
def test_a_real_gpu_serves_again(serve, kernel):
    plugin = LIBRARIES / "libfault_plugin.so"
    if not plugin.exists():
        pytest.skip("this build has no CUDA")
    server = serve("--device", "auto", "--plugin", plugin, "--watchdog-seconds", "2")
    first = server.worker()
    if " with cuda:" not in server.logged("serving"):
        pytest.skip("there is no GPU")
    assert "INTERNAL" in add(first, "--kernel", kernel).stderr
    failed = time.monotonic()
    second = server.worker(restarts=1)
    print(f"{kernel}: serving again {time.monotonic() - failed:.2f} s after the error")
    assert "add a=f32[2] b=f32[2]" in server.logged("fault")
    assert "11 22" in add(second).stdout


def test_a_real_gpu_reports_its_sensors(tmp_path):
    with Server(tmp_path, "--device", "auto") as server:
        if not server.worker()["device"].startswith("cuda"):
            pytest.skip("there is no GPU")
        gpu = {name[4:]: value for name, value in server.metrics().items() if name[:4] == "gpu_"}
    print(gpu)
    assert 0 < gpu["memory_used_bytes"] < gpu["memory_size_bytes"]
    assert 0 < gpu["power_watts"] < 2 * gpu["power_limit_watts"]
    assert 0 < gpu["temperature_celsius"] < 120 and 0 <= gpu["utilization_ratio"] <= 1
