"""What the Python tests of every folder share: processes, and test data."""

import http.client
import importlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import grpc
import numpy as np
import pytest

PACKAGE = Path(__file__).resolve().parents[1]
ROOT = PACKAGE.parents[1]
PROGRAM = Path(os.environ.get("KERNELSERVE_PROGRAM", ROOT / "build/bin/kernelserve"))
MIB = 1 << 20

_random = np.random.default_rng(0)


def _state(pid):
    """The letter that `ps` shows, or None for a process that is gone."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    except OSError:
        return None


def is_gone(pid):
    """Its last thread, that is, which is what closes its sockets."""
    try:
        return _state(pid) in (None, "Z") and len(os.listdir(f"/proc/{pid}/task")) == 1
    except OSError:
        return True


def environment(**variables):
    return {k: v for k, v in os.environ.items() if not k.startswith("KERNELSERVE_")} | variables


def command(*arguments, cwd=None, **variables):
    """Runs `kernelserve` to its end."""
    options = {"capture_output": True, "text": True, "timeout": 120}
    return subprocess.run([PROGRAM, *arguments], env=environment(**variables), cwd=cwd, **options)


class Server:
    """`kernelserve serve` on free loopback ports, with a JSON log. Entering waits until it serves.

    `flags` win over those defaults, which are variables. With `socket`, it also listens at `local`.
    """

    def __init__(self, folder, *flags, socket=False, program=(PROGRAM,), stderr=None, **variables):
        folder = Path(tempfile.mkdtemp(dir=folder))
        self.ready_file, self.log_file, self.pid = folder / "ready", folder / "log", None
        self._command, self._stderr = [*program, "serve", *flags], stderr
        self._variables = {
            "KERNELSERVE_LISTEN": "127.0.0.1:0",
            "KERNELSERVE_METRICS_LISTEN": "127.0.0.1:0",
            "KERNELSERVE_DEVICE": os.environ.get("KERNELSERVE_TEST_DEVICE", "auto"),
            "KERNELSERVE_LOG_FORMAT": "json",
            "KERNELSERVE_READY_FILE": self.ready_file,
        } | variables
        self._short = tempfile.TemporaryDirectory()  # pytest's are too long for a socket.
        if socket:
            self._command += ["--socket", f"{self._short.name}/socket"]
            self.local = f"unix:{self._command[-1]}"
        self._launch()

    def _launch(self):
        with self.log_file.open("ab") as log:
            options = {"env": environment(**self._variables), "stderr": self._stderr or log}
            self.process = subprocess.Popen(self._command, start_new_session=True, **options)

    def __enter__(self):
        worker = self.worker()
        self.address, self.metrics_address = worker["listen"], worker["metrics"]
        self.pid = worker["pid"]
        return self

    def __exit__(self, *_):
        self.kill()
        self._short.cleanup()
        print(self.log_file.read_text(), file=sys.stderr)  # pytest shows it after a failure.

    def workers(self):
        """The ready file's lines."""
        wait_until(lambda: self.ready_file.exists() or self.process.poll() is not None)
        assert self.ready_file.exists(), self.log_file.read_text()
        return [json.loads(line) for line in self.ready_file.read_text().splitlines()]

    def worker(self, index=0, restarts=0):
        """Waits for that many restarts."""
        wait_until(lambda: self.workers()[index]["restarts"] >= restarts)
        return self.workers()[index]

    def log(self, event=None):
        lines = map(json.loads, self.log_file.read_text().split("\n")[:-1])
        return [line for line in lines if event in (None, line["event"])]

    def logged(self, event):
        """Waits for one, and returns the messages."""
        return "\n".join(line["message"] for line in wait_until(lambda: self.log(event)))

    def get(self, path, method="GET"):
        return fetch(self.metrics_address, path, method)

    def metrics(self):
        """Each series' value, without the prefix of its name."""
        lines = [line for line in self.get("/metrics")[1].splitlines() if line[0] != "#"]
        pairs = (line.removeprefix("kernelserve_").rsplit(" ", 1) for line in lines)
        return {series: float(value) for series, value in pairs}

    def wait(self):
        return self.process.wait(120)

    def stop(self):
        self.process.terminate()
        return self.wait()

    def kill(self):
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.wait()
        wait_until(lambda: not self.pid or is_gone(self.pid))

    def restart(self):
        """At the same address."""
        self.kill()
        self.ready_file.unlink(missing_ok=True)
        self._variables["KERNELSERVE_LISTEN"] = self.address
        self._launch()
        self.__enter__()

    def begin_shutdown(self):
        """Returns once the server refuses new calls."""

        def refuses():
            with grpc.insecure_channel(self.address) as channel:
                ask = channel.unary_unary("/kernelserve.v1.KernelServe/ServerInfo")
                return ask.future(b"").exception() is not None

        self.process.terminate()
        wait_until(refuses)

    @contextmanager
    def frozen(self):
        os.kill(self.pid, signal.SIGSTOP)
        threads = Path(f"/proc/{self.pid}/task")
        wait_until(lambda: all(_state(t.name) in ("T", None) for t in threads.iterdir()))
        try:
            yield
        finally:
            os.kill(self.pid, signal.SIGCONT)


