"""How the subcommands reach a server, and what they ask of it."""

import json
import os
import signal

from support import command

ADD = ["run", "add", "a=1,2", "b=10,20"]
TOKEN = "0123456789abcdef"


def test_mutual_tls(serve, keys):
    own = ["--tls-cert", keys / "server.pem", "--tls-key", keys / "server.key"]
    server = serve(*own, "--tls-client-ca", keys / "ca.pem")
    flags = ["--server", server.worker()["listen"], "--tls-ca", keys / "ca.pem"]
    mine = ["--client-cert", keys / "by-common.pem", "--client-key", keys / "by-common.key"]
    assert "11 22" in command(*ADD, *flags, *mine).stdout
    assert json.loads(command("status", *flags, *mine, "--json").stdout)["identity"] == "common"
    assert command("health", *flags).returncode == 3


def test_tokens(serve, tmp_path):
    (tmp_path / "tokens").write_text(f"alice {TOKEN}\n")
    (tmp_path / "token").write_text(f"{TOKEN}\n")
    server = serve("--tokens", tmp_path / "tokens", "--log-calls", "all")
    at = ["--server", server.worker()["listen"]]
    assert "UNAUTHENTICATED" in command(*ADD, *at).stderr
    assert command("health", *at).returncode == 0
    assert "alice" in command("status", *at, KERNELSERVE_TOKEN=TOKEN).stdout
    flags = ["--token-file", tmp_path / "token", "--request-id", "mine", "--priority", "high"]
    assert "11 22" in command(*ADD, *at, *flags, KERNELSERVE_TOKEN="x" * 16).stdout
    assert server.stop() == 0
    (call,) = (line for line in server.log() if line.get("request_id") == "mine")
    assert call["identity"] == "alice"


def test_a_profile_and_a_full_search(worker):
    call = ["run", "add", "a=1,2,3", "b=4,5,6", "--server", worker["listen"]]
    tuned = json.loads(command(*call, "--space", "full", "--profile", "--json").stdout)
    assert tuned["candidates_timed"] >= 3  # The server's kernel, and the plug-in's two variants.
    assert len(tuned["launches"]) == 1 and tuned["launches"][0]["us"] > 0
    again = command(*call, "--space", "full", "--profile").stdout
    assert "\nlaunch " in again and "tuned" not in again


def test_a_frozen_server_is_not_healthy(serve):
    worker = serve().worker()
    os.kill(worker["pid"], signal.SIGSTOP)
    done = command("health", "--server", worker["listen"], "--timeout", "0.5", "--json")
    assert done.returncode == 3 and json.loads(done.stdout)["error"]["code"] == "UNAVAILABLE"
