"""The memory that one server has mapped: a region for each segment or CUDA allocation."""

import secrets
import threading
import time
import warnings
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from kernelserve import _cuda, _errors, _shared
from kernelserve._cuda import Allocation, OnGpu
from kernelserve._scope import Scope
from kernelserve._session import CHORE_SECONDS, Session
from kernelserve._shared import Segment, Staging

# PyTorch may want an allocation back at any time, and gets none of it while the server maps it.
_IDLE_SECONDS = 10.0
_MOST_ALLOCATIONS = 512

_Key = tuple[str, int]


@dataclass(eq=False)
class Region:
    key: _Key
    name: str  # Empty if the server refused it. It is then asked again after a while.
    session: str
    allocation: Allocation | None
    used_at: float
    users: int = 0


def _forget(known: dict[_Key, Region], key: _Key, session: Session) -> None:
    """Takes no lock, so that the garbage collector may call it."""
    region = known.pop(key, None)
    if region and region.name:
        session.drop_region(region.name)


class Regions:
    """A region that `of_segment` or `of_allocation` gives stays until it has gone to `release`."""

    def __init__(self, session: Session, staging_bytes: int) -> None:
        self.session = session
        self.staging = Staging(staging_bytes)
        self._known: dict[_Key, Region] = {}
        self._watched: weakref.WeakValueDictionary[int, Segment] = weakref.WeakValueDictionary()
        self._lock = threading.Lock()
        self._registering = threading.Lock()
        session.chores.append(lambda _: self.sweep())

    @property
    def shares_host(self) -> bool:
        return bool(self.session.connection.address.path and self.session.server.may_share)

    def allocation(self, buffer: OnGpu) -> Allocation | None:
        """The tensor's, if the server could map it."""
        server = self.session.server
        driver = _cuda.driver() if server and server.may_share and server.device.uuid else None
        found = driver.allocation(buffer.address) if driver else None
        return (
            found if driver and found and driver.uuid(found.device) == server.device.uuid else None
        )

    def of_segment(self, segment: Segment, scope: Scope) -> Region | None:
        key = ("host", segment.serial)

        def describe() -> dict[str, Any]:
            if segment.serial not in self._watched:
                self._watched[segment.serial] = segment
                weakref.finalize(segment, _forget, self._known, key, self.session).atexit = False
            path = self.session.connection.address.path
            seconds = min(scope.remaining() or CHORE_SECONDS, CHORE_SECONDS)
            return {"ticket": _shared.hand_over(segment, path, seconds), "bytes": len(segment)}

        return self._acquire(key, None, describe, scope)

    def of_allocation(self, allocation: Allocation, scope: Scope) -> Region | None:
        def describe() -> dict[str, Any]:
            # A new allocation often replaces one that was freed.
            self.sweep()
            self.session.collect(scope)
            driver: Any = _cuda.driver()
            return {"ipc_handle": driver.export(allocation), "bytes": allocation.size}

        return self._acquire(("gpu", allocation.id), allocation, describe, scope)

    def use_again(self, region: Region, scope: Scope) -> bool:
        """As `of_allocation`, if the region is still registered and its memory is still there."""
        if _is_freed(region):
            return False
        with self._lock:
            is_known = self._known.get(region.key) is region and region.session == scope.session
            region.users += is_known
            return is_known

    def release(self, region: Region, is_lost: bool = False) -> None:
        with self._lock:
            region.users -= 1
            region.used_at = time.monotonic()
            if is_lost and self._known.get(region.key) is region:
                _forget(self._known, region.key, self.session)

    def sweep(self, everything: bool = False) -> None:
        """Drops refusals that are old, and allocations that are freed, idle or too many."""
        with self._lock:
            unused = [
                region
                for region in self._known.copy().values()
                if not region.users and (everything or region.allocation or not region.name)
            ]
            unused.sort(key=lambda region: region.used_at, reverse=True)
            for rank, region in enumerate(unused):
                is_old = time.monotonic() - region.used_at > _IDLE_SECONDS
                if everything or is_old or rank >= _MOST_ALLOCATIONS or _is_freed(region):
                    _forget(self._known, region.key, self.session)

    def _acquire(
        self,
        key: _Key,
        allocation: Allocation | None,
        describe: Callable[[], dict[str, Any]],
        scope: Scope,
    ) -> Region | None:
        region = self._use(key, scope)
        if region is None:
            with scope.holding(self._registering, "sharing memory"):
                region = self._use(key, scope)
                if region is None:
                    name = self._register(describe, scope)
                    region = Region(key, name, scope.session, allocation, time.monotonic())
                    region.users = 1 if name else 0
                    self._known[key] = region
        return region if region.name else None

    def _use(self, key: _Key, scope: Scope) -> Region | None:
        with self._lock:
            region = self._known.get(key)
            if region is None or region.session != scope.session:
                return None
            region.users += 1 if region.name else 0
            return region

    def _register(self, describe: Callable[[], dict[str, Any]], scope: Scope) -> str:
        name, connection = secrets.token_hex(8), self.session.connection
        try:
            connection.call("RegisterRegion", scope, name=name, **describe())
            return name
        except (_errors.Unavailable, _errors.DeadlineExceeded, _errors.Cancelled):
            self.session.drop_region(name)
            raise
        except (_errors.SessionLost, _errors.Unauthenticated):
            raise
        except (_errors.Error, OSError) as error:
            connection.call("ServerInfo", scope)  # Raises if the cause is that the server is gone.
            message = f"kernelserve copies memory that it could not share: {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
            return ""


def _is_freed(region: Region) -> bool:
    driver = _cuda.driver() if region.allocation else None
    if driver is None or region.allocation is None:
        return False
    return not driver.still_has(region.allocation)
