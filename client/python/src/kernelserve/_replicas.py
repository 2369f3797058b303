"""Chooses a server for each call, and repeats the call where that is safe."""

import itertools
import random
import threading
import time
import weakref
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import TypeVar

from kernelserve import _errors
from kernelserve._address import Address
from kernelserve._replica import Replica, Settings
from kernelserve._scope import Scope

T = TypeVar("T")

_RESOLVE_SECONDS = 5.0
_LONGEST_WAIT_SECONDS = 10.0


class _Attempts:
    """What has gone wrong with one call so far."""

    def __init__(self, retries: int) -> None:
        self.avoided: set[Replica] = set()
        self.waits = 0
        self._retries = retries
        self._excused: set[object] = set()

    def excuse(self, reason: object) -> bool:
        """True the first time."""
        is_new = reason not in self._excused
        self._excused.add(reason)
        return is_new

    def wait(self, hint: float | None, scope: Scope) -> bool:
        """False, at once, if the call should fail instead."""
        if hint is None or hint > _LONGEST_WAIT_SECONDS or self.waits >= self._retries:
            return False
        # The jitter parts clients that were refused together.
        seconds = min(hint * 2 ** min(self.waits, 20), _LONGEST_WAIT_SECONDS)
        seconds *= random.uniform(1, 1.5)
        remaining = scope.remaining()
        if remaining is not None and seconds >= remaining:
            return False
        scope.sleep(seconds)
        self.waits += 1
        self.avoided.clear()
        return True


class Replicas:
    """Calls that make resident tensors go to one `home` replica, so that those can meet."""

    def __init__(self, addresses: list[Address], settings: Settings, retries: int) -> None:
        self.closed = False
        self.is_group = len(addresses) > 1 or addresses[0].is_group
        if self.is_group and settings.session:
            raise _errors.InvalidArgument("a session is on one server, so join it at that address")
        self.members: list[Replica] = []
        self._addresses, self._settings, self._retries = addresses, settings, retries
        self._records: dict[Address, list[Address]] = {}
        # Also those that have left DNS, for as long as they hold a tensor.
        self._alive: weakref.WeakValueDictionary[Address, Replica] = weakref.WeakValueDictionary()
        self._lock = threading.Lock()
        self._turns = itertools.count(random.randrange(1 << 16))
        self._resolve_at: float | None = None
        self._resolve()
        self.home = random.choice(self.members)

    def await_health(self, scope: Scope) -> None:
        """Until one replica is known to serve, or none can."""
        while self.is_group and scope.remaining() != 0:
            states = {replica.connection.is_serving for replica in self.members}
            if True in states or None not in states:
                break
            scope.sleep(0.005)
        # The others get a moment too, or every client's home would be the nearest replica.
        for _ in range(20 if self.is_group else 0):
            if self.home.connection.is_serving is None:
                scope.sleep(0.005)

    def everyone(self) -> list[Replica]:
        with self._lock:
            return list(self._alive.values())

    def close(self) -> None:
        self.closed = True
        for replica in self.everyone():
            replica.close()

    def call(
        self,
        work: Callable[[Replica, Scope], T],
        scope: Scope,
        only: Replica | None = None,
        spread: bool = False,
    ) -> T:
        """Does the work on `only`, or with `spread` on the least busy replica, or else at home."""
        attempts = None
        while True:
            replica = only or self._choose(spread, attempts.avoided if attempts else ())
            replica.calls.add(scope)
            try:
                replica.session.enter(scope)
                return work(replica, scope)
            except _errors.Error as error:
                if isinstance(error, _errors.SessionLost):
                    replica.session.note_loss(scope.session)
                elif isinstance(error, _errors.Unavailable):
                    replica.connection.is_serving = False
                attempts = attempts or _Attempts(self._retries)
                may_move = only is None and (spread or isinstance(error, _errors.Unavailable))
                if scope.has_changed or not self._recover(
                    error, replica, may_move, attempts, scope
                ):
                    raise
            finally:
                replica.calls.discard(scope)

    def _recover(
        self,
        error: _errors.Error,
        replica: Replica,
        may_move: bool,
        attempts: _Attempts,
        scope: Scope,
    ) -> bool:
        """Whether to try again, after any wait that is due."""
        if isinstance(error, _errors.SessionLost | _errors.CopyLost):
            return attempts.excuse((type(error), replica))
        is_down = isinstance(error, _errors.Unavailable)
        if not is_down and error.retry_after is None:
            return False
        if may_move:
            attempts.avoided.add(replica)
            others = (other for other in self.members if other not in attempts.avoided)
            if any(is_down or other.connection.is_serving for other in others):
                return True
        # It may be only the connection that died, or the list that is old.
        if is_down and attempts.excuse("down"):
            with suppress(_errors.Unavailable):
                self._resolve()
            return True
        return attempts.wait(error.retry_after, scope)

    def _choose(self, spread: bool, avoided: Collection[Replica]) -> Replica:
        if not self.is_group:
            return self.home
        if self._resolve_at is not None and time.monotonic() >= self._resolve_at:
            self._resolve_at = time.monotonic() + _RESOLVE_SECONDS
            threading.Thread(target=self._refresh, name="kernelserve", daemon=True).start()
        members = self.members
        untried = [replica for replica in members if replica not in avoided] or members
        fit = [replica for replica in untried if replica.connection.is_serving] or untried
        turn = next(self._turns) % len(fit)
        idlest = min(fit[turn:] + fit[:turn], key=lambda replica: len(replica.calls))
        if spread:
            return idlest
        with self._lock:
            if self.home not in fit:
                self.home = idlest
            return self.home

    def _refresh(self) -> None:
        with suppress(_errors.Error):
            self._resolve()

    def _resolve(self) -> None:
        """A name that fails to resolve keeps its last records."""
        failure = ""
        for group in (address for address in self._addresses if address.is_group):
            self._resolve_at = time.monotonic() + _RESOLVE_SECONDS
            try:
                self._records[group] = group.records()
            except (OSError, UnicodeError) as error:
                failure = f"cannot resolve {group.host!r}: {error}"
        wanted = dict.fromkeys(
            address
            for entry in self._addresses
            for address in (self._records.get(entry, []) if entry.is_group else [entry])
        )
        if not wanted:
            raise _errors.Unavailable(failure)
        with self._lock:
            if self.closed:
                return
            self.members = [
                self._alive.get(address) or Replica(address, self._settings, self.is_group)
                for address in wanted
            ]
            self._alive.update(zip(wanted, self.members, strict=True))
