#!/usr/bin/env python3
"""Sends a server far more bytes at once than it may hold, and reports its peak memory.

The callers are plain gRPC, so nothing waits or retries. A health probe runs beside them.
"""

import argparse
import json
import multiprocessing
import re
import subprocess
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from pathlib import Path

import grpc
import numpy as np
from kernelserve import _wire

MIB = 1 << 20


def request(mib: int) -> bytes:
    """A product that takes longer than its input does to arrive, and has a small result."""
    rows = mib * MIB // (4 * 4096)
    a = {"tensor": {"spec": {"dtype": "F32", "shape": [rows, 4096]}}}
    steps = [
        {"op": "gemm", "inputs": {"a": a, "b": a}, "attrs": {"trans_b": {"bool_value": True}}},
        {"op": "sum", "inputs": {"x": {"from_step": {}}}},
    ]
    head = _wire.message("RunRequest", steps=steps)
    return bytes(_wire.encode(head, [np.zeros(mib * MIB, np.uint8)]))


def connect(address: str) -> grpc.Channel:
    return grpc.insecure_channel(address, [("grpc.use_local_subchannel_pool", 1)])


def outcome(address: str, message: bytes) -> str:
    with connect(address) as channel:
        try:
            channel.unary_unary("/kernelserve.v1.KernelServe/Run")(message, timeout=300)
        except grpc.RpcError as error:
            hinted = "kernelserve-retry-after-ms" in dict(error.trailing_metadata())
            return f"{error.code().name}{' with a hint' if hinted else ''}"
    return "OK"


def memory_mib(pid: int, field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) >> 10


def probe(address: str, parent: Connection) -> None:
    """In a process of its own, since the callers hold the GIL while they copy."""
    times = []
    with connect(address) as channel:
        check = channel.unary_unary("/grpc.health.v1.Health/Check")
        parent.send(check(b"", timeout=60))
        while not parent.poll(0.02):
            start = time.perf_counter()
            check(b"", timeout=60)
            times.append(time.perf_counter() - start)
    parent.send(times)


def burst(address: str, pid: int, callers: int, mib: int) -> None:
    ours, theirs = multiprocessing.Pipe()
    spawn = multiprocessing.get_context("spawn")
    spawn.Process(target=probe, args=(address, theirs), daemon=True).start()
    ours.recv()
    message = request(mib)
    print(f"one request alone: {outcome(address, message)}; {memory_mib(pid, 'VmHWM')} MiB")
    with ThreadPoolExecutor(callers) as pool:
        outcomes = Counter(pool.map(outcome, [address] * callers, [message] * callers))
    ours.send(None)
    times = ours.recv()
    print(f"{callers} callers, {callers * mib} MiB: {dict(outcomes)}")
    print(f"peak {memory_mib(pid, 'VmHWM')} MiB; afterwards: {outcome(address, message)}")
    print(f"health: median {np.median(times) * 1e3:.1f} ms, slowest {max(times) * 1e3:.0f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=Path("build"))
    parser.add_argument("--device", default="auto")
    parser.add_argument("--host-bytes", default="1GiB")
    parser.add_argument("--callers", type=int, default=200)
    parser.add_argument("--mib", type=int, default=32, help="of each request")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        ready = Path(folder) / "ready"
        flags = ["--listen=127.0.0.1:0", "--metrics-listen=off", "--log-calls=none"]
        flags += [f"--device={args.device}", f"--host-bytes={args.host_bytes}"]
        command = [args.build / "bin/kernelserve", "serve", *flags, "--ready-file", ready]
        with subprocess.Popen(command) as server:
            try:
                while not ready.exists() and server.poll() is None:
                    time.sleep(0.05)
                worker = json.loads(ready.read_text())
                burst(worker["listen"], worker["pid"], args.callers, args.mib)
            finally:
                server.terminate()


if __name__ == "__main__":
    main()
