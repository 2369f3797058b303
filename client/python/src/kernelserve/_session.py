"""A client's session on one server: keeps it alive, renews it, and frees what was dropped."""

import atexit
import os
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import NamedTuple

from kernelserve import _errors, _wire
from kernelserve._connection import Connection
from kernelserve._scope import Scope

CHORE_SECONDS = 5.0
_TICK_SECONDS = 1.0
_RELEASE_BATCH = 10_000


class Schema(NamedTuple):
    """What a client must know of an operator."""

    in_place: Collection[str] = ()
    outputs: Sequence[str] = ()  # Those that it gives unasked.


class Session:
    """Opens at its first use. A thread does its `chores` every second."""

    def __init__(self, connection: Connection, joined: str | None, idle_seconds: float) -> None:
        self.name = joined or ""
        self.connection = connection
        self.server: _wire.Message = None  # ServerInfo's answer, as the session opened.
        self.chores: list[Callable[[Scope], None]] = []
        self._schemas: dict[str, Schema] | None = None
        self._owned = joined is None
        self._idle_seconds = idle_seconds
        self._process = os.getpid()
        self._is_open = False
        self._opening = threading.Lock()
        self._collecting = threading.Lock()
        self._tensors: deque[str] = deque()
        self._regions: deque[str] = deque()
        # True asks for a collection, and False for the end. Finalisers may use a SimpleQueue.
        self._signals: queue.SimpleQueue[bool] = queue.SimpleQueue()

    def start(self) -> None:
        threading.Thread(target=self._work, name="kernelserve", daemon=True).start()
        atexit.register(self.close)

    def enter(self, scope: Scope) -> None:
        """Puts a call in this session, or in a new one if it was lost."""
        if os.getpid() != self._process:
            raise _errors.Error("a client cannot cross a fork; use the 'spawn' start method")
        if not self._is_open:
            with scope.holding(self._opening, "opening a session"):
                if not self._is_open:
                    self._open(scope)
        scope.session = self.name
        self.collect(scope)

    def note_loss(self, name: str) -> None:
        with self._opening:
            if self.name == name:
                self._is_open = False

    def schema(self, op: str, scope: Scope) -> Schema:
        """An unknown operator's is empty, so that the server gets to refuse it."""
        if (schemas := self._schemas) is None:
            schemas = self._schemas = {
                listed.name: Schema(
                    {entry.name for entry in listed.inputs if entry.in_place},
                    [entry.name for entry in listed.outputs if not entry.on_request],
                )
                for listed in self.connection.call("ListOps", scope).ops
            }
        return schemas.get(op, Schema())

    def drop(self, handle: str) -> None:
        """Has a tensor released soon. Takes no lock, so that the garbage collector may call it."""
        self._tensors.append(handle)
        self._signals.put(True)

    def drop_region(self, name: str) -> None:
        """As `drop`."""
        self._regions.append(name)
        self._signals.put(True)

    def collect(self, scope: Scope) -> None:
        """Returns once everything dropped so far is freed."""
        if self._tensors or self._regions or self._collecting.locked():
            with scope.holding(self._collecting, "releasing tensors"):
                self._free(self._tensors, "ReleaseTensors", "handles", scope)
                self._free(self._regions, "UnregisterRegions", "names", scope)

    def abandon(self) -> None:
        """Has the session closed soon. Safe in a finaliser."""
        self._signals.put(False)

    def close(self) -> None:
        if self.connection.closed or os.getpid() != self._process:
            return
        # A session that the server cannot be told about expires by itself.
        with suppress(_errors.Error):
            scope = Scope(CHORE_SECONDS, self.name)
            if not self._owned:
                self.collect(scope)
            elif self._is_open:
                # A release that came after this would be refused, and logged as a warning.
                with scope.holding(self._collecting, "closing the session"):
                    self.connection.call("CloseSession", scope)
                    self.connection.close()
        self.connection.close()
        self.chores = []  # They refer to this session, and to shared memory.
        self.abandon()
        atexit.unregister(self.close)

    def _open(self, scope: Scope) -> None:
        scope.session = "" if self._owned else self.name
        self.server, self._schemas = self.connection.call("ServerInfo", scope), None
        if self._owned:
            opened = self.connection.call("OpenSession", scope, idle_seconds=self._idle_seconds)
            self.name, self._idle_seconds = opened.session, opened.idle_seconds
        else:
            self.connection.call("ReleaseTensors", scope)  # Fails if there is no such session.
        self._is_open = True

    def _free(self, dropped: deque[str], method: str, field: str, scope: Scope) -> None:
        while count := min(len(dropped), _RELEASE_BATCH):
            names = [dropped.popleft() for _ in range(count)]
            try:
                with suppress(_errors.NotFound):
                    self.connection.call(method, scope, **{field: names})
            except BaseException:
                dropped.extend(names)
                raise

    def _work(self) -> None:
        tick_at, alive_at = 0.0, time.monotonic()
        while True:
            if (now := time.monotonic()) >= tick_at:
                self.connection.links.close_idle()
                for chore in self.chores:
                    with suppress(_errors.Error):
                        chore(Scope(CHORE_SECONDS, self.name))
                tick_at = time.monotonic() + min(_TICK_SECONDS, self._idle_seconds / 4)
            with suppress(_errors.Error):
                scope = Scope(CHORE_SECONDS, self.name)
                if self._owned and self._is_open and now - alive_at >= self._idle_seconds / 5:
                    alive_at = now
                    self.connection.call("ReleaseTensors", scope)  # Of nothing: a sign of life.
                if self._is_open:
                    self.collect(scope)
            with suppress(queue.Empty):
                if not self._signals.get(timeout=max(tick_at - time.monotonic(), 0)):
                    return self.close()
