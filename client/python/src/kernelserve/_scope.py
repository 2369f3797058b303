"""The deadline, cancellation and metadata that the RPCs of one call share."""

import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from kernelserve import _errors

_LONGEST_SECONDS = 1e8  # gRPC takes a far larger timeout as one that has passed.
_TRACEPARENT = re.compile(r"[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}")


class Cancellation:
    """Cancels RPCs from another thread, including those that start later."""

    def __init__(self) -> None:
        self.cancelled = threading.Event()
        self._lock = threading.Lock()
        self._calls: list[Any] = []

    def watch(self, call: Any) -> Any:
        with self._lock:
            self._calls.append(call)
            if self.cancelled.is_set():
                call.cancel()
        return call

    def forget(self, call: Any) -> None:
        with self._lock:
            self._calls.remove(call)

    def cancel(self) -> None:
        with self._lock:
            self.cancelled.set()
            for call in self._calls:
                call.cancel()


# Set where the asyncio client runs a blocking call.
CANCELLATION: ContextVar[Cancellation | None] = ContextVar("cancellation", default=None)


class Scope:
    def __init__(
        self, timeout: float | None, session: str = "", traceparent: str | None = None
    ) -> None:
        if traceparent and not (
            isinstance(traceparent, str) and _TRACEPARENT.fullmatch(traceparent)
        ):
            raise _errors.InvalidArgument(
                f"traceparent is {traceparent!r}; expected W3C's form, 00-TRACE_ID-SPAN_ID-FLAGS"
            )
        self.session = session
        self.traceparent = traceparent
        self.cancellation = CANCELLATION.get()
        # Set once a request that changes a tensor has been sent. The call is then never repeated.
        self.has_changed = False
        self.spin_seconds = 0.0  # How long a link polls for a reply before it sleeps.
        self._end = None if timeout is None else time.monotonic() + min(timeout, _LONGEST_SECONDS)

    def remaining(self) -> float | None:
        return None if self._end is None else max(self._end - time.monotonic(), 0)

    @property
    def is_cancelled(self) -> bool:
        return self.cancellation is not None and self.cancellation.cancelled.is_set()

    def sleep(self, seconds: float) -> None:
        if self.cancellation is None:
            time.sleep(seconds)
        elif self.cancellation.cancelled.wait(seconds):
            raise _errors.Cancelled("the call was cancelled")

    @contextmanager
    def holding(self, lock: Any, purpose: str) -> Iterator[None]:
        """For a lock that other threads hold during RPCs."""
        remaining = self.remaining()
        if not lock.acquire(timeout=-1 if remaining is None else remaining):
            raise _errors.DeadlineExceeded(f"timed out while {purpose}")
        try:
            yield
        finally:
            lock.release()
