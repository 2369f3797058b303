"""Ctrl-C at any instant: the next call works, and nothing is left behind."""

import dis
import itertools
import os
import random
import signal
import subprocess
import sys
import time
from contextlib import closing

import numpy as np
import pytest

import kernelserve
from support import MIB, Server, assert_same, normal, wait_until

WAYS = {
    "tcp": "{0.address}",
    "tls": "{0.address}",
    "unix": "{0.local}",
    "grpcio": "ipv4:{0.address}",
}
# A thread could send a signal only at the instants when the main thread gives up the GIL.
SENDER = """
import os, signal, sys, time
for line in sys.stdin:
    time.sleep(float(line))
    os.kill(int(sys.argv[1]), signal.SIGINT)
"""


class Workload:
    def __init__(self, ks):
        self.ks, self.small, large = ks, normal(4), normal(MIB + 1)
        self.resident, self.out = ks.put(large), kernelserve.shared_array(large.shape)
        self.expected = [self.resident.handle]
        relu = [kernelserve.Step("relu", {"x": kernelserve.Input("x")})]
        self.program = ks.program(relu)
        self.calls = {
            "program": lambda: ks.program(relu)(x=self.small),
            "loop": lambda: list(self.program.loop(x=self.small, rounds=2)),
            "left loop": self._leave_a_loop,
            "release": lambda: ks.zeros(4).release(),
            "small": lambda: ks.run("add", {"a": self.small, "b": self.small}),
            "kept": lambda: ks.run("relu", {"x": ks.zeros(4)}, keep=True),
            "large": lambda: ks.run("relu", {"x": large}),
            "put": lambda: ks.put(large),
            "out": lambda: ks.run("relu", {"x": self.resident}, out=self.out),
            "download": lambda: self.resident.numpy(out=self.out),
        }

    def _leave_a_loop(self):
        with closing(self.program.loop(x=self.small, rounds=10**12)) as loop:
            next(loop)

    def check_nothing_is_taken(self):
        replica = self.ks._balancer.home
        assert not replica.calls
        wait_until(lambda: not replica.endpoint.pool._busy)  # The background thread borrows too.

    def check(self):
        self.check_nothing_is_taken()
        self.out[::512] = -7
        assert_same(self.calls["small"]()["out"], self.small + self.small)
        assert [tensor.handle for tensor in self.ks.tensors()] == self.expected
        assert (self.out[::512] == -7).all(), "`out` was written after the call had raised"

    def check_end(self):
        replica = self.ks._balancer.home
        self.ks.unshare()
        assert not replica.regions._all and not replica.regions.staging._users
        usage = self.ks.info()["usage"]
        assert (usage["regions"], usage["tensors"], usage["sessions"]) == (0, 1, 1)
        assert usage["programs"] == 1


@pytest.fixture(params=WAYS)
def workload(request, tmp_path, monkeypatch):
    # Python drops an exception that lands in a finaliser. pytest would keep it, and its frames.
    monkeypatch.setattr(sys, "unraisablehook", lambda _: None)
    flags = request.getfixturevalue("tls_flags") if request.param == "tls" else []
    with (
        Server(tmp_path, "--device-bytes", "256MiB", *flags, socket=True) as server,
        kernelserve.Client(WAYS[request.param].format(server), timeout=60) as ks,
    ):
        made = Workload(ks)
        yield made
        made.check_end()


def test_real_interrupts(workload, request):
    def interrupt(*_):
        signals.append(None)
        raise KeyboardInterrupt

    def duration(call):
        call()
        start = time.monotonic()
        call()
        return min(time.monotonic() - start, 0.02)

    signals, caught = [], 0
    calls = [(call, duration(call)) for call in workload.calls.values()]
    command = [sys.executable, "-c", SENDER, str(os.getpid())]
    descriptors = len(os.listdir("/proc/self/fd"))
    previous = signal.signal(signal.SIGINT, interrupt)
    try:
        with subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0) as sender:
            while caught < request.config.getoption("interrupts") / len(WAYS):
                call, seconds = random.choice(calls)
                signals.clear()
                try:
                    sender.stdin.write(b"%f\n" % random.uniform(0, seconds))
                    while not signals:
                        call()
                except KeyboardInterrupt:
                    caught += 1
                workload.check()
    finally:
        signal.signal(signal.SIGINT, previous)
    workload.ks.unshare()
    wait_until(lambda: len(os.listdir("/proc/self/fd")) <= descriptors + 8)


@pytest.mark.parametrize("workload", ["tcp", "unix"], indirect=True)
def test_an_interrupt_at_each_instant_of_a_call(workload):
    """Python runs a signal's handler as a function starts, and as a C function returns."""

    def interrupt(frame, event, _):
        # The hook also sees a generator being closed, where its error would skip every `finally`.
        is_closing = frame.f_code.co_code[frame.f_lasti] == dis.opmap["YIELD_VALUE"]
        if event in ("call", "c_return") and not is_closing and next(countdown) == 0:
            raise KeyboardInterrupt  # This also removes the hook.

    for name, call in workload.calls.items():
        call()
        stride = 1 if name in ("small", "kept", "loop", "left loop", "release") else 7
        for instant in itertools.count(random.randrange(stride), stride):
            countdown = itertools.count(instant, -1)
            try:
                sys.setprofile(interrupt)
                call()
                sys.setprofile(None)
                if next(countdown) >= 0:
                    break
            except KeyboardInterrupt:
                # While the traceback lives, as at a prompt. An open iterator is the caller's own.
                if name != "left loop":
                    workload.check_nothing_is_taken()
            workload.check()
        assert instant > 50


def test_an_interrupted_calls_traceback_holds_nothing_on_the_server():
    def interrupt(_):
        raise KeyboardInterrupt

    with kernelserve.Client(progress=interrupt) as ks:
        with pytest.raises(KeyboardInterrupt) as caught:
            ks.put(np.zeros(8 * MIB, np.float32))
        assert ks.tensors() == [], caught
