"""What the benchmarks of the Python client share."""

import socket
import statistics
import time
from collections.abc import Callable, Mapping

import grpc

Work = Callable[[], object]
WARMUPS = 3


def medians(
    works: Mapping[str, Work], repeats: int, clock: Callable[[], float] = time.perf_counter
) -> dict[str, float]:
    """Each one's median seconds. They take turns, so that all meet the same load."""
    times: dict[str, list[float]] = {name: [] for name in works}
    for _ in range(WARMUPS + repeats):
        for name, work in works.items():
            start = clock()
            work()
            times[name].append(clock() - start)
    return {name: statistics.median(taken[WARMUPS:]) for name, taken in times.items()}


def bare_echo(address: str) -> Work:
    """The least that grpcio can do with the server: a health check, as raw bytes both ways."""
    check = grpc.insecure_channel(address).unary_unary("/grpc.health.v1.Health/Check")
    return lambda: check(b"")


def through_grpcio(address: str) -> str:
    """The same server in gRPC's own syntax, which the package leaves to grpcio."""
    if address.startswith("unix:"):
        raise SystemExit("this needs the server's HOST:PORT")
    host, _, port = address.rpartition(":")
    return f"ipv4:{socket.gethostbyname(host)}:{port}"
