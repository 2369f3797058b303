"""What `serve` accepts and refuses, and what it logs."""

import json
import os
import re
import socket
import stat
import threading

import pytest
from grpc import StatusCode
from serving import TIMEOUT, Caller
from support import command, wait_until

TOKEN = "a-token-that-no-log-may-hold"
TRACE, SPAN = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"


@pytest.mark.parametrize(
    "host",
    ["0.0.0.0", "[::]", "127.evil.example", "127.0.0.1.example", "localhost.example", "0127.0.0.1"],
)
def test_beyond_loopback_needs_authentication(serve, host):
    # The device does not exist, so nothing could listen even if the check failed.
    server = serve("--listen", f"{host}:0", "--device", "none", KERNELSERVE_INSECURE="false")
    assert server.wait() == 2
    assert "--insecure" in server.logged("failed")


@pytest.mark.parametrize(
    "flags",
    [
        ["--listen", "127.9.9.9:0"],
        ["--listen", "[::1]:0"],
        ["--listen", "localhost:0"],
        ["--listen", "0.0.0.0:0", "--insecure"],
        ["--listen", "0.0.0.0:0", "--tokens", "tokens"],
    ],
)
def test_these_pass_that_check(serve, flags):
    server = serve(*flags, "--device", "none")
    assert server.wait() == 2
    assert "unknown device" in server.logged("failed")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--listen", "off"], "--socket"),
        (["--listen", ""], "--listen"),
        (["--listen", "50051"], "HOST:PORT"),
        (["--listen", ":50051"], "HOST:PORT"),
        (["--listen", "localhost:"], "HOST:PORT"),
        (["--listen", "localhost:65536"], "HOST:PORT"),
        (["--metrics-listen", "a b:1"], "--metrics-listen: 'a b:1'"),
        (["--streams", "0"], "--streams is 0"),
        (["--host-bytes", "1MiB"], "--host-bytes is 1048576"),
        (["--max-connections", "0"], "--max-connections is 0"),
        (["--device-bytes", "1024TiB"], "that cpu has"),
        (["--listen", "127.0.0.1:65535", "--device", "cpu,cpu"], "too few"),
        (["--socket-mode", "rw"], "--socket-mode: 'rw'"),
        (["--log-calls", "some"], "none, errors, all"),
        (["--max-restarts", "-1"], "--max-restarts is -1"),
        (["--streams", "2", "--streams", "3"], "--streams"),
    ],
)
def test_a_bad_flag_is_named(serve, flags, cause):
    server = serve(*flags)
    assert server.wait() == 2
    assert cause in server.log_file.read_text()


def test_connections_beyond_the_limit_are_closed_until_there_is_room(fake):
    server = fake("--max-connections", "2")
    worker = server.worker()
    caller = Caller(worker)
    assert caller.works()
    host, port = worker["listen"].split(":")
    with socket.create_connection((host, int(port))):
        with socket.create_connection((host, int(port)), TIMEOUT) as third:
            assert third.recv(1) == b""
        assert "--max-connections" in server.logged("warning")
        assert caller.works()
    wait_until(lambda: Caller(worker).iota().code() == StatusCode.OK)


def test_a_name_is_served_on_one_port(fake):
    assert Caller(fake("--listen", "localhost:0").worker()).works()


def test_the_host_budget_covers_messages_that_are_still_arriving(fake):
    caller = Caller(fake(KERNELSERVE_HOST_BYTES="96MiB").worker())
    limits = caller.start("ServerInfo", {}).result()[0].limits
    assert (limits.host_bytes, limits.message_bytes) == (64 << 20, 8 << 20)


def test_every_flag_has_a_variable_of_its_own():
    flags = set(re.findall(r"^  --([a-z-]+)", command("serve", "--help").stdout, re.MULTILINE))
    variables = {flag.upper().replace("-", "_") for flag in flags}
    clients = {"SERVER", "TIMEOUT", "TOKEN", "TOKEN_FILE", "TLS_CA", "CLIENT_CERT", "CLIENT_KEY"}
    assert "TLS_CERT" in variables and not variables & clients
    # Kubernetes sets these for every service whose name starts with kernelserve.
    assert not [name for name in variables if re.search(r"(^|_)(PORT|SERVICE)(_|$)", name)]
    refused = command("serve", "--device", "none", KERNELSERVE_INSECURE="maybe")
    assert "KERNELSERVE_INSECURE: 'maybe'" in refused.stderr


