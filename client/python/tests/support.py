"""A server process, test data, and float64 references."""

import importlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import grpc
import numpy as np
import pytest

PACKAGE = Path(__file__).resolve().parents[1]
ROOT = PACKAGE.parents[1]
PROGRAM = os.environ.get("KERNELSERVE_PROGRAM", ROOT / "build/bin/kernelserve")
MIB = 1 << 20

_random = np.random.default_rng(0)


def _state(pid):
    """The letter that `ps` shows, or None for a process that is gone."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    except OSError:
        return None


def _has_ended(pid):
    """Its last thread, that is, which is what closes its sockets."""
    try:
        return _state(pid) in (None, "Z") and len(os.listdir(f"/proc/{pid}/task")) == 1
    except OSError:
        return True


class Server:
    """With `socket`, it also listens at `local`, a Unix socket."""

    def __init__(self, folder, *flags, address="127.0.0.1:0", socket=False):
        self.address = address
        self._ready = folder / "ready"
        self._short = tempfile.TemporaryDirectory()  # pytest's are too long for a socket.
        self._flags = [*flags, "--device", os.environ.get("KERNELSERVE_TEST_DEVICE", "auto")]
        if socket:
            self._flags += ["--socket", f"{self._short.name}/socket"]
            self.local = f"unix:{self._flags[-1]}"
        self.start()

    def start(self):
        self._ready.unlink(missing_ok=True)
        ports = ["--listen", self.address, "--metrics-listen", "off"]
        command = [PROGRAM, "serve", *ports, "--ready-file", self._ready, *self._flags]
        self._process = subprocess.Popen(command)
        wait_until(lambda: self._ready.exists() or self._process.poll() is not None)
        ready = json.loads(self._ready.read_text())
        self.address, self._worker = ready["listen"], ready["pid"]

    def kill(self):
        self._process.kill()
        self._process.wait()
        wait_until(lambda: _has_ended(self._worker))

    def drain(self):
        self._process.terminate()
        self.await_exit()

    def begin_shutdown(self):
        """Returns once the server refuses new calls."""

        def refuses():
            with grpc.insecure_channel(self.address) as channel:
                ask = channel.unary_unary("/kernelserve.v1.KernelServe/ServerInfo")
                return ask.future(b"").exception() is not None

        self._process.terminate()
        wait_until(refuses)

    def await_exit(self):
        assert self._process.wait(120) == 0

    def restart(self):
        self.kill()
        self.start()

    @contextmanager
    def frozen(self):
        os.kill(self._worker, signal.SIGSTOP)
        threads = Path(f"/proc/{self._worker}/task")
        wait_until(lambda: all(_state(t.name) in ("T", None) for t in threads.iterdir()))
        try:
            yield
        finally:
            os.kill(self._worker, signal.SIGCONT)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        self._short.cleanup()


def needs(module):
    """Imports a module, without which the test is skipped, or fails in CI."""
    if os.environ.get("CI") == "true":
        return importlib.import_module(module)
    __tracebackhide__ = True
    return pytest.importorskip(module)


def wait_until(condition):
    end = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < end, "the condition never held"
        time.sleep(0.01)


def python(*arguments):
    """Runs another interpreter on this package, and returns its output."""
    path = os.pathsep.join([str(PACKAGE / "src"), *sys.path])
    environment = {**os.environ, "PYTHONPATH": path}
    command = [sys.executable, *arguments]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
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
