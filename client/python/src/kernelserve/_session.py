"""A client's session: keeps it alive, renews it, and frees the tensors that were dropped."""

import atexit
import os
import queue
import threading
from collections import deque
from contextlib import suppress

from kernelserve import _errors
from kernelserve._connection import Connection, Scope

_CHORE_SECONDS = 5.0
_RELEASE_BATCH = 10_000


class Session:
    def __init__(self, connection: Connection, joined: str | None, idle_seconds: float) -> None:
        self.name = joined or ""
        self._connection = connection
        self._owned = joined is None
        self._idle_seconds = idle_seconds
        self._process = os.getpid()
        self._opening = threading.Lock()
        self._collecting = threading.Lock()
        self._dropped: deque[str] = deque()
        # True asks for chores, and False for the end. Finalisers may use a SimpleQueue.
        self._signals: queue.SimpleQueue[bool] = queue.SimpleQueue()

    def start(self, timeout: float) -> None:
        scope = self.scope(timeout)
        if not self._owned:
            self._connection.call("ListTensors", scope)
        threading.Thread(target=self._do_chores, name="kernelserve", daemon=True).start()
        atexit.register(self.close)

    def scope(self, timeout: float | None) -> Scope:
        """The scope of one call, in a new session if the last one was lost."""
        if os.getpid() != self._process:
            raise _errors.Error("a client cannot cross a fork; use the 'spawn' start method")
        scope = Scope(timeout)
        with self._opening:
            if self._owned and not self.name:
                opened = self._connection.call(
                    "OpenSession", scope, idle_seconds=self._idle_seconds
                )
                self.name, self._idle_seconds = opened.session, opened.idle_seconds
            scope.session = self.name
        return scope

    def note_loss(self, name: str) -> None:
        with self._opening:
            if self._owned and self.name == name:
                self.name = ""

    def drop(self, handle: str) -> None:
        """Has a tensor released soon. Takes no lock, so that the garbage collector may call it."""
        self._dropped.append(handle)
        self._signals.put(True)

    def collect(self, scope: Scope) -> None:
        """Returns once the tensors dropped so far are released."""
        remaining = scope.remaining()
        if not self._collecting.acquire(timeout=-1 if remaining is None else remaining):
            raise _errors.DeadlineExceeded("timed out while releasing tensors")
        try:
            while count := min(len(self._dropped), _RELEASE_BATCH):
                handles = [self._dropped.popleft() for _ in range(count)]
                try:
                    with suppress(_errors.NotFound):
                        self._connection.call("ReleaseTensors", scope, handles=handles)
                except BaseException:
                    self._dropped.extend(handles)
                    raise
        finally:
            self._collecting.release()

    def _do_chores(self) -> None:
        while True:
            try:
                if not self._signals.get(timeout=self._idle_seconds / 4):
                    return self.close()
                idle = False
            except queue.Empty:
                idle = True
            with suppress(_errors.Error):
                scope = Scope(_CHORE_SECONDS, self.name)
                self.collect(scope)
                if idle and self._owned and self.name:
                    self._connection.call("ReleaseTensors", scope)  # Of nothing: a sign of life.

    def abandon(self) -> None:
        """Has the session closed soon. Safe in a finaliser."""
        self._signals.put(False)

    def close(self) -> None:
        if self._connection.closed or os.getpid() != self._process:
            return
        # A session that the server cannot be told about expires by itself.
        with suppress(_errors.Error):
            scope = Scope(_CHORE_SECONDS, self.name)
            if not self._owned:
                self.collect(scope)
            elif self.name:
                self._connection.call("CloseSession", scope)
        self._connection.close()
        self.abandon()
        atexit.unregister(self.close)
