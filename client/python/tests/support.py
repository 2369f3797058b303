"""A server process, test data, and float64 references."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np

PACKAGE = Path(__file__).resolve().parents[1]
ROOT = PACKAGE.parents[1]
PROGRAM = os.environ.get("KERNELSERVE_PROGRAM", ROOT / "build/bin/kernelserve")
MIB = 1 << 20

_random = np.random.default_rng(0)


class Server:
    def __init__(self, folder, *flags):
        self.address = "127.0.0.1:0"
        self._ready = folder / "ready"
        self._flags = [*flags, "--device", os.environ.get("KERNELSERVE_TEST_DEVICE", "auto")]
        self.start()

    def start(self):
        self._ready.unlink(missing_ok=True)
        ports = ["--listen", self.address, "--metrics-listen", "off"]
        command = [PROGRAM, "serve", *ports, "--ready-file", self._ready, *self._flags]
        self._process = subprocess.Popen(command)
        wait_until(lambda: self._ready.exists() or self._process.poll() is not None)
        self.address = json.loads(self._ready.read_text())["listen"]

    def kill(self):
        self._process.kill()
        self._process.wait()

    def restart(self):
        self.kill()
        self.start()

    @contextmanager
    def frozen(self):
        self._process.send_signal(signal.SIGSTOP)
        os.waitpid(self._process.pid, os.WUNTRACED)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()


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
