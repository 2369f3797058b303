#!/usr/bin/env python3
"""Times Boltz-2's Pairformer as the caller sees it: accelerated, and with cuEquivariance.

The weights are random, and all run under bf16 autocast. "kernels" is the server's time on the
device, and "transfers" that of sending s and z and fetching them again. Peak memory counts the
weights, PyTorch's tensors on a GPU, and the server's memory. With `--server local` on a GPU,
"kernels" is a replay of the same call as a CUDA graph, which includes packing the weights.
"""

import argparse
import copy
import statistics
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import Any

import kernelserve
import torch
from boltz.model.layers.pairformer import PairformerModule

from python_timing import Work, medians

OURS = {
    "ours": {},
    "ours-bf16": {"pair_dtype": torch.bfloat16, "precision": "default"},
}
PARTS = [*OURS, "boltz", "compiled"]


@contextmanager
def results_of(**options: object) -> Iterator[list[Any]]:
    """Collects the steps and timings of the programs' calls, to which it adds `options`."""
    results: list[Any] = []
    call = kernelserve.Program.__call__

    def recorded(*args: object, **kwargs: object) -> object:
        results[:] = [call(*args, **kwargs, **options)]
        return results[0]

    kernelserve.Program.__call__ = recorded
    try:
        yield results
    finally:
        kernelserve.Program.__call__ = call


def random_stack(blocks: int, device: str) -> Any:
    """Boltz's own initialisation takes seconds, and leaves several weights at zero."""
    block = PairformerModule(384, 128, 1, v2=True).to(device).eval()
    block.layers.extend([copy.deepcopy(block.layers[0]) for _ in range(blocks - 1)])
    for name, parameter in block.named_parameters():
        if parameter.ndim == 2:
            parameter.normal_(0, parameter.shape[1] ** -0.5)
        else:
            parameter.normal_(float(name.endswith("weight")), 0.2)
    return block


def prepare(part: str, blocks: int, device: str) -> Any:
    stack = random_stack(blocks, device)
    if part in OURS:
        kernelserve.torch.accelerate(stack, progress=False, **OURS[part])
    elif part == "compiled":
        for block in stack.layers:  # They share one compilation.
            block.compile(dynamic=False)
    return stack


def server_peak(ks: Any, work: Work) -> int:
    """A call takes its memory before its first kernel, so sampling finds it."""

    def usage() -> int:
        return int(ks.info()["usage"]["device_bytes"])

    with ThreadPoolExecutor(1) as pool:
        running, peak = pool.submit(work), usage()
        while not wait([running], 0.001).done:
            peak = max(peak, usage())
        running.result()
    return peak


def replay_seconds(forward: Work, repeats: int) -> float:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        forward()

    def replay() -> None:
        graph.replay()
        torch.cuda.synchronize()

    return medians({"": replay}, repeats)[""]


def print_profile(result: Any) -> None:
    times = defaultdict(list)
    for step in result.steps:
        times[step.label.partition(".")[2], step.kernel].append(step.kernel_us)
    for (role, kernel), us in times.items():
        print(f"    {role:18}{len(us):3} × {statistics.median(us):9.1f} µs  {kernel}")


def measure(ks: Any, part: str, stack: Any, n: int, args: argparse.Namespace) -> None:
    device, on_gpu = args.device, args.device != "cpu"
    s, z = torch.randn(1, n, 384, device=device), torch.randn(1, n, n, 128, device=device)
    z = z.to(OURS.get(part, {}).get("pair_dtype", z.dtype))
    mask = (torch.arange(n, device=device) < n - args.padding).float()[None]
    pair_mask = mask[:, :, None] * mask[:, None]

    def forward() -> None:
        with torch.no_grad(), torch.autocast(device, torch.bfloat16):
            stack(s, z, mask, pair_mask, use_kernels=on_gpu)

    def work() -> None:
        forward()
        if on_gpu:
            torch.cuda.synchronize()

    def transfer() -> None:
        for tensor in (s, z):
            ks.put(tensor).torch(device)

    line = f"{part:10}{len(stack.layers):7}{n:6}{medians({'': work}, args.repeats)[''] * 1e3:11.2f}"
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    if part not in OURS or ks.is_local:
        work()
        if on_gpu:
            line += f"{torch.cuda.max_memory_allocated() >> 20:10}"
        if on_gpu and part in OURS:
            line += f"{replay_seconds(forward, args.repeats) * 1e3:24.2f}"
        print(line, flush=True)
        return
    with results_of() as results:
        served = server_peak(ks, work)
    peak = served + (torch.cuda.max_memory_allocated() if on_gpu else 0)
    line += f"{peak >> 20:10}{served >> 20:12}{results.pop().timing.kernel_us / 1e3:12.2f}"
    print(f"{line}{medians({'': transfer}, args.repeats)[''] * 1e3:14.2f}", flush=True)
    if args.profile:
        with results_of(profile=True) as results:
            work()
        print_profile(results.pop())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--server", help="HOST:PORT, unix:PATH or local; by default $KERNELSERVE_SERVER"
    )
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--blocks", nargs="+", type=int, default=[1, 48])
    parser.add_argument("--sizes", nargs="+", type=int, default=[384, 512, 768, 1024], help="N")
    parser.add_argument("--padding", type=int, default=0, help="how many of the tokens are masked")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="PyTorch's")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--profile", action="store_true", help="also print each sublayer's time")
    args = parser.parse_args()

    torch.set_grad_enabled(False)
    print("part       blocks     N         ms  peak MiB  server MiB  kernels ms  transfers ms")
    for part in args.parts:
        for blocks in args.blocks:
            stack = prepare(part, blocks, args.device)
            for n in args.sizes:
                # A session for each row, so that no other row's memory is counted.
                with kernelserve.connect(args.server, progress=None) as ks:
                    measure(ks, part, stack, n, args)
            del stack


if __name__ == "__main__":
    main()
