"""Runs jobs in a child process, so that a crash, a hang or a faulted GPU costs only one of them."""

import multiprocessing
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.connection import Connection
from typing import TypeVar

T = TypeVar("T")


class Failure(Exception):
    """Why a job gave no result."""


def _work(jobs: Iterable[Callable[[], object]], parent: Connection) -> None:
    try:
        for job in jobs:
            parent.send(job())
    except Exception as error:  # After a fault, CUDA fails every later call of the process.
        parent.send(Failure(" ".join(f"{type(error).__name__}: {error}".split())[:400]))


def isolated(
    jobs: Iterable[Callable[[], T]], patience: float, deadline: float
) -> Iterator[T | Failure]:
    """Each job's outcome in order, until time.monotonic() passes the deadline.

    It forks, which spares importing PyTorch again. So the caller must not have used a device, a
    client or PyTorch's threads.
    """
    fork, waiting = multiprocessing.get_context("fork"), deque(jobs)
    while waiting and time.monotonic() < deadline:
        ours, theirs = fork.Pipe(duplex=False)
        child = fork.Process(target=_work, args=(waiting, theirs), daemon=True)
        child.start()
        theirs.close()
        try:
            while waiting:
                left = deadline - time.monotonic()
                try:
                    if ours.poll(max(min(patience, left), 0)):
                        outcome = ours.recv()
                    elif left <= patience:
                        return
                    else:
                        outcome = Failure(f"it took more than {patience:g} s")
                except EOFError:
                    child.join()
                    outcome = Failure(f"its process ended with status {child.exitcode}")
                waiting.popleft()
                yield outcome
                if isinstance(outcome, Failure):
                    break
        finally:
            child.kill()
            child.join()
            ours.close()
