"""Reports on chunked transfers."""

import sys
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Progress:
    """The state of one tensor's transfer. In the last report, `done` equals `total`."""

    direction: Literal["upload", "download"]
    done: int
    total: int
    seconds: float


def print_progress(progress: Progress) -> None:
    """Keeps one line of a terminal up to date, from a transfer's second second."""
    if progress.seconds < 1 or sys.stderr is None or not sys.stderr.isatty():
        return
    print(
        f"\rkernelserve: {progress.direction} {progress.done >> 20} of {progress.total >> 20} MiB,"
        f" {progress.done / progress.seconds / 1e6:.0f} MB/s\x1b[K",
        end="\n" if progress.done == progress.total else "",
        file=sys.stderr,
        flush=True,
    )
