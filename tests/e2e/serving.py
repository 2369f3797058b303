"""`kernelserve` as a process, and plain gRPC calls that nothing retries."""

import json
import os
import signal
import subprocess
import time
import urllib.error
import urllib.request
from pathlib import Path

import grpc
import numpy as np
from google.protobuf import json_format
from kernelserve import _wire

ROOT = Path(__file__).resolve().parents[2]
PROGRAM = Path(os.environ.get("KERNELSERVE_PROGRAM", ROOT / "build/bin/kernelserve"))
FAKE = PROGRAM.with_name("kernelserve-fake-server")
LIBRARIES = PROGRAM.parents[1] / "lib"
PROBE = LIBRARIES / "libprobe_plugin.so"
TIMEOUT = 60


def environment(**variables):
    return {k: v for k, v in os.environ.items() if not k.startswith("KERNELSERVE_")} | variables


def command(*arguments, program=PROGRAM, cwd=None, **variables):
    return subprocess.run(
        [program, *arguments],
        env=environment(**variables),
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=2 * TIMEOUT,
    )


def wait_for(condition):
    end = time.monotonic() + TIMEOUT
    while not (value := condition()):
        assert time.monotonic() < end, "the condition never held"
        time.sleep(0.01)
    return value


def is_gone(pid):
    """A process's first thread is a zombie while the others still hold its sockets."""
    try:
        state = Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0]
        return state == "Z" and len(os.listdir(f"/proc/{pid}/task")) == 1
    except OSError:
        return True


class Server:
    """On free ports, with a JSON log. `flags` win over that, which is set by variables."""

    def __init__(self, folder, *flags, program=PROGRAM, launcher=(), stderr=None, **variables):
        folder.mkdir()
        self.ready_file, self.log_file = folder / "ready", folder / "log"
        defaults = {
            "KERNELSERVE_LISTEN": "127.0.0.1:0",
            "KERNELSERVE_METRICS_LISTEN": "127.0.0.1:0",
            "KERNELSERVE_DEVICE": "cpu",
            "KERNELSERVE_LOG_FORMAT": "json",
            "KERNELSERVE_READY_FILE": str(self.ready_file),
        }
        with self.log_file.open("wb") as log:
            self.process = subprocess.Popen(
                [*launcher, program, "serve", *flags],
                env=environment(**defaults | variables),
                stderr=stderr or log,
                start_new_session=True,
            )

    def workers(self):
        wait_for(lambda: self.ready_file.exists() or self.process.poll() is not None)
        assert self.ready_file.exists(), self.log_file.read_text()
        return [json.loads(line) for line in self.ready_file.read_text().splitlines()]

    def worker(self, index=0, restarts=0):
        """Waits for that many restarts."""
        wait_for(lambda: self.workers()[index]["restarts"] >= restarts)
        return self.workers()[index]

    def log(self, event=None):
        lines = map(json.loads, self.log_file.read_text().split("\n")[:-1])
        return [line for line in lines if event in (None, line["event"])]

    def logged(self, event):
        """Waits for one, and returns the messages."""
        return "\n".join(line["message"] for line in wait_for(lambda: self.log(event)))

    def wait(self):
        return self.process.wait(TIMEOUT)

    def stop(self):
        self.process.terminate()
        return self.wait()

    def kill(self):
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()


def get(worker, path):
    """The status and the body of an HTTP request to the metrics' port."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(f"http://{worker['metrics']}{path}", timeout=TIMEOUT) as reply:
            return reply.status, reply.read().decode()
    except urllib.error.HTTPError as refusal:
        return refusal.code, ""


class Caller:
    def __init__(self, worker):
        address = worker["listen"] or "unix:" + worker["socket"]
        options = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
        self._channel = grpc.insecure_channel(address, options)

    def start(self, method, fields, metadata=()):
        request = json_format.ParseDict(fields, _wire.message(f"{method}Request"))
        call = self._channel.unary_unary(
            f"/kernelserve.v1.KernelServe/{method}",
            response_deserializer=lambda data: _wire.decode(f"{method}Response", data),
        )
        return call.future(request.SerializeToString(), TIMEOUT, metadata)

    def iota(self, n=3, **attrs):
        """A call of the fake operator, whose attributes can make it fault or hang."""
        values = {name: {"string_value": str(value)} for name, value in (attrs | {"n": n}).items()}
        return self.start("Run", {"steps": [{"op": "iota", "attrs": values}]})

    def works(self):
        _, payloads = self.iota().result()
        return np.frombuffer(payloads[0], np.int32).tolist() == [0, 1, 2]

    def usage(self):
        return self.start("ServerInfo", {}).result()[0].usage
