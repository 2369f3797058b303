#!/usr/bin/env python3
"""Times calls in this process as their caller sees them, beside PyTorch's, and prints a table.

Each sample is a burst of calls and one wait, so it shows the host's time or the device's, whichever
is longer. On a GPU, "kernels" is the same burst replayed as a CUDA graph, with no host time at all.
With a server on a Unix socket, "served" is the drop-in through it, and "echo" a bare call to it.
"""

import argparse
import os
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import kernelserve
import torch
from torch import Tensor
from torch.nn import functional

from python_timing import Work, bare_echo, medians

BURST_SECONDS = 0.002


class Row(NamedTuple):
    name: str
    theirs: Callable[[], Tensor]
    drop_in: Callable[[], Tensor]
    run: Callable[[], Any] | None = None


def linear(ks: Any, random: Callable[..., Tensor], m: int, n: int, k: int) -> Row:
    x, w = random(m, k), random(n, k) / k**0.5
    functions = (functional.linear, kernelserve.torch.linear)
    theirs, ours = (partial(function, x, w) for function in functions)
    return Row(
        f"`linear` {m}×{n}×{k}",
        theirs,
        ours,
        partial(ks.run, "gemm", {"a": x, "b": w}, trans_b=True),
    )


def attention(ks: Any, random: Callable[..., Tensor], *shape: int, trains: bool = False) -> Row:
    q, k, v = (random(*shape).requires_grad_(trains) for _ in range(3))
    functions = (
        functional.scaled_dot_product_attention,
        kernelserve.torch.scaled_dot_product_attention,
    )
    theirs, ours = (partial(function, q, k, v, is_causal=True) for function in functions)
    if not trains:
        run = partial(ks.run, "attention", {"q": q, "k": k, "v": v}, layout="bhsd", causal=True)
        return Row(f"Causal SDPA {list(shape)}", theirs, ours, run)
    d_out = random(*shape)

    def gradient(forward: Callable[[], Tensor]) -> Tensor:
        return torch.autograd.grad(forward(), (q, k, v), d_out)[0]

    name = f"Its forward and backward, {list(shape)}"
    return Row(name, partial(gradient, theirs), partial(gradient, ours))


def rows(ks: Any, device: str) -> Iterator[Row]:
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    random = partial(torch.randn, device=device, dtype=dtype)
    yield linear(ks, random, 4, 8, 8)
    yield attention(ks, random, 1, 1, 4, 64)
    if device == "cpu":
        return
    yield linear(ks, random, 16, 4096, 4096)
    yield linear(ks, random, 4096, 4096, 4096)
    yield attention(ks, random, 1, 32, 512, 128)
    yield attention(ks, random, 4, 8, 8192, 128)
    yield attention(ks, random, 2, 16, 4096, 128, trains=True)


def repeat(work: Work, calls: int, wait: Work = lambda: None) -> None:
    for _ in range(calls):
        work()
    wait()


def measure(row: Row, device: str, repeats: int) -> dict[str, float]:
    """Each way's µs a call."""
    wait: Work = (lambda: None) if device == "cpu" else torch.cuda.synchronize
    torch.testing.assert_close(row.drop_in(), row.theirs(), atol=0.05, rtol=0.05)
    start = time.perf_counter()
    repeat(row.theirs, 10, wait)
    calls = max(round(10 * BURST_SECONDS / (time.perf_counter() - start)), 20)
    ways = {"PyTorch": row.theirs, "drop-in": row.drop_in, "`run`": row.run}
    works: dict[str, Work] = {
        n: partial(repeat, way, calls, wait) for n, way in ways.items() if way
    }
    if device != "cpu":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            repeat(row.drop_in, calls)
        works["kernels"] = partial(repeat, graph.replay, 1, wait)
    return {name: 1e6 * seconds / calls for name, seconds in medians(works, repeats).items()}


def measure_served(row: Row, address: str, repeats: int) -> dict[str, float]:
    """Each call waits for its result, so there are no bursts."""
    with kernelserve.connect(address):
        torch.testing.assert_close(row.drop_in(), row.theirs(), atol=0.05, rtol=0.05)
        times = medians({"served": row.drop_in, "echo": bare_echo(address)}, 10 * repeats)
    return {name: 1e6 * seconds for name, seconds in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda:0" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--repeats", type=int, default=30)
    parser.add_argument("--socket", default=os.environ.get("KERNELSERVE_SOCKET"), help="a server's")
    args = parser.parse_args()
    columns = [
        "PyTorch",
        "drop-in",
        "`run`",
        "kernels",
        *(["served", "echo"] if args.socket else []),
    ]
    with kernelserve.connect("local", device=args.device) as ks:
        print(f"{ks.info()['device']['name']}, PyTorch {torch.__version__}, µs a call\n")
        print(f"| call | {' | '.join(columns)} |\n|{'---|' * (1 + len(columns))}")
        for row in rows(ks, args.device):
            times = measure(row, args.device, args.repeats)
            if args.socket:
                times |= measure_served(row, f"unix:{args.socket}", args.repeats)
            cells = (f"{times[name]:.1f}" if name in times else "" for name in columns)
            print(f"| {row.name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
