#!/usr/bin/env python3
"""Measures the Python client against a running server: transfer rates and memory.

The baseline is the same bytes over plain TCP on loopback, from Python, on as many connections.
"""

import argparse
import resource
import socket
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import kernelserve
import numpy as np
from numpy.typing import NDArray

from python_timing import through_grpcio


def seconds(work: Callable[[], object], repeats: int) -> list[float]:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return times


def report(name: str, size: int, times: list[float]) -> None:
    rates = [size / taken / 1e9 for taken in times]
    print(f"{name:22} median {statistics.median(rates):5.2f} GB/s, first {rates[0]:.2f}")


def plain_tcp(data: NDArray[Any], connections: int) -> None:
    def send(part: NDArray[Any]) -> None:
        with socket.create_connection(listener.getsockname()) as link:
            link.sendall(part.data)

    def receive(_: int) -> None:
        buffer = bytearray(1 << 20)
        with listener.accept()[0] as link:
            while link.recv_into(buffer):
                pass

    listener = socket.create_server(("127.0.0.1", 0))
    with listener, ThreadPoolExecutor(2 * connections) as pool:
        receivers = pool.map(receive, range(connections))
        list(pool.map(send, np.array_split(data, connections)))
        list(receivers)


def peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--server", help="HOST:PORT; by default $KERNELSERVE_SERVER")
    parser.add_argument("--mib", type=int, default=1024)
    parser.add_argument("--connections", type=int, default=8)
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()

    with kernelserve.connect(args.server, connections=args.connections, progress=None) as ks:
        print(f"{args.mib} MiB on {args.connections} connections, {ks.info()['device']['name']}")
        before = peak_bytes()
        data = np.arange(args.mib << 17, dtype=np.int64)
        report("upload", data.nbytes, seconds(lambda: ks.put(data), args.repeats))
        print(f"{'':22} peak memory {(peak_bytes() - before) / data.nbytes:.2f}× the array")
        tensor = ks.put(data)
        report("download", data.nbytes, seconds(tensor.numpy, args.repeats))
        print(f"{'':22} peak memory {(peak_bytes() - before) / data.nbytes / 2:.2f}× both arrays")
        if not np.array_equal(tensor.numpy(), data):
            raise SystemExit("the download differs from the upload")
        into = np.ones_like(data)
        report(
            "download into an array",
            data.nbytes,
            seconds(lambda: tensor.numpy(out=into), args.repeats),
        )
        plain = kernelserve.connect(
            through_grpcio(ks.address), connections=args.connections, progress=None
        )
        copies = []
        report("upload by grpcio", data.nbytes, seconds(lambda: copies.append(plain.put(data)), 1))
        report("download by grpcio", data.nbytes, seconds(copies[0].numpy, 1))
        times = seconds(lambda: plain_tcp(data, args.connections), args.repeats)
        report("plain TCP", data.nbytes, times)


if __name__ == "__main__":
    main()
