#!/usr/bin/env python3
"""Times the Python client beside Arrow Flight, without TLS and with it, on servers that it starts.

It needs pyarrow, and the openssl command for a certificate.
"""

import argparse
import multiprocessing
import os
import statistics
import subprocess
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import kernelserve
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import flight

from python_timing import Work, medians, through_grpcio
from servers import make_certificate, serving

BATCH_BYTES = 2 << 20  # As our chunks.
SCHEMA = pa.schema([("x", pa.int64())])
ECHO = flight.Action("echo", bytes(1024))  # As many bytes as the small GEMM returns.


class Store(flight.FlightServerBase):  # type: ignore[misc]
    """Keeps each stream's batches as they came, and sends them back."""

    def __init__(self, pem: Path | None) -> None:
        pairs = [(pem.read_bytes(), pem.read_bytes())] if pem else []
        super().__init__(f"grpc{'+tls' if pem else ''}://127.0.0.1:0", tls_certificates=pairs)
        self._tables: dict[bytes, Any] = {}

    def do_put(self, _context: Any, descriptor: Any, reader: Any, _writer: Any) -> None:
        self._tables[descriptor.command] = reader.read_all()

    def do_get(self, _context: Any, ticket: Any) -> Any:
        return flight.RecordBatchStream(self._tables[ticket.ticket])

    def do_action(self, _context: Any, action: Any) -> list[Any]:
        return [action.body]


def serve_flight(pem: Path | None, parent: Connection) -> None:
    store = Store(pem)
    parent.send(store.port)
    store.serve()


class Flight:
    """One stream on each connection. A download stays in Arrow's batches, which spares a copy."""

    def __init__(self, pem: Path | None, data: NDArray[Any], connections: int) -> None:
        spawn = multiprocessing.get_context("spawn")
        ours, theirs = spawn.Pipe()
        self.server = spawn.Process(target=serve_flight, args=(pem, theirs), daemon=True)
        self.server.start()
        theirs.close()
        address = f"grpc{'+tls' if pem else ''}://127.0.0.1:{ours.recv()}"
        options = {
            "tls_root_certs": pem.read_bytes() if pem else None,
            "generic_options": [("grpc.use_local_subchannel_pool", 1)],
        }
        self._clients = [flight.connect(address, **options) for _ in range(connections)]
        self._parts = [
            pa.table([part], schema=SCHEMA) for part in np.array_split(data, connections)
        ]
        self._threads = ThreadPoolExecutor(connections)

    def upload(self) -> None:
        def put(index: int) -> None:
            name = flight.FlightDescriptor.for_command(b"%d" % index)
            with self._clients[index].do_put(name, SCHEMA)[0] as writer:
                writer.write_table(self._parts[index], BATCH_BYTES // 8)

        list(self._threads.map(put, range(len(self._clients))))

    def download(self) -> list[Any]:
        def get(index: int) -> Any:
            return self._clients[index].do_get(flight.Ticket(b"%d" % index)).read_all()

        return list(self._threads.map(get, range(len(self._clients))))

    def echo(self) -> object:
        return list(self._clients[0].do_action(ECHO))

    def check(self) -> None:
        if self.download() != self._parts:
            raise SystemExit("Flight's download differs from its upload")


def cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def race(works: dict[str, tuple[Work, int]], size: int, repeats: int) -> None:
    """Each work comes with its server's pid. They take turns, after one turn of warming up."""
    spent = defaultdict(list)
    for _ in range(1 + repeats):
        for name, (work, pid) in works.items():
            start = np.array([time.perf_counter(), time.process_time(), cpu_seconds(pid)])
            work()
            spent[name].append([time.perf_counter(), time.process_time(), cpu_seconds(pid)] - start)
    print(f"{'':28}{'GB/s':>8}{'CPU s/GiB: client':>20}{'server':>8}")
    for name, turns in spent.items():
        wall, client, server = map(statistics.median, zip(*turns[1:], strict=True))
        gib = size / 2**30
        print(f"{name:28}{size / wall / 1e9:8.2f}{client / gib:20.2f}{server / gib:8.2f}")


def measure(args: argparse.Namespace, pem: Path | None) -> None:
    data = np.arange(args.mib << 17, dtype=np.int64)
    into, peer = np.ones_like(data), Flight(pem, data, args.connections)
    options = {"tls_ca": pem or "", "connections": args.connections, "progress": None}
    with (
        serving(args.program, pem) as server,
        kernelserve.connect(server["listen"], **options) as ks,
        kernelserve.connect(through_grpcio(ks.address), session=ks.session, **options) as library,
    ):
        print(f"\n{'With' if pem else 'Without'} TLS, on {ks.info()['device']['name']}")
        tensor, ours, theirs = ks.put(data), server["pid"], peer.server.pid or 0
        copy = library.attach(tensor.handle)
        works: dict[str, tuple[Work, int]] = {
            "upload": (lambda: ks.put(data).release(), ours),
            "upload through grpcio": (lambda: library.put(data).release(), ours),
            "upload, Flight": (peer.upload, theirs),
            "download through grpcio": (lambda: copy.numpy(out=into), ours),
            "download into an array": (lambda: tensor.numpy(out=into), ours),
            "download to a new array": (tensor.numpy, ours),
            "download, Flight": (peer.download, theirs),
        }
        race(works, data.nbytes, args.repeats)
        peer.check()
        x = ks.put(np.ones((16, 16), np.float32))
        pair = {"a": x, "b": x}
        if not (np.array_equal(tensor.numpy(), data) and (ks.run("gemm", pair)["out"] == 16).all()):
            raise SystemExit("a result is wrong")
        calls: dict[str, Work] = {
            "16³ GEMM": lambda: ks.run("gemm", pair),
            "16³ GEMM through grpcio": lambda: library.run("gemm", pair),
            "echo, Flight": peer.echo,
        }
        print(f"{'':28}{'µs':>8}{'CPU µs: client':>20}")
        for name, call in calls.items():
            start = time.process_time()
            wall = medians({name: call}, args.calls)[name]
            busy = (time.process_time() - start) / args.calls
            print(f"{name:28}{wall * 1e6:8.0f}{busy * 1e6:20.0f}")
    peer.server.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", help="the path of kernelserve")
    parser.add_argument("--mib", type=int, default=1024)
    parser.add_argument("--connections", type=int, default=8)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--calls", type=int, default=2000)
    parser.add_argument("--cpp", action="store_true", help="also time the C++ client with TLS")
    args = parser.parse_args()

    print(f"{args.mib} MiB on {args.connections} connections, Arrow {pa.__version__}")
    with tempfile.TemporaryDirectory() as folder:
        pem = make_certificate(folder)
        measure(args, None)
        measure(args, pem)
        transport = Path(args.program).with_name("kernelserve-transport")
        for words in (f"bulk --bytes {args.mib}MiB", "latency") if args.cpp else ():
            print(f"\nThe C++ client: {words}", flush=True)
            subprocess.run([transport, *words.split(), "--tls", pem], check=True)


if __name__ == "__main__":
    main()