def test_the_socket_alone(fake, tmp_path):
    path = tmp_path / 'a "socket"'
    flags = ["--listen", "off", "--socket", path, "--socket-mode", "0660"]
    server = fake(*flags, KERNELSERVE_PORT="tcp://10.0.0.1:50051")
    assert (server.worker()["listen"], server.worker()["socket"]) == ("", str(path))
    assert stat.S_IMODE(path.stat().st_mode) == 0o660
    assert command("health", "--server", f"unix:{path}").returncode == 0
    assert server.stop() == 0
    for subcommand in ("health", "status"):
        assert command(subcommand, "--server", f"unix:{path}").returncode == 3


def test_a_call_is_logged_with_its_ids_and_without_its_token(fake, tmp_path):
    (tmp_path / "tokens").write_text(f"alice {TOKEN}\n")
    server = fake("--tokens", tmp_path / "tokens", "--log-calls", "all")
    caller = Caller(server.worker())
    odd = 'a"b\\\n\x00\u2028é'
    request = {"id": odd, "steps": [{"op": "iota"}]}
    traced = [("authorization", f"Bearer {TOKEN}"), ("traceparent", f"00-{TRACE}-{SPAN}-01")]
    assert caller.start("Run", request, traced).code() == StatusCode.OK
    wrong = [("authorization", f"Bearer {TOKEN}!")]
    assert caller.start("Run", request, wrong).code() == StatusCode.UNAUTHENTICATED
    assert server.stop() == 0

    calls = {line["code"]: line for line in server.log("call")}
    expected = {"rpc": "Run", "op": "iota", "identity": "alice", "request_id": odd}
    assert calls["OK"].items() >= (expected | {"trace_id": TRACE, "span_id": SPAN}).items()
    assert calls["UNAUTHENTICATED"]["level"] == "warning"
    assert TOKEN not in server.log_file.read_text()


def test_asking_whether_a_tensor_exists_logs_no_error(fake):
    server = fake()
    caller = Caller(server.worker())
    for method in ("ListTensors", "ReleaseTensors"):
        assert caller.start(method, {"handles": ["absent"]}).code() == StatusCode.NOT_FOUND
    assert server.stop() == 0
    assert [line["rpc"] for line in server.log("call")] == ["ReleaseTensors"]


@pytest.mark.parametrize("form", ["text", "json"])
def test_a_callers_text_stays_on_its_line(fake, form):
    server = fake("--log-format", form)
    caller = Caller(server.worker())
    assert caller.works()
    forged = "\nkernelserve: forged\x1b[2J" + "\U0001f600" * 50
    assert caller.start("Run", {"id": forged, "steps": [{"op": forged * 99}]}).exception()
    assert server.stop() == 0
    lines = server.log_file.read_bytes().splitlines()
    assert all(re.fullmatch(rb"[ -~]{1,4095}", line) for line in lines)
    (call,) = (line for line in lines if b"Run" in line)  # Only the error is logged.
    assert b"INVALID_ARGUMENT" in call and b"forged" in call


def test_an_unread_log_holds_up_no_call_and_counts_its_drops(fake):
    reader, writer = os.pipe()
    server = fake("--log-calls", "all", stderr=writer)
    os.close(writer)
    caller = Caller(server.worker())
    request, calls = {"id": "\x01" * 128, "steps": [{"op": "iota"}]}, 1500
    for _ in range(calls // 50):
        batch = [caller.start("Run", request) for _ in range(50)]
        assert {call.code() for call in batch} == {StatusCode.OK}

    lines = []
    with open(reader) as log:
        thread = threading.Thread(target=lambda: [lines.append(json.loads(line)) for line in log])
        thread.start()
        try:
            wait_until(lambda: any(line["event"] == "log_dropped" for line in lines))
        finally:
            server.stop()
            thread.join()
    dropped = sum(line["lines"] for line in lines if line["event"] == "log_dropped")
    assert dropped + sum(line["event"] == "call" for line in lines) == calls
