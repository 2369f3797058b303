#!/usr/bin/env python3
"""Looks for cliffs: times each interface, and random problems of every operator, beside PyTorch.

Rows are printed as they come, and then the worst again. A ratio is the peer's time over ours.
"""

import argparse
import importlib.util
import math
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from functools import cache, partial
from itertools import count, islice
from pathlib import Path
from typing import NamedTuple

import torch

import interfaces
from call import Call, open_device
from draws import DRAWERS, draw
from draws.problem import Problem
from isolation import Failure, isolated
from measure import row, time_alternating, time_in_turns
from servers import make_certificate, serving

MOST_DIFFERENCE = 0.1  # From the peer's result, by their norms. The selftest is the exact check.
SECONDS_TO_SAMPLE = 0.5  # On a GPU, a slow problem gets fewer samples.
FLOOR_SIDE = 4096  # At most, of the product whose rate gives a floor.
COLUMNS = ("ratio", "µs", "peer µs", "peer", "kernel", "case")

opened = cache(open_device)


class Timing(NamedTuple):
    ours: float  # In µs.
    theirs: float
    peer: str = "PyTorch"
    kernel: str = ""

    @property
    def ratio(self) -> float:
        return self.theirs / self.ours


def time_runs(runs: list[Callable[[], object]], device: str, samples: int) -> list[float]:
    if device == "cpu":
        return [1e3 * ms for ms in time_in_turns(runs, math.ceil(samples / 4))]
    start = time.monotonic()
    for run in runs:
        run()
    torch.cuda.synchronize()
    affordable = SECONDS_TO_SAMPLE / (time.monotonic() - start)
    return time_alternating(runs, min(samples, math.ceil(affordable)))


def time_beside_floor(call: Call, dtype: torch.dtype, device: str, samples: int) -> Timing:
    """PyTorch's copy of as many bytes, or its product of as many FLOPs if that takes longer."""
    source, target = torch.zeros(2, math.ceil(call.bytes / 8), device=device)
    side = min(max(round((call.flops / 2) ** (1 / 3) / 8), 1) * 8, FLOOR_SIDE)
    square = torch.randn(side, side, device=device, dtype=dtype)
    ours, copy, product = time_runs(
        [call, partial(target.copy_, source), partial(torch.mm, square, square)], device, samples
    )
    return Timing(ours, max(copy, product * call.flops / (2 * side**3)), "floor", call.kernel)


def check(ours: torch.Tensor, theirs: torch.Tensor) -> None:
    ours, theirs = ours.float().flatten(), theirs.float().flatten()
    difference, size = float((ours - theirs).norm()), float(theirs.norm())
    if not difference <= MOST_DIFFERENCE * size + 1e-4:  # Also for NaN.
        raise ValueError(f"the result is {difference:.3g} from PyTorch's, whose norm is {size:.3g}")


@torch.no_grad()  # type: ignore[untyped-decorator]
def time_problem(problem: Problem, device: str, samples: int) -> Timing:
    client, _ = opened(device)
    if device != "cpu":
        torch.cuda.set_device(device)
        torch.cuda.empty_cache()  # The engine allocates resident tensors apart from PyTorch.
    torch.manual_seed(0)
    tensors = {name: spec.make(device) for name, spec in problem.inputs.items()}
    if forward := problem.forward:
        given = {name: tensors[name] for name in forward.inputs}
        tensors |= Call(client, forward.op, given, forward.attrs, outputs=forward.outputs).outputs
    call = Call(client, problem.op, tensors, problem.attrs, outputs=problem.outputs)
    client.synchronize()
    dtype = next((x.dtype for x in tensors.values() if x.is_floating_point()), torch.bfloat16)
    if problem.peer is None:
        return time_beside_floor(call, dtype, device, samples)
    try:
        expected = (peer := problem.peer(tensors))()
    except RuntimeError as error:
        print(f"PyTorch failed, so the floor stands in: {error}"[:300], file=sys.stderr)
        return time_beside_floor(call, dtype, device, samples)
    if problem.compared:
        check(call.result(problem.compared), expected)
    del expected
    ours, theirs = time_runs([call, peer], device, samples)
    return Timing(ours, theirs, kernel=call.kernel)


def time_interface(name: str, route: interfaces.Route, rows: int, repeats: int) -> Timing:
    ours, theirs = interfaces.time_call(name, route, rows, repeats)
    return Timing(1e6 * ours, 1e6 * theirs)


def describe(device: str) -> tuple[str, list[str]]:
    client, heading = opened(device)
    return f"{heading}, PyTorch {torch.__version__}", list(client.ops())


def problems(args: argparse.Namespace) -> Iterator[tuple[str, Problem]]:
    """The operators take turns, so that a run which is cut short has met them all."""
    ops = [op for op in sorted(DRAWERS) if re.fullmatch(args.ops, op)]
    for number in count():
        for op in ops:
            problem = draw(op, args.seed, number, 1 << args.size)
            yield f"{number}: `{problem}`", problem


def interface_jobs(args: argparse.Namespace, stack: ExitStack) -> dict[str, Callable[[], Timing]]:
    local = interfaces.Route(args.device, Path(args.program))
    routes = [(name, "in process", local) for name in interfaces.IN_PROCESS]
    names = list(interfaces.TO_A_SERVER)
    if not importlib.util.find_spec("tritonclient"):
        print("KServe is left out, since tritonclient is not installed.")
        names.remove("KServe")
    folder = stack.enter_context(tempfile.TemporaryDirectory())
    for way in ("TCP", "TLS"):
        try:
            pem = make_certificate(folder) if way == "TLS" else None
            server = stack.enter_context(serving(args.program, pem, f"--device={args.device}"))
        except (OSError, subprocess.CalledProcessError) as error:
            print(f"{way} is left out: {error}")
            continue
        route = interfaces.Route(args.device, local.program, server["listen"], pem)
        routes += [(name, way, route) for name in names]
    large = min(1 << args.size, 1 << 23) // interfaces.WIDTH  # KServe's message must hold it.
    jobs: dict[str, Callable[[], Timing]] = {}
    for name, way, route in routes:
        for rows in (8, large):
            repeats = args.samples ** (2 if rows == 8 and name != "the command" else 1)
            case = f"{name}, {way}, {rows * interfaces.WIDTH >> 8} KiB each way"
            jobs[case] = partial(time_interface, name, route, rows, repeats)
    return jobs


