#!/usr/bin/env python3
"""Times our kernels beside their peers on one GPU, and prints a Markdown table per suite.

Each result is checked before it is timed. A ratio is the peer's time over ours. A suite is a
function in suites/ that yields measure.Case objects: gemm.py's cases() is the suite gemm, and its
tiny_cases() is gemm_tiny.
"""

import argparse
import importlib
import re
import statistics
import sys
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import kernelserve
import torch

from call import Call, configs, open_device
from measure import Case, OwnPeer, row, time_alternating, time_launches

Suite = Callable[[], Iterable[Case]]
HERE = Path(__file__).resolve().parent
SUITES: dict[str, Suite] = {
    f"{path.stem}_{name}".removesuffix("_cases"): cases
    for path in sorted((HERE / "suites").glob("[a-z]*.py"))
    for name, cases in vars(importlib.import_module(f"suites.{path.stem}")).items()
    if re.fullmatch(r"([a-z]\w*_)?cases", name)
}
RATE_SCALE = {"TFLOP/s": 1e-6, "GB/s": 1e-3}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"of {', '.join(SUITES)}")
    parser.add_argument("--cases", default="", help="a regular expression on case names")
    parser.add_argument("--kernel", action="append", help="instead of the suite's; repeatable")
    parser.add_argument("--sweep", action="store_true", help="time every configuration too")
    parser.add_argument("--launches", action="store_true", help="time each launch of ours")
    parser.add_argument("--no-peers", action="store_true", help="time ours alone")
    parser.add_argument("--skip-peer", action="append", default=[], metavar="NAME")
    arguments = parser.parse_args()
    for suite in set(arguments.suites) - set(SUITES):
        parser.error(f"unknown suite {suite!r}; the suites are {', '.join(SUITES)}")
    return arguments


class Table:
    """Runs one suite's cases, and prints a row for each kernel."""

    def __init__(self, client: Any, arguments: argparse.Namespace) -> None:
        self._client = client
        self._arguments = arguments
        self._header: list[str] = []
        self._firsts: list[tuple[float, float | None]] = []  # The first kernel's time and ratio.
        self.failures = 0

    def _plan(self, case: Case) -> list[Call]:
        kernels = self._arguments.kernel or [case.kernel]
        plan = partial(Call, self._client, case.op, case.inputs, case.attrs, outputs=case.outputs)
        # Only one may share, or its result could pass for that of the next.
        calls = [plan(kernels[0], out=case.out), *map(plan, kernels[1:])]
        if self._arguments.sweep:
            for config in configs(self._client, case.op, calls[0].kernel.split(":")[0]):
                try:
                    calls.append(plan(config))
                except kernelserve.Error as error:
                    if error.reason != "KERNEL_DECLINED":
                        raise
        return calls

    def _runnable(
        self, peer: Callable[[], object] | OwnPeer | list[OwnPeer]
    ) -> Callable[[], object]:
        if isinstance(peer, list):
            calls = [self._runnable(one) for one in peer]
            return lambda: [call() for call in calls]
        if isinstance(peer, OwnPeer):
            return Call(self._client, peer.op, peer.inputs, peer.attrs, peer.kernel)
        return peer

    def _start(self, case: Case, peers: list[str]) -> None:
        header = ["case", "kernel", "µs", case.unit, *(f"{peer} µs" for peer in peers)]
        header += ["ratio", "error / allowed", "workspace MiB"]
        if self._arguments.launches:
            header.append("launches µs")
        if header != self._header:
            self._header = header
            print()
            row(header)
            row("---" for _ in header)

    def add(self, case: Case) -> None:
        calls = self._plan(case)
        errors = [case.check(call.result(case.output)) for call in calls]
        skipped = case.peers if self._arguments.no_peers else self._arguments.skip_peer
        peers = {name: run for name, run in case.peers.items() if name not in skipped}
        times = time_alternating([*calls, *map(self._runnable, peers.values())], case.samples)
        peer_times = times[len(calls) :]
        self._start(case, list(peers))
        for call, error, time in zip(calls, errors, times, strict=False):
            passed = error <= 1  # False for NaN.
            self.failures += not passed
            ratio = peer_times[0] / time if peer_times else None
            slow = call is calls[0] and ratio is not None and ratio < case.least_ratio
            self.failures += slow
            if call is calls[0]:
                self._firsts.append((time, ratio))
            work = case.work or (call.flops if case.unit == "TFLOP/s" else call.bytes)
            cells = [case.name, call.kernel, f"{time:.1f}"]
            cells.append(f"{work / time * RATE_SCALE[case.unit]:.0f}")
            cells += [f"{peer:.1f}" for peer in peer_times]
            cells.append(("SLOW " if slow else "") + (f"{ratio:.2f}" if ratio else ""))
            cells.append(f"{error:.2f}" if passed else f"WRONG {error:.3g}")
            cells.append(f"{call.scratch_bytes / 2**20:.0f}")
            if self._arguments.launches:
                cells.append(", ".join(f"{name} {us:.1f}" for name, us in time_launches(call)))
            row(cells)

    def finish(self) -> None:
        if not self._firsts:
            return
        summary = f"{statistics.geometric_mean(time for time, _ in self._firsts):.1f} µs"
        if ratios := [ratio for _, ratio in self._firsts if ratio]:
            summary += f", ratio {statistics.geometric_mean(ratios):.3f} (least {min(ratios):.2f})"
        print(f"\nGeometric mean: {summary}", flush=True)


def main() -> int:
    arguments = parse_arguments()
    if not torch.cuda.is_available():
        sys.exit("compare.py needs a GPU, and a PyTorch built for CUDA")
    client, heading = open_device("cuda:0")
    print(f"{heading}, PyTorch {torch.__version__}, CUDA {torch.version.cuda}")
    failures = 0
    for suite in arguments.suites or SUITES:
        print(f"\n### {suite}")
        torch.manual_seed(0)
        table = Table(client, arguments)
        for case in SUITES[suite]():
            if re.search(arguments.cases, case.name):
                table.add(case)
        table.finish()
        failures += table.failures
    return 1 if failures else 0


if __name__ == "__main__":
    with torch.no_grad():
        sys.exit(main())
