"""A client's session on one server: opens it, holds it, renews it, and frees what was dropped."""

import itertools
import os
import queue
import secrets
import sys
import threading
import weakref
from collections.abc import Collection, Sequence
from contextlib import closing, suppress
from functools import partial
from typing import Any, NamedTuple

from kernelserve import _errors, _wire
from kernelserve.transport.call import BACKGROUND_SECONDS, Call, Cancellation
from kernelserve.transport.endpoint import Endpoint
from kernelserve.transport.http2 import Connection
from kernelserve.transport.threads import Task

_RELEASE_BATCH = 10_000

_holds: set[Connection] = set()


def _close_inherited_holds() -> None:
    """Or a forked child that outlives this process would keep its sessions alive."""
    while _holds:
        _holds.pop().close()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_close_inherited_holds)


class Schema(NamedTuple):
    """What a client must know of an operator."""

    in_place: Collection[str] = ()
    outputs: Sequence[str] = ()  # Those that it gives unasked.


class _Owner(weakref.ref[Any]):
    """Refers to the object whose end releases `handle`, which may be a release key."""

    __slots__ = ("handle", "is_key", "waker")
    handle: str
    is_key: bool
    waker: object


class Session:
    """Opens at its first use."""

    def __init__(self, endpoint: Endpoint, joined: str | None, idle_seconds: float) -> None:
        self.name = joined or ""
        self.endpoint = endpoint
        self.idle_seconds = idle_seconds
        self.server: _wire.Message = None  # ServerInfo's answer, as the session opened.
        self.loss = ""  # What the server said when it last did not know the session.
        self.wakeups: queue.SimpleQueue[object] = queue.SimpleQueue()  # For the replica's thread.
        self._schemas: dict[str, Schema] | None = None
        self.is_owned = joined is None
        self.process = os.getpid()
        self._is_open = False
        self._opening, self._collecting = threading.RLock(), threading.RLock()
        self._key_prefix, self._keys = secrets.token_hex(16), itertools.count()
        self._hold: Cancellation | None = None
        self._hold_lock = threading.Lock()
        # By handle. The second holds what any replica can get: programs and replicated tensors.
        self._owners: dict[str, _Owner] = {}
        self._copy_owners: dict[str, _Owner] = {}
        # What waits to be released. An entry leaves its list only once the server has answered.
        self._dead_owners: list[_Owner] = []
        self._handles: list[str] = []
        self._release_keys: list[str] = []

    @property
    def has_tensors(self) -> bool:
        """Whether the client holds a tensor that is on this server alone."""
        return self._is_open and len(self._owners) > len(self._dead_owners)

    def enter(self, call: Call) -> None:
        """Puts a call in this session, or in a new one if it was lost."""
        if os.getpid() != self.process:
            raise _errors.Error("a client cannot cross a fork; use the 'spawn' start method")
        if not self._is_open:
            call.under(self._opening, "opening a session", partial(self._open, call))
        call.session = self.name
        self.collect(call)

    def note_loss(self, name: str, error: _errors.SessionLost) -> None:
        message = str(error)
        if self.name == name:
            self.loss, self._is_open = message, False

    def schema(self, op: str, call: Call) -> Schema:
        """An unknown operator's is empty, so that the server gets to refuse it."""
        if (schemas := self._schemas) is None:
            schemas = self._schemas = {
                listed.name: Schema(
                    {entry.name for entry in listed.inputs if entry.in_place},
                    [entry.name for entry in listed.outputs if not entry.on_request],
                )
                for listed in self.endpoint.ask("ListOps", call).ops
            }
        return schemas.get(op, Schema())

    def new_release_key(self, call: Call) -> str:
        """For a request that may make tensors. It can release them if their handles never come."""
        key = f"{self._key_prefix}{next(self._keys)}"
        call.release_keys.append(key)
        return key

    def own(self, holder: object, handle: str, is_copy: bool = False, is_key: bool = False) -> None:
        """Has the tensor, or what was made under a release key, released with `holder`."""
        # Both callbacks are written in C. Ctrl-C could cut short one in Python, unnoticed.
        owner = _Owner(holder, self._dead_owners.append)
        owner.handle, owner.waker = handle, weakref.ref(holder, self.wakeups.put)
        owner.is_key = is_key
        (self._copy_owners if is_copy else self._owners)[handle] = owner

    def disown(self, handle: str) -> None:
        self._owners.pop(handle, None)
        self._copy_owners.pop(handle, None)

    def release_soon(self, handles: list[str], release_keys: Sequence[str] = ()) -> None:
        """At the latest before the next call. Empties `handles`."""
        if handles or release_keys:
            self._release_keys += release_keys
            self._handles += handles
            handles.clear()
            self.wakeups.put(None)

    def collect(self, call: Call) -> None:
        """Returns once everything that was dropped so far is freed."""
        while self._dead_owners or self._handles or self._release_keys:
            call.under(self._collecting, "releasing tensors", partial(self._release_batch, call))

    def collect_if_serving(self) -> None:
        """What this cannot free now is freed before the next call."""
        if self.endpoint.is_serving is not False:
            with suppress(_errors.Error):
                self.collect(Call(BACKGROUND_SECONDS, self.name))

    def renew_hold(self) -> None:
        if self.is_owned and self._is_open and self._hold is None:
            Task(self._keep_hold)

    def close(self) -> None:
        if self.endpoint.closed or os.getpid() != self.process:
            return
        call = Call(BACKGROUND_SECONDS, self.name)

        def end() -> None:
            # Under the lock, since a release that came later would be refused, and logged.
            self.endpoint.ask("CloseSession", call)
            self.endpoint.close()

        # A session that the server cannot be told about expires by itself.
        with suppress(_errors.Error):
            if not self.is_owned:
                self.collect(call)
            elif self._is_open:
                call.under(self._collecting, "closing the session", end)
        self._is_open = False
        self.endpoint.close()
        self._replace_hold(None)
        self.wakeups.put(None)

    def _open(self, call: Call) -> None:
        if self._is_open:
            return
        call.session = "" if self.is_owned else self.name
        self.server, self._schemas = self.endpoint.ask("ServerInfo", call), None
        if not self.is_owned:
            self.endpoint.ask("ReleaseTensors", call)  # Fails if there is no such session.
            self._is_open = True
            return
        opened = self.endpoint.ask("OpenSession", call, idle_seconds=self.idle_seconds)
        self._owners, self._copy_owners = {}, {}
        self.name, self.idle_seconds, self._is_open = opened.session, opened.idle_seconds, True
        # The process may be paused at any moment from now on, so the hold must come first.
        tried = threading.Lock()
        tried.acquire()
        Task(partial(self._keep_hold, tried))
        call.wait(lambda seconds: tried.acquire(timeout=seconds), "opening a session")

    def _replace_hold(self, hold: Cancellation | None) -> None:
        with self._hold_lock:
            previous, self._hold = self._hold, hold
        if previous:
            previous.cancel()

    def _keep_hold(self, tried: "threading.Lock | None" = None) -> None:
        """Keeps a HoldSession call open until it breaks. Releases `tried` once that is known."""
        hold = Cancellation()
        self._replace_hold(hold)
        call = Call(None, self.name, hold)

        def on_answer() -> None:
            nonlocal tried
            if tried:
                tried.release()
            tried = None

        def directly(connection: Connection) -> None:
            _holds.add(connection)
            try:
                connection.send(b"", last=True)
                while True:
                    connection.read(connection.next_message_size())
                    on_answer()
            finally:
                _holds.discard(connection)

        def through_grpcio(stub: Any, options: dict[str, Any]) -> None:
            for _ in hold.watch(stub(b"", **options)):
                on_answer()

        try:
            if not self.endpoint.closed:
                with closing(self.endpoint.sibling()) as endpoint:
                    endpoint.perform("HoldSession", call, directly, through_grpcio)
        except _errors.SessionLost as error:
            self.note_loss(call.session, error)
        except _errors.Error:
            on_answer()
            # The server may have no room for one more connection. Any call renews the session.
            if not hold.is_cancelled and self._is_open:
                self._release(Call(BACKGROUND_SECONDS, call.session), [], [])
        finally:
            on_answer()
            with self._hold_lock:
                if self._hold is hold:
                    self._hold = None

    def _release_batch(self, call: Call) -> None:
        waiting: tuple[list[Any], ...] = self._dead_owners, self._handles, self._release_keys
        owners, handles, release_keys = batches = [items[:_RELEASE_BATCH] for items in waiting]
        if not any(batches):
            return
        handles = [*handles, *(owner.handle for owner in owners if not owner.is_key)]
        release_keys = [*release_keys, *(owner.handle for owner in owners if owner.is_key)]
        self._release(call, handles, release_keys)
        for owner in owners:
            self.disown(owner.handle)
        for items, batch in zip(waiting, batches, strict=True):
            del items[: len(batch)]

    def _release(self, call: Call, handles: list[str], release_keys: list[str]) -> None:
        with suppress(_errors.NotFound):
            self.endpoint.ask("ReleaseTensors", call, handles=handles, release_keys=release_keys)
