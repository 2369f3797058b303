"""The state that the RPCs of one call share: deadline, cancellation, metadata and clean-up."""

import random
import re
import threading
import time
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar

from kernelserve import _errors

T = TypeVar("T")

BACKGROUND_SECONDS = 5.0  # The timeout of an RPC that the user did not ask for.
_LONGEST_SECONDS = 1e8  # gRPC takes a far larger timeout as one that has passed.
_LONGEST_BACKOFF_SECONDS = 10.0
_POLL_SECONDS = 0.02  # How soon a waiting call notices its cancellation.
_TRACEPARENT = re.compile(r"[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}")


class Cancellation:
    """Cancels RPCs from another thread, including those that start later."""

    def __init__(self) -> None:
        self.is_cancelled = False
        self._lock = threading.Lock()
        self._watched: set[Any] = set()

    def watch(self, rpc: Any) -> Any:
        """Takes anything that has a `cancel` method, and gives it back."""
        with self._lock:
            self._watched.add(rpc)
            if self.is_cancelled:
                rpc.cancel()
        return rpc

    def forget(self, rpc: Any) -> None:
        with self._lock:
            self._watched.discard(rpc)

    def cancel(self) -> None:
        with self._lock:
            self.is_cancelled = True
            for rpc in self._watched:
                rpc.cancel()
            self._watched.clear()


# The asyncio client sets this on the thread that runs a blocking call.
CANCELLATION: ContextVar[Cancellation | None] = ContextVar("cancellation", default=None)


class Call:
    """One call of a client's method, which may take several attempts and many RPCs.

    Ctrl-C can skip any `finally`. So an attempt records what it is about to take, in `cleanups`,
    `release_keys` and `temporaries`, and `Replica.finish` gives all of that back.
    """

    may_have_run = False  # A request was sent, and nothing proves that it did not run.
    may_have_changed = False  # That request changes a tensor, so the call is never repeated.
    is_output_unsafe = False  # The server may still write to the caller's memory.
    is_stream = False  # Its attempt outlasts `Balancer.perform`, so its reader must finish it.
    spin = (0.0, 0.0)  # Between these seconds after a request, its reply is polled for.
    _backoffs = 0

    def __init__(
        self,
        timeout: float | None,
        session: str = "",
        cancellation: Cancellation | None = None,
        traceparent: str | None = None,
        retries: int = 0,
    ) -> None:
        if traceparent and not (
            isinstance(traceparent, str) and _TRACEPARENT.fullmatch(traceparent)
        ):
            raise _errors.InvalidArgument(
                f"traceparent is {traceparent!r}; expected W3C's form, 00-TRACE_ID-SPAN_ID-FLAGS"
            )
        self.session = session
        self.cancellation = cancellation
        self.traceparent = traceparent
        self.cleanups: list[Callable[[], None]] = []  # Each must bear being called again.
        self.release_keys: list[str] = []  # Their tensors are released if the attempt fails.
        self.temporaries: list[str] = []  # Handles that are released however it ends.
        self._retries = retries
        self._end = None if timeout is None else time.monotonic() + min(timeout, _LONGEST_SECONDS)

    def remaining(self) -> float | None:
        return None if self._end is None else max(self._end - time.monotonic(), 0)

    @property
    def is_cancelled(self) -> bool:
        return self.cancellation is not None and self.cancellation.is_cancelled

    def wait(self, is_ready: Callable[[float], bool], purpose: str) -> None:
        """Calls `is_ready`, which may block for the seconds that it gets, until it says yes."""
        while not is_ready(_POLL_SECONDS):
            if self.is_cancelled:
                raise _errors.Cancelled("the call was cancelled")
            if self.remaining() == 0:
                raise _errors.DeadlineExceeded(f"timed out while {purpose}")

    def sleep(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        while (left := end - time.monotonic()) > 0:
            if self.is_cancelled:
                raise _errors.Cancelled("the call was cancelled")
            time.sleep(min(left, _POLL_SECONDS))

    def back_off(self, hint: float | None) -> bool:
        """Waits out a refusal. False, at once, if the call should fail instead."""
        if hint is None or hint > _LONGEST_BACKOFF_SECONDS or self._backoffs >= self._retries:
            return False
        seconds = min(hint * 2 ** min(self._backoffs, 20), _LONGEST_BACKOFF_SECONDS)
        seconds *= random.uniform(1, 1.5)  # The jitter parts clients that were refused together.
        remaining = self.remaining()
        if remaining is not None and seconds >= remaining:
            return False
        self.sleep(seconds)
        self._backoffs += 1
        return True

    def under(self, lock: Any, purpose: str, work: Callable[[], T]) -> T:
        """Does the work under an `RLock` that other threads hold during RPCs."""
        try:
            self.wait(lambda seconds: lock.acquire(timeout=seconds), purpose)
            return work()
        finally:
            # Only the lock knows whether an interrupt came before or after it was acquired.
            # `suppress` would run Python code, and so could be interrupted, ahead of the release.
            try:  # noqa: SIM105
                lock.release()
            except RuntimeError:
                pass
