#!/usr/bin/env python3
"""Times many client processes, and then a lone one, on a `moe` layer with and without a batch axis.

It starts its own servers. The default layer is that of Qwen3-30B-A3B.
"""

import argparse
import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import kernelserve
import ml_dtypes
import numpy as np
from kernelserve import Input, Step

from python_timing import medians
from servers import serving

MODELS = {"alone": None, "merged": 0}  # Their batch axes.
DTYPES = {"bf16": ml_dtypes.bfloat16, "f32": np.float32}
WARMUP_SECONDS = 1.0
CROWD_TIMES = ("call", "server", "queue", "kernel")


def save_models(args: argparse.Namespace, address: str, folder: Path) -> None:
    period = np.random.default_rng(0).standard_normal(1_000_003)  # A prime, so that rows differ.
    with kernelserve.connect(address) as ks:

        def weight(rows: int, columns: int) -> kernelserve.ResidentTensor:
            values = (period * columns**-0.5).astype(DTYPES[args.dtype])
            return ks.put(np.resize(values, (args.experts, rows, columns)))

        inputs: dict[str, object] = {name: Input(name) for name in ("x", "ids", "weights")}
        inputs["w_gate_up"] = weight(2 * args.inner, args.hidden)
        inputs["w_down"] = weight(args.hidden, args.inner)
        for name, axis in MODELS.items():
            ks.program([Step("moe", inputs)], batch_axis=axis).save(folder / name)


def draw_tokens(args: argparse.Namespace, seed: int) -> dict[str, Any]:
    random = np.random.default_rng(seed)
    ranks = random.random((args.tokens, args.experts)).argsort()
    return {
        "x": random.standard_normal((args.tokens, args.hidden)).astype(DTYPES[args.dtype]),
        "ids": ranks[:, : args.choices].astype(np.int32),
        "weights": np.full((args.tokens, args.choices), 1 / args.choices, np.float32),
    }


def call_in_a_loop(
    args: argparse.Namespace, address: str, name: str, barrier: Any, seed: int
) -> list[tuple[float, ...]]:
    """Gives the batch's calls and the CROWD_TIMES of each call that ended in the measured time."""
    inputs = draw_tokens(args, seed)
    calls: list[tuple[float, ...]] = []
    with kernelserve.connect(address) as ks:
        model, wanted = ks.model(name), ks.model("alone")(inputs)["out"].astype(np.float32)
        barrier.wait(600)
        start = time.perf_counter() + WARMUP_SECONDS
        while True:
            before = time.perf_counter()
            result = model(inputs)
            if (now := time.perf_counter()) >= start + args.seconds:
                break
            if now >= start:
                timing = result.timing
                times = (now - before) * 1e6, timing.total_us, timing.queue_us, timing.kernel_us
                calls.append((max(timing.batch_calls, 1), *times))
    if np.abs(result["out"].astype(np.float32) - wanted).max() > 0.02 * np.abs(wanted).max():
        raise SystemExit("a result differs from that of the call alone")
    return calls


def time_crowd(args: argparse.Namespace, address: str) -> None:
    print(f"{args.clients} processes of {args.tokens} tokens, with median µs")
    print(f"{'':8}", *(f"{title:>12}" for title in ("tokens/s", "calls/batch", *CROWD_TIMES)))
    context, rates = multiprocessing.get_context("spawn"), {}
    with context.Manager() as manager, ProcessPoolExecutor(args.clients, context) as clients:
        for name in MODELS:
            work = partial(call_in_a_loop, args, address, name, manager.Barrier(args.clients))
            calls = [call for each in clients.map(work, range(args.clients)) for call in each]
            sizes, *times = zip(*calls, strict=True)
            rates[name] = len(calls) * args.tokens / args.seconds
            cells = rates[name], statistics.harmonic_mean(sizes), *map(statistics.median, times)
            print(f"{name:8}", *(f"{cell:12.1f}" for cell in cells), flush=True)
    print(f"merging gives {rates['merged'] / rates['alone']:.2f}x")


def time_lone_caller(args: argparse.Namespace, address: str) -> None:
    inputs = draw_tokens(args, 0)
    around_kernel: dict[str, list[float]] = {name: [] for name in MODELS}
    with kernelserve.connect(address) as ks:

        def call(name: str, model: kernelserve.Program) -> None:
            timing = model(inputs).timing
            around_kernel[name].append(timing.total_us - timing.kernel_us)

        times = medians(
            {name: partial(call, name, ks.model(name)) for name in MODELS}, args.repeats
        )
        print(f"a lone caller of {ks.info()['device']['name']}, median µs")
    print(f"{'':8}{'call':>12}{'server, less the kernel':>26}")
    for name in MODELS:
        print(f"{name:8}{times[name] * 1e6:12.1f}{statistics.median(around_kernel[name]):26.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", default="build/bin/kernelserve")
    parser.add_argument("--dtype", choices=DTYPES, default="bf16")
    parser.add_argument("--seconds", type=float, default=5, help="for each model")
    parser.add_argument("--unix", action="store_true", help="call over a Unix socket, not TCP")
    sizes = {"experts": 128, "choices": 8, "hidden": 2048, "inner": 768}
    for name, size in (sizes | {"clients": 32, "tokens": 4, "repeats": 5000}).items():
        parser.add_argument(f"--{name}", type=int, default=size)
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        models, socket = Path(folder, "models"), Path(folder, "socket")
        with serving(args.program, None) as server:
            save_models(args, server["listen"], models)
        with serving(args.program, None, f"--models={models}", f"--socket={socket}") as server:
            address = f"unix:{socket}" if args.unix else server["listen"]
            time_crowd(args, address)
            time_lone_caller(args, address)


if __name__ == "__main__":
    main()
