#!/usr/bin/env python3
"""Times a program's call beside an echo, and follows the server's memory over many shapes."""

import argparse
import os
import re
import time
from pathlib import Path

import kernelserve
import numpy as np
from kernelserve import Input, Step

from python_timing import bare_echo, medians


def chain(ks: kernelserve.Client, count: int) -> kernelserve.Program:
    one = ks.put(np.ones(1, np.float32))
    steps: list[Step] = []
    for _ in range(count):
        steps.append(Step("add", {"a": steps[-1] if steps else Input("x"), "b": one}))
    return ks.program(steps)


def time_calls(ks: kernelserve.Client, count: int, repeats: int) -> None:
    program, x, on_device = chain(ks, count), np.zeros(256, np.float32), 0.0

    def call() -> None:
        nonlocal on_device
        on_device += program(x=x).timing.kernel_us * 1e-6

    works = {"echo": bare_echo(ks.address), "call": call}
    times = medians(works, repeats, lambda: time.perf_counter() - on_device)
    if not ((result := program(x=x))["out"] == count).all():
        raise SystemExit("the sum is wrong")
    echo, rest = times["echo"] * 1e6, times["call"] * 1e6
    figures = (result.timing.kernel_us, rest, echo, rest - echo)
    print(f"{count:7}{''.join(f'{us:12.0f}' for us in figures)}  {result.replayed}", flush=True)


def follow_memory(ks: kernelserve.Client, shapes: int, pid: str | None) -> None:
    program = chain(ks, 20)
    print(f"{'shapes':>7}{'device':>12}{'graphs':>12}{'process':>12}  MiB")
    # Each shape is called three times, so that the server takes it to be worth a graph.
    for index in range(shapes):
        x = np.zeros((index // 100 + 1, index % 100 + 1), np.float32)
        for _ in range(3):
            program(x=x)
        if (index + 1) % max(shapes // 5, 1) == 0:
            usage = ks.info()["usage"]
            sizes = [usage["device_bytes"], usage["graph_bytes"]]
            if pid:
                status = Path(f"/proc/{pid}/status").read_text()
                sizes += [int(kib) << 10 for kib in re.findall(r"VmRSS:\s*(\d+)", status)]
            print(f"{index + 1:7}{''.join(f'{size / 2**20:12.1f}' for size in sizes)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--server", help="HOST:PORT; by default $KERNELSERVE_SERVER")
    parser.add_argument("--steps", nargs="*", type=int, default=[1, 100, 1000, 10_000])
    parser.add_argument("--repeats", type=int, default=200)
    parser.add_argument("--shapes", type=int, default=10_000)
    parser.add_argument(
        "--pid", default=os.environ.get("SERVER_PID"), help="of a server's worker on this host"
    )
    args = parser.parse_args()

    with kernelserve.connect(args.server) as ks:
        print(f"{ks.info()['device']['name']}; median µs of a call with 1 KiB each way")
        titles = ("device", "the rest", "bare echo", "above both")
        print(f"{'steps':>7}{''.join(f'{title:>12}' for title in titles)}  replayed")
        for count in args.steps:
            time_calls(ks, count, args.repeats)
        follow_memory(ks, args.shapes, args.pid)


if __name__ == "__main__":
    main()