def needs(module):
    """Imports a module, without which the test is skipped, or fails in CI."""
    if os.environ.get("CI"):
        return importlib.import_module(module)
    __tracebackhide__ = True
    return pytest.importorskip(module)


def tool(name):
    """The same for a program, which is given by its name or its path."""
    __tracebackhide__ = True
    found = shutil.which(name, path=f"{ROOT}/.tools/bin:{os.environ['PATH']}:/usr/sbin")
    return found or (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {name}")


def wait_until(condition, process=None):
    """Returns the condition's first true value. A refused connection counts as false."""
    start = time.monotonic()
    while True:
        with suppress(ConnectionError):
            if value := condition():
                return value
        assert process is None or process.poll() is None, f"{process.args[0]} has exited"
        waited = time.monotonic() - start
        assert waited < 200, "the condition never held"
        time.sleep(min(0.01 + waited / 50, 0.1))


def free_address():
    """Leaves the port in TIME_WAIT, so that for a minute only a server that names it can get it."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        with socket.create_connection(listener.getsockname()):
            listener.accept()[0].close()
        return f"127.0.0.1:{listener.getsockname()[1]}"


def fetch(address, path, method="GET"):
    """The status and the body of an HTTP request."""
    with closing(http.client.HTTPConnection(address, timeout=60)) as connection:
        connection.request(method, path)
        reply = connection.getresponse()
        return reply.status, reply.read().decode()


def python(*arguments):
    """Runs another interpreter on this package, and returns its output."""
    path = os.pathsep.join([str(PACKAGE / "src"), *sys.path])
    line, variables = [sys.executable, *arguments], os.environ | {"PYTHONPATH": path}
    done = subprocess.run(line, env=variables, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout


def normal(*shape, dtype=np.float32):
    return _random.standard_normal(shape, np.float32).astype(dtype)


def noise(size):
    return np.frombuffer(_random.bytes(size), np.uint8)


def assert_same(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert actual.tobytes() == expected.tobytes()


def assert_close(actual, expected, tolerance=1e-4):
    assert tuple(actual.shape) == tuple(expected.shape)
    actual, expected = (np.asarray(array).astype(np.float64) for array in (actual, expected))
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


def kv_append_inputs(ks):
    """For a request that changes resident tensors: it writes `k` to `k_cache[0, 1]`."""
    token, caches = normal(1, 1, 4), [ks.zeros((1, 2, 1, 4)) for _ in range(2)]
    return {"k": token, "v": token, "k_cache": caches[0], "v_cache": caches[1], "slots": [1]}
