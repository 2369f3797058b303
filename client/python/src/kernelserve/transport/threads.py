"""Threads that may be started and awaited under Ctrl-C.

A KeyboardInterrupt can land between any two Python statements. Inside `Thread.start`, `Event` or
`Future` it can leave a lock held for good, so the caller's thread uses only primitives that are
written in C: `Lock`, `RLock` and `SimpleQueue`.
"""

import _thread
import threading
from collections.abc import Callable


class Task:
    """Work on a thread of its own, which goes on if the caller stops waiting for it."""

    def __init__(self, work: Callable[[], object]) -> None:
        self._failures: list[BaseException] = []
        self._running = threading.Lock()
        self._running.acquire()
        thread = threading.Thread(None, self._run, "kernelserve", (work,), daemon=True)
        _thread.start_new_thread(thread.start, ())

    def wait(self, seconds: float) -> bool:
        """Whether the work has ended, which is said once. Raises what the work raised."""
        if not self._running.acquire(timeout=seconds):
            return False
        if self._failures:
            # Kept here, the exception would form a cycle that holds the caller's tensors.
            raise self._failures.pop()
        return True

    def _run(self, work: Callable[[], object]) -> None:
        try:
            work()
        except BaseException as failure:
            self._failures.append(failure)
        finally:
            self._running.release()
            del self  # A failure's traceback holds this frame.
