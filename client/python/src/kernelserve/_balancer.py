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
from kernelserve._replica import Replica, Settings
from kernelserve.sharing.lease import UNSAFE, unsafe_output
from kernelserve.transport.address import Address
from kernelserve.transport.call import Call
from kernelserve.transport.threads import Task

T = TypeVar("T")

_RESOLVE_SECONDS = 5.0


class _Attempts:
    """What has gone wrong with one call so far."""

    def __init__(self) -> None:
        self.avoided: set[Replica] = set()
        self._seen: set[object] = set()

    def is_first(self, mishap: object) -> bool:
        is_new = mishap not in self._seen
        self._seen.add(mishap)
        return is_new


def _correct_reason(error: _errors.Error, call: Call) -> None:
    """The error describes one RPC, but the caller reads it as describing the whole call."""
    if call.is_output_unsafe:
        error.args, error.reason = (f"{error}; {UNSAFE}",), _errors.OUTPUT_UNSAFE
    elif call.may_have_run and error.reason == _errors.NOT_RUN:
        error.reason = None


class Balancer:
    """Calls that make resident tensors go to one `home` replica, so that those can meet."""

    def __init__(self, addresses: list[Address], settings: Settings) -> None:
        self.closed = False
        self.is_group = len(addresses) > 1 or addresses[0].is_group
        if self.is_group and settings.session:
            raise _errors.InvalidArgument("a session is on one server, so join it at that address")
        self.members: list[Replica] = []
        self._addresses, self._settings = addresses, settings
        self._records: dict[Address, list[Address]] = {}
        # Also those that have left DNS, for as long as they hold a tensor.
        self._alive: weakref.WeakValueDictionary[Address, Replica] = weakref.WeakValueDictionary()
        self._lock = threading.Lock()
        self._turns = itertools.count(random.randrange(1 << 16))
        self._resolve_at: float | None = None
        self._resolve()
        self.home = random.choice(self.members)

    def await_health(self, call: Call) -> None:
        """Until one replica is known to serve, or none can."""
        while self.is_group and call.remaining() != 0:
            states = {replica.endpoint.is_serving for replica in self.members}
            if True in states or None not in states:
                break
            call.sleep(0.005)
        # The others get a moment too, or every client's home would be the nearest replica.
        for _ in range(20 if self.is_group else 0):
            if self.home.endpoint.is_serving is None:
                call.sleep(0.005)

    def everyone(self) -> list[Replica]:
        with self._lock:
            return list(self._alive.values())

    def close(self) -> None:
        self.closed = True
        for replica in self.everyone():
            replica.close()

    def perform(
        self,
        work: Callable[[Replica, Call], T],
        call: Call,
        only: Replica | None = None,
        spread: bool = False,
    ) -> T:
        """Does the work on `only`, or with `spread` on the least busy replica, or else at home."""
        attempts = None
        while True:
            replica = only or self._choose(spread, attempts.avoided if attempts else ())
            try:
                try:
                    replica.calls.add(call)
                    replica.session.enter(call)
                    result = work(replica, call)
                    if not call.is_stream:
                        replica.finish(call)
                    return result
                except _errors.Error as error:
                    replica.finish(call, error)
                    attempts = attempts or _Attempts()
                    if not self._recover(error, replica, only is None, spread, attempts, call):
                        _correct_reason(error, call)
                        raise
                except BaseException as failure:
                    replica.finish(call, failure)
                    raise
            except BaseException as failure:
                # Ctrl-C may have come in the middle of a clean-up above.
                replica.finish(call, failure)
                if call.is_output_unsafe and not isinstance(failure, _errors.Error):
                    raise failure from unsafe_output()
                raise

    def _recover(
        self,
        error: _errors.Error,
        replica: Replica,
        may_move: bool,
        spread: bool,
        attempts: _Attempts,
        call: Call,
    ) -> bool:
        """Whether to try again, after any wait that is due."""
        is_down = isinstance(error, _errors.Unavailable)
        if isinstance(error, _errors.SessionLost):
            replica.session.note_loss(call.session, error)
        elif is_down:
            replica.endpoint.is_serving = False
        if call.may_have_changed or call.is_output_unsafe:
            return False
        if isinstance(error, _errors.RegionRevoked):
            return True
        if isinstance(error, _errors.SessionLost | _errors.CopyLost):
            return attempts.is_first((type(error), replica))
        if not is_down and error.retry_after is None:
            return False
        if may_move and (spread or is_down):
            # One broken connection must not part new tensors from the old ones.
            if not spread and replica.session.has_tensors and attempts.is_first(replica):
                return True
            attempts.avoided.add(replica)
            others = (other for other in self.members if other not in attempts.avoided)
            if any(is_down or other.endpoint.is_serving for other in others):
                return True
        # It may be only the connection that died, or the list that is old.
        if is_down and attempts.is_first("down"):
            with suppress(_errors.Unavailable):
                self._resolve()
            return True
        attempts.avoided.clear()
        return call.back_off(error.retry_after)

    def _choose(self, spread: bool, avoided: Collection[Replica]) -> Replica:
        if not self.is_group:
            return self.home
        if self._resolve_at is not None and time.monotonic() >= self._resolve_at:
            self._resolve_at = time.monotonic() + _RESOLVE_SECONDS
            Task(self._resolve)
        members = self.members
        untried = [replica for replica in members if replica not in avoided] or members
        fit = [replica for replica in untried if replica.endpoint.is_serving] or untried
        turn = next(self._turns) % len(fit)
        idlest = min(fit[turn:] + fit[:turn], key=lambda replica: len(replica.calls))
        if spread:
            return idlest
        # A home that holds tensors stays through a stall, in which it fails its health checks and
        # may leave DNS. It moves only once a call has failed there.
        if self.home not in avoided and self.home.session.has_tensors:
            return self.home
        with self._lock:
            holders = [replica for replica in fit if replica.session.has_tensors]
            if holders or self.home not in fit:
                self.home = holders[0] if holders else idlest
            return self.home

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
