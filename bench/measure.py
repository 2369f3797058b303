"""The timing methods for a GPU and for the CPU, and the check that comes before them."""

import re
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import torch

from call import Attrs

WARMUPS = 3
EVICTION_BYTES = 256 << 20
HEAD_START = 100  # Evictions, which the host enqueues much faster than they run.

# Takes our output, and gives the share of the tolerance that it uses; at most 1 passes.
Check = Callable[[torch.Tensor], float]


@dataclass
class OwnPeer:
    """A peer that is another of our kernels."""

    op: str
    inputs: Mapping[str, torch.Tensor]
    attrs: Attrs
    kernel: str


@dataclass
class Case:
    """One row of a table: a problem, the peers that also solve it, and its check."""

    name: str
    op: str
    inputs: Mapping[str, torch.Tensor]
    # Ratios are against the first. The calls of a list run in turn.
    peers: Mapping[str, Callable[[], object] | OwnPeer | list[OwnPeer]]
    check: Check
    attrs: Attrs = field(default_factory=dict)
    kernel: str = ""
    samples: int = 20
    unit: str = "TFLOP/s"  # Or "GB/s".
    work: float | None = None  # FLOPs or bytes, where not the operator's own count.
    output: str = "out"  # The one that the check takes.
    outputs: Sequence[str] | None = None  # If they are not the operator's usual ones.
    least_ratio: float = 0  # A lower one fails the run.
    # The peer's output buffer, for ours to share, so that both touch the same addresses.
    out: torch.Tensor | None = None


def row(cells: Iterable[object]) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def random_tensor(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def time_alternating(runs: Sequence[Callable[[], object]], samples: int) -> list[float]:
    """Each run's median in µs. They take turns, so that all see the same clocks."""
    eviction = torch.empty(EVICTION_BYTES, dtype=torch.uint8, device="cuda")
    events: list[list[tuple[torch.cuda.Event, torch.cuda.Event]]] = [[] for _ in runs]
    for sample in range(WARMUPS + samples):
        # Puts the host ahead. If the device caught up, a run would be timed with its dispatch.
        for _ in range(HEAD_START if sample == WARMUPS else 0):
            eviction.zero_()
        # A place in the order can be worth 0.6 µs, even to the same call, so the order flips.
        for run, taken in list(zip(runs, events, strict=True))[:: -1 if sample % 2 else 1]:
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            eviction.zero_()
            start.record()
            run()
            end.record()
            taken.append((start, end))
    torch.cuda.synchronize()
    return [
        1e3 * statistics.median(start.elapsed_time(end) for start, end in taken[WARMUPS:])
        for taken in events
    ]


def wait_until_idle() -> None:
    """A library's threads spin for a while after a call, and would slow the next one's."""
    pause = 0.02
    for _ in range(25):
        used = time.process_time()
        time.sleep(pause)
        if time.process_time() - used < pause / 10:
            return


def time_in_turns(runs: Sequence[Callable[[], object]], turns: int = 4) -> list[float]:
    """Each run's best time in ms on the CPU, since other work on the machine only adds to one."""
    times: list[list[float]] = [[] for _ in runs]
    for _ in range(turns):
        for run, taken in zip(runs, times, strict=True):
            wait_until_idle()
            for _ in range(2):  # The first also wakes the threads.
                start = time.perf_counter()
                run()
                taken.append(1e3 * (time.perf_counter() - start))
    return [min(taken) for taken in times]


def time_launches(
    run: Callable[[], object], samples: int = 5, ours_only: bool = True
) -> list[tuple[str, float]]:
    """The median µs of each GPU kernel inside `run`, in order, from the profiler."""
    eviction = torch.empty(EVICTION_BYTES, dtype=torch.uint8, device="cuda")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(samples):
            eviction.zero_()
            run()
        torch.cuda.synchronize()
    spans = sorted(
        (event.time_range.start, event.time_range.end, event.name)
        for event in profile.events()
        if event.device_type.name == "CUDA"
        and "FillFunctor<unsigned char>" not in event.name  # The eviction.
        and ("kernelserve::" in event.name or not ours_only)
    )
    times: dict[str, list[float]] = {}
    earlier_end = 0.0
    for start, end, name in spans:
        # A kernel that starts early only waits until the one before it ends.
        short = re.split("[<(]", name.replace("(anonymous namespace)", ""))[0].split("::")[-1]
        times.setdefault(short, []).append(end - max(start, earlier_end))
        earlier_end = end
    return [
        (name, sum(t) / samples if len(t) > samples else statistics.median(t))
        for name, t in times.items()
    ]


def accuracy_rule(
    exact: torch.Tensor,
    plain: torch.Tensor,
    select: Callable[[torch.Tensor], torch.Tensor] = lambda out: out,
) -> Check:
    """At most twice the plain computation's error, plus one rounding step of the output.

    `exact` and `plain` may cover just the part of the output that `select` picks.
    """
    step = torch.finfo(plain.dtype).eps * exact.abs().max()
    allowed = 2 * (plain.double() - exact).abs().max() + step
    return lambda out: float((select(out).double() - exact).abs().max() / allowed)
