#!/usr/bin/env python3
"""Measures shared memory and CUDA IPC from Python, against a server on a Unix socket.

`rate` moves a tensor from and to a shared array, beside pinned copies on the server's GPU, or
beside memcpy if it has none. `trimul` times kernelserve.torch on CUDA tensors, beside its kernel
time plus a bare grpcio echo.
"""

import argparse
import os
import statistics
from functools import partial
from typing import Any

import kernelserve
import numpy as np

from python_timing import Work, bare_echo, medians


def plain_copies(ks: Any, size: int) -> tuple[str, Work, Work]:
    """The baseline's name, and its copies to and from the device."""
    if ks.info()["device"]["id"] == "cpu":
        a, b = np.ones(size, np.uint8), np.ones(size, np.uint8)
        return "memcpy", partial(np.copyto, a, b), partial(np.copyto, b, a)
    import torch

    host = torch.ones(size, dtype=torch.uint8).pin_memory()
    device = host.cuda()
    return "pinned PCIe", partial(device.copy_, host), partial(host.copy_, device)


def rate(ks: Any, args: argparse.Namespace) -> None:
    source, back = (kernelserve.shared_array(args.mib << 17, "i64") for _ in range(2))
    source[:] = np.arange(source.size)
    tensor = ks.put(source)
    if not np.array_equal(tensor.numpy(out=back), source):
        raise SystemExit("the download differs from the upload")
    if ks.info()["usage"]["regions"] < 2:
        raise SystemExit("the arrays were copied, not shared")
    baseline, up, down = plain_copies(ks, source.nbytes)
    for name, ours, theirs in [
        ("upload", partial(ks.put, source), up),
        ("download", partial(tensor.numpy, out=back), down),
    ]:
        shared, plain = medians({"ours": ours, "theirs": theirs}, args.repeats).values()
        print(
            f"{name:9}{source.nbytes / shared / 1e9:6.1f} GB/s;"
            f" {baseline} {source.nbytes / plain / 1e9:.1f} GB/s; {plain / shared:.0%}"
        )


def trimul(ks: Any, args: argparse.Namespace) -> None:
    import torch

    from suites.trimul import alphafold_case

    case = alphafold_case(args.tokens, incoming=False)
    weights = dict(case.inputs)
    x, mask = weights.pop("x"), weights.pop("mask")
    module = kernelserve.torch.TriMul(weights, direction="outgoing", client=ks).cuda()
    with torch.inference_mode():
        out = module(x, mask)
        if ks.info()["usage"]["regions"] == 0:
            raise SystemExit("the tensors were copied, not shared")
        if (error := case.check(out)) > 1:
            raise SystemExit(f"the result is wrong: {error:.2f} of the tolerance")
        # The kernel's own time is that on packed weights, so packing counts against the call.
        resident = {name: ks.put(weight) for name, weight in weights.items()}
        run = partial(ks.run, "trimul", {"x": x, "mask": mask, **resident}, out=out, **case.attrs)
        results = []
        works: dict[str, Work] = {
            "bare grpcio echo": bare_echo(ks.address),
            "run, resident weights": lambda: results.append(run()),
            "TriMul module": partial(module, x, mask),
        }
        times = {name: 1e6 * taken for name, taken in medians(works, args.repeats).items()}
    kernel = statistics.median(result.kernel_us for result in results)
    echo = times.pop("bare grpcio echo")
    print(f"{case.name}: {results[-1].kernel} {kernel:.0f} µs; bare grpcio echo {echo:.0f} µs")
    for name, taken in times.items():
        print(f"{name:23}{taken:7.0f} µs, {taken - kernel - echo:+.0f} µs beyond those two")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["rate", "trimul"])
    socket = os.environ.get("KERNELSERVE_SOCKET")
    parser.add_argument("--socket", default=socket, required=not socket, help="the server's")
    parser.add_argument("--mib", type=int, default=1024)
    parser.add_argument("--tokens", type=int, default=1024, help="TriMul's N")
    parser.add_argument("--repeats", type=int, default=20)
    args = parser.parse_args()
    with kernelserve.connect(f"unix:{args.socket}") as ks:
        print(ks.info()["device"]["name"])
        (rate if args.what == "rate" else trimul)(ks, args)


if __name__ == "__main__":
    main()
