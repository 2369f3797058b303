"""The programs that these tests run, all on loopback."""

import http.client
import json
import os
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import pytest

ROOT = Path(__file__).resolve().parents[2]
DEPLOY = ROOT / "deploy"
PROGRAM = Path(os.environ.get("KERNELSERVE_PROGRAM", ROOT / "build/bin/kernelserve"))
STAND_INS = PROGRAM.parents[1] / "tests/deploy/stand_ins"


def tool(name):
    found = shutil.which(name, path=f"{ROOT}/.tools/bin{os.pathsep}{os.environ['PATH']}")
    if found is None:
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up(f"there is no {name}; `scripts/setup.sh deploy` installs it")
    return found


def environment(**variables):
    """Holds none of the user's settings for kernelserve, proxies or clusters."""
    kept = ("PATH", "LD_LIBRARY_PATH", "ASAN_OPTIONS", "TSAN_OPTIONS", "UBSAN_OPTIONS")
    return {name: os.environ[name] for name in kept if name in os.environ} | variables


def attempt(*command, env=None, **options):
    options |= {"capture_output": True, "text": True, "timeout": 240}
    return subprocess.run(command, env=environment(**env or {}), **options)


def run(*command, **options):
    done = attempt(*command, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@contextmanager
def background(*command, env=None, **options):
    with subprocess.Popen(command, env=environment(**env or {}), **options) as process:
        try:
            yield process
        finally:
            process.terminate()
            try:
                process.wait(60)
            finally:
                process.kill()


def wait_until(condition, process=None):
    """Returns the condition's first true value. A refused connection counts as false."""
    end = time.monotonic() + 200
    while True:
        try:
            if value := condition():
                return value
        except ConnectionError:
            pass
        assert process is None or process.poll() is None, f"{process.args[0]} has exited"
        assert time.monotonic() < end, "the condition never held"
        time.sleep(0.1)


def free_address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


def self_signed(folder):
    """A key, and its certificate for 127.0.0.1, which is also its own CA."""
    key, certificate = folder / "key", folder / "certificate"
    request = ["req", "-x509", "-newkey=ec", "-pkeyopt=ec_paramgen_curve:P-256", "-nodes"]
    names = ["-subj=/CN=test", "-addext=subjectAltName=IP:127.0.0.1"]
    run(tool("openssl"), *request, *names, "-keyout", key, "-out", certificate)
    return key, certificate


def fetch(address, path, method="GET"):
    """The status and the body."""
    connection = http.client.HTTPConnection(address, timeout=60)
    try:
        connection.request(method, path)
        reply = connection.getresponse()
        return reply.status, reply.read().decode()
    finally:
        connection.close()


class Server(NamedTuple):
    process: subprocess.Popen
    address: str
    metrics_address: str
    first_worker: int

    def get(self, path, method="GET"):
        return fetch(self.metrics_address, path, method)

    def metrics(self):
        """Each series' value, without the prefix of its name."""
        lines = [line for line in self.get("/metrics")[1].splitlines() if line[0] != "#"]
        pairs = (line.removeprefix("kernelserve_").rsplit(" ", 1) for line in lines)
        return {series: float(value) for series, value in pairs}


@contextmanager
def serve(folder, *flags, env=None, **options):
    """A server whose cuda:N are the stand-in cards. The ports given here win over any variable."""
    ready = folder / "ready"
    ready.unlink(missing_ok=True)
    ports = ["--listen", "127.0.0.1:0", "--metrics-listen", "127.0.0.1:0"]
    libraries = os.pathsep.join(filter(None, [str(STAND_INS), os.environ.get("LD_LIBRARY_PATH")]))
    env = {"LD_LIBRARY_PATH": libraries, **(env or {})}
    command = [PROGRAM, "serve", *ports, "--ready-file", ready, *flags]
    with background(*command, env=env, **options) as process:
        wait_until(ready.exists, process)
        said = json.loads(ready.read_text())
        yield Server(process, said["listen"], said["metrics"], said["pid"])
