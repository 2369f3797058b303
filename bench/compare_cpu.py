#!/usr/bin/env python3
"""Times the CPU kernels beside NumPy and PyTorch, and prints a Markdown table per suite.

Both sides get one thread for each CPU that the process may use; choose them with taskset.
"""

import argparse
import os
import re
import statistics
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention

from call import Call, open_device
from measure import Case, accuracy_rule, row, time_in_turns
from suites import trimul

CHECKED_ROWS = slice(None, None, 61)
THREAD_SETTINGS = [f"{name}_NUM_THREADS" for name in ("OMP", "MKL", "OPENBLAS")]


def gemm_case(m: int, n: int, k: int, trans_b: bool, dtype: torch.dtype) -> Case:
    a, b = torch.randn(m, k, dtype=dtype), torch.randn((n, k) if trans_b else (k, n), dtype=dtype)
    right, out = b.T if trans_b else b, torch.empty(m, n, dtype=dtype)
    name, peer = "PyTorch", partial(torch.mm, a, right, out=out)
    if dtype == torch.float32:
        name, peer = "NumPy", partial(np.matmul, a.numpy(), right.numpy(), out=out.numpy())
    peer()
    exact = a[CHECKED_ROWS].double() @ right.double()
    plain = out[CHECKED_ROWS].clone()
    return Case(
        name=f"{m}×{n}×{k} {'nt' if trans_b else 'nn'}",
        op="gemm",
        inputs={"a": a, "b": b},
        attrs={"trans_b": trans_b},
        peers={name: peer},
        check=accuracy_rule(exact, plain, lambda out: out[CHECKED_ROWS]),
    )


def gemm_cases(dtype: torch.dtype) -> Iterator[Case]:
    for side in (1024, 2048, 4096):
        yield gemm_case(side, side, side, trans_b=False, dtype=dtype)
    for m, n, k in ((2048, 2048, 2048), (1000, 3000, 5000), (128, 7168, 7168), (16, 14336, 4096)):
        yield gemm_case(m, n, k, trans_b=True, dtype=dtype)


def attention_case(tokens: int, dim: int, causal: bool, dtype: torch.dtype) -> Case:
    q, k, v = (torch.randn(1, 8, tokens, dim, dtype=dtype) for _ in range(3))
    hidden = torch.full((tokens, tokens), causal).triu(1)[CHECKED_ROWS]

    def attend(precision: torch.dtype) -> torch.Tensor:
        scores = q[:, :, CHECKED_ROWS].to(precision) @ k.to(precision).mT * dim**-0.5
        return scores.masked_fill(hidden, -torch.inf).softmax(-1) @ v.to(precision)

    kind = "f32" if dtype == torch.float32 else "bf16"
    return Case(
        name=f"S={tokens} D={dim} {'causal' if causal else 'full'} {kind}",
        op="attention",
        inputs={"q": q, "k": k, "v": v},
        attrs={"layout": "bhsd", "causal": causal},
        peers={"PyTorch": partial(scaled_dot_product_attention, q, k, v, is_causal=causal)},
        check=accuracy_rule(
            attend(torch.float64), attend(dtype), lambda out: out[:, :, CHECKED_ROWS]
        ),
    )


def attention_cases(dtype: torch.dtype) -> Iterator[Case]:
    for tokens, dim in ((1024, 64), (4096, 64), (1024, 128), (4096, 128)):
        for causal in (False, True):
            yield attention_case(tokens, dim, causal, dtype)


def trimul_cases() -> Iterator[Case]:
    for n, d, masked in ((128, 128, False), (256, 128, False), (256, 384, True), (512, 128, False)):
        inputs = trimul.make_inputs(n, 1, d, masked, gate_after=False, device="cpu")
        yield trimul.make_case(f"N={n} D={d}{' mask' if masked else ''}", inputs)


SUITES: dict[str, Callable[[], Iterator[Case]]] = {
    "gemm": partial(gemm_cases, torch.float32),
    "gemm_bf16": partial(gemm_cases, torch.bfloat16),
    "attention": partial(attention_cases, torch.float32),
    "attention_bf16": partial(attention_cases, torch.bfloat16),
    "trimul": trimul_cases,
}


def run_suite(client: Any, cases: Iterator[Case]) -> bool:
    """False if a result is wrong."""
    ratios: list[float] = []
    passed = True
    for case in cases:
        name, peer = next(iter(case.peers.items()))
        assert callable(peer)
        if not ratios:
            row(["case", "kernel", "ms", "GFLOP/s", f"{name} ms", "ratio", "error / allowed"])
            row(["---"] * 7)
        call = Call(client, case.op, case.inputs, case.attrs)
        error = case.check(call.result())
        passed &= error <= 1
        ours, theirs = time_in_turns([call, peer])
        ratios.append(theirs / ours)
        cells = [f"{ours:.1f}", f"{call.flops / ours / 1e6:.0f}", f"{theirs:.1f}"]
        verdict = f"{error:.2f}" if error <= 1 else f"WRONG {error:.3g}"
        row([case.name, call.kernel, *cells, f"{ratios[-1]:.2f}", verdict])
    if ratios:
        print(f"\nGeometric mean: {statistics.geometric_mean(ratios):.2f}")
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"of {', '.join(SUITES)}")
    parser.add_argument("--cases", default="", help="a regular expression on case names")
    arguments = parser.parse_args()
    for suite in set(arguments.suites) - set(SUITES):
        parser.error(f"unknown suite {suite!r}; the suites are {', '.join(SUITES)}")
    for setting in {*THREAD_SETTINGS, "KERNELSERVE_CPU_THREADS"} & set(os.environ):
        parser.error(f"unset {setting}, or the two sides get different threads")
    threads = len(os.sched_getaffinity(0))
    torch.set_num_threads(threads)
    client, heading = open_device("cpu")
    print(f"{heading}, {threads} threads")
    print(f"NumPy {np.__version__}, PyTorch {torch.__version__}")
    passed = True
    for suite in arguments.suites or SUITES:
        print(f"\n### {suite}\n")
        torch.manual_seed(0)
        cases = (case for case in SUITES[suite]() if re.search(arguments.cases, case.name))
        passed &= run_suite(client, cases)
    return 0 if passed else 1


if __name__ == "__main__":
    with torch.no_grad():
        sys.exit(main())