def show(case: str, outcome: Timing | Failure) -> None:
    if isinstance(outcome, Failure):
        row(["FAILED", "", "", "", outcome, case])
    else:
        times = (f"{time:.1f}" for time in (outcome.ours, outcome.theirs))
        row([f"{outcome.ratio:#.3g}", *times, outcome.peer, outcome.kernel, case])


def start_table(title: str, columns: tuple[str, ...] = COLUMNS) -> None:
    print(f"\n### {title}\n")
    row(columns)
    row(["---"] * len(columns))


def run_table(
    title: str, jobs: Mapping[str, Callable[[], Timing]], args: argparse.Namespace, deadline: float
) -> bool:
    """False if a job failed."""
    start_table(title)
    outcomes: dict[str, Timing | Failure] = {}
    try:
        for case, outcome in zip(
            jobs, isolated(jobs.values(), args.patience, deadline), strict=False
        ):
            show(case, outcomes.setdefault(case, outcome))
    finally:  # After Ctrl-C too.
        ratios = {case: each.ratio for case, each in outcomes.items() if isinstance(each, Timing)}
        failed = [case for case in outcomes if case not in ratios]
        start_table(f"{title}, the worst first")
        for case in failed + sorted(ratios, key=ratios.__getitem__)[: args.worst]:
            show(case, outcomes[case])
        print(
            f"\n{len(ratios)} timed, {len(failed)} failed, {len(jobs) - len(outcomes)} not reached."
        )
        ours = [each for each in outcomes.values() if isinstance(each, Timing)]
        if beside := [each.ratio for each in ours if each.peer == "PyTorch"]:
            mean = statistics.geometric_mean(beside)
            print(
                f"Geometric mean beside PyTorch: {mean:#.3g} (least {min(beside):#.3g})", flush=True
            )
    return not failed


def list_hopper_fallbacks(drawn: Mapping[str, Problem], program: str) -> None:
    """The largest first, since a portable kernel costs most there."""
    cases = sorted(drawn, key=lambda case: -drawn[case].flops)
    lines = "".join(f"{drawn[case]}\n" for case in cases)
    planner = Path(program).with_name("kernelserve-hopper-plans")
    done = subprocess.run([planner], input=lines, stdout=subprocess.PIPE, text=True, check=True)
    columns = ("GFLOP", "kernel", "why no other", "case")
    start_table("On an H100, a portable kernel although the operator has others", columns)
    for case, line in zip(cases, done.stdout.splitlines(), strict=True):
        kernel, _, reasons = line.partition("\t")
        if reasons:
            row([f"{drawn[case].flops / 1e9:.3g}", kernel, reasons, case])


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--device", default="cuda:0", help="or cpu")
    add("--seed", type=int, default=0)
    add("--problems", type=int, default=500)
    add("--ops", default=".*", help="a regular expression on operators' whole names")
    add("--size", type=int, help="log2 of a tensor's most elements: 28, or 22 on the CPU")
    add("--seconds", type=float, default=480, help="for the whole run")
    add("--patience", type=float, default=45, help="the most seconds for one row")
    add("--samples", type=int, default=10)
    add("--worst", type=int, default=40, help="how many rows to print again")
    add("--only", choices=["interfaces", "operators"])
    add("--hopper-plans", action="store_true", help="list portable kernels instead; needs no GPU")
    found = os.environ.get("KERNELSERVE_PROGRAM", "build/bin/kernelserve")
    add("--program", default=found, help="the path of kernelserve")
    args = parser.parse_args()
    args.size = args.size or (22 if args.device == "cpu" else 28)
    if not any(re.fullmatch(args.ops, op) for op in DRAWERS):
        parser.error(f"--ops matches none of {', '.join(sorted(DRAWERS))}")
    return args


def main() -> int:
    args = parse_arguments()
    start = time.monotonic()
    drawn = dict(islice(problems(args), args.problems))
    if args.hopper_plans:
        list_hopper_fallbacks(drawn, args.program)
        return 0
    # The user's own server, tokens and certificates have no part in this.
    for name in ("SERVER", "TOKEN", "TOKEN_FILE", "TLS_CA", "CLIENT_CERT", "CLIENT_KEY"):
        os.environ.pop(f"KERNELSERVE_{name}", None)
    (about,) = isolated(
        [partial(describe, args.device)], max(args.patience, args.seconds), math.inf
    )
    if isinstance(about, Failure):
        sys.exit(f"cannot open {args.device}: {about}")
    print(f"{about[0]}, seed {args.seed}")
    print(f"Operators that it cannot draw: {', '.join(sorted({*about[1]} - {*DRAWERS})) or 'none'}")
    passed = True
    if args.only != "operators":
        with ExitStack() as stack:
            share = args.seconds if args.only else args.seconds / 3
            passed &= run_table("Interfaces", interface_jobs(args, stack), args, start + share)
    if args.only != "interfaces":
        jobs = {
            case: partial(time_problem, problem, args.device, args.samples)
            for case, problem in drawn.items()
        }
        passed &= run_table("Operators", jobs, args, start + args.seconds)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
