"""The memory that one server has mapped: a region for each segment or CUDA allocation.

CUDA leaves it undefined to free an allocation that another process has mapped. PyTorch frees one
only when no tensor lies in it, so a region keeps one tensor's storage until it has been unmapped.

Regions are registered and unregistered on threads of their own, which always await the server's
answer. So the client knows what is mapped, however the call that needed the region ends.
"""

import math
import secrets
import threading
import time
import warnings
import weakref
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack, closing, suppress
from functools import partial
from typing import Any

from kernelserve import _errors
from kernelserve.sharing import cuda, segments
from kernelserve.sharing.cuda import Allocation, OnGpu
from kernelserve.sharing.segments import Segment, Staging
from kernelserve.transport.call import BACKGROUND_SECONDS, Call
from kernelserve.transport.session import Session
from kernelserve.transport.threads import Task

_IDLE_SECONDS = 10.0
_MOST_ALLOCATIONS = 512
# A loop soon needs the allocations of its dropped tensors again, so they stay mapped for a moment.
_DROPPED_SECONDS = 0.5
_MOST_DROPPED_BYTES = 1 << 30
_OWN_ALLOCATION_BYTES = 10 << 20  # From this size, PyTorch makes an allocation for one tensor.
_EXIT_SECONDS = 60.0  # How long a server that has stopped listening may still run a request.
_PROBE_SECONDS = 1.0

_Key = tuple[str, int]
_Describe = Callable[[], dict[str, Any]]


class _Refused(Exception):
    """The server will not map the memory."""


class Region:
    def __init__(self, owner: "Regions", key: _Key, session: str) -> None:
        self.owner, self.key, self.session = owner, key, session
        self.name = secrets.token_hex(8)
        self.segment: weakref.ref[Segment] | None = None
        self.allocation: Allocation | None = None
        self.storage: Any = None  # Keeps the allocation alive.
        self.abandoned: list[Any] = []  # The tensors of requests that may still be running.
        self.abandoned_at = -math.inf
        self.used_at = self.stored_at = time.monotonic()
        self.users: set[Call] = set()
        self.lock = threading.Lock()  # Held while it is being registered or unregistered.
        self.was_sent = False  # From its RegisterRegion until the server has let go of it.
        self.is_mapped = self.is_refused = False  # The answer to that call.

    @property
    def may_be_in_use(self) -> bool:
        """By an abandoned request, for the case that the server cannot say."""
        return time.monotonic() - self.abandoned_at <= _EXIT_SECONDS

    @property
    def is_dropped(self) -> bool:
        """Whether the user has let go of the segment, or of the storage that is kept."""
        if self.allocation is None:
            return self.segment is None or self.segment() is None
        storage = self.storage
        # `resize_` takes the memory from under a storage.
        is_gone = storage is None or not self.allocation.holds(storage.data_ptr())
        return is_gone or cuda.is_dropped(storage)


_of_allocations: set[Region] = set()  # Of every client.


class Regions:
    """A region is retired once `_current` lacks it, and leaves `_all` once it is unmapped."""

    def __init__(self, session: Session, staging_bytes: int) -> None:
        self.session = session
        self.staging = Staging(staging_bytes)
        self._all: set[Region] = set()
        self._current: dict[_Key, Region] = {}
        self._lock = threading.Lock()

    @property
    def shares_host(self) -> bool:
        return bool(self.session.endpoint.address.path and self.session.server.may_share)

    def allocation(self, buffer: OnGpu) -> Allocation | None:
        """The tensor's, if the server could map it."""
        server = self.session.server
        driver = cuda.driver() if server and server.may_share and server.device.uuid else None
        found = driver.allocation(buffer.address) if driver else None
        return (
            found if driver and found and driver.uuid(found.device) == server.device.uuid else None
        )

    def knows(self, allocation: Allocation) -> bool:
        return ("gpu", allocation.id) in self._current

    def is_current(self, region: Region) -> bool:
        return self._current.get(region.key) is region

    # These three add the call to the region's `users`, and the region to `used`.

    def of_segment(self, segment: Segment, call: Call, used: list[Region]) -> Region | None:
        """None if the server refuses it."""

        def describe() -> dict[str, Any]:
            ticket = segments.hand_over(segment, self.session.endpoint.address.path)
            return {"ticket": ticket, "bytes": len(segment)}

        with self._lock:
            region = self._use(("host", segment.serial), call, used)
            region.segment = weakref.ref(segment)
        return self._mapped(region, describe, call)

    def of_allocation(
        self, allocation: Allocation, tensor: Any, call: Call, used: list[Region]
    ) -> Region | None:
        def describe() -> dict[str, Any]:
            driver: Any = cuda.driver()
            return {"ipc_handle": driver.export(allocation), "bytes": allocation.size}

        with self._lock:
            region = self._use(("gpu", allocation.id), call, used)
            region.allocation = allocation
            if not region.is_refused and region.is_dropped:
                region.storage, region.stored_at = tensor.untyped_storage(), time.monotonic()
                _of_allocations.add(region)
        return self._mapped(region, describe, call)

    def use_again(self, region: Region, call: Call, used: list[Region]) -> bool:
        """False unless the region is still mapped, and its allocation is still there."""
        driver: Any = cuda.driver()
        if region.session != call.session or not driver.still_has(region.allocation):
            return False
        with self._lock:
            return self.is_current(region) and self._use(region.key, call, used) is region

    def revoke(self, regions: Collection[Region], abandoned: list[Any] | None = None) -> Task:
        """Unmaps the regions. The task ends once no request can touch them.

        `abandoned` says that a request may still be running, and lists its CUDA tensors. They are
        kept until then, so that PyTorch does not hand out memory that is still being written.
        """
        for region in regions:
            if abandoned is not None:
                region.abandoned += abandoned
                region.abandoned_at = time.monotonic()
            self._retire(region)
        return Task(partial(self._unmap, regions))

    def await_revocation(self, revocation: Task) -> bool:
        """A running request may take long, so this waits for as long as the server answers."""
        with suppress(_errors.Error), closing(self.session.endpoint.sibling()) as probe:
            while not revocation.wait(_PROBE_SECONDS):
                probe.exchange("Check", b"", Call(BACKGROUND_SECONDS))
            return True
        return False

    def maintain(self) -> None:
        if retired := self._retire_stale(_DROPPED_SECONDS):
            self.revoke(retired)

    def unshare(self, call: Call) -> None:
        """Unmaps whatever no call is using."""
        self.staging.discard()
        if unused := [region for region in self._all.copy() if not region.users]:
            call.wait(self.revoke(unused).wait, "unsharing memory")

    def close(self) -> None:
        """Waits only briefly for a stalled server. The allocations stay until it answers."""

        def unmap_all() -> None:
            regions = self._all.copy()
            try:
                self._unmap(regions)
            finally:
                self._forget(regions)

        self.staging.discard()
        with self._lock:
            self._current = {}
        if self._all:
            with suppress(_errors.Error):
                Task(unmap_all).wait(BACKGROUND_SECONDS)

    def recycle(self, region: Region, allocate: Callable[[], Any]) -> Any:
        """Gives a dropped tensor's block back to PyTorch, and allocates it again at once.

        Only PyTorch knows whether another stream or process still uses the block. If it chooses
        another one, the region is unmapped. The result is None if the region is not free.
        """
        with self._lock:
            if region.users or not (self.is_current(region) and region.is_dropped):
                return None
            region.storage = None
            tensor = allocate()
            if region.allocation and region.allocation.holds(tensor.data_ptr()):
                region.storage = tensor.untyped_storage()
                return tensor
            del self._current[region.key]
        with suppress(_errors.Error):
            self.revoke([region]).wait(BACKGROUND_SECONDS)
        return tensor

    def _use(self, key: _Key, call: Call, used: list[Region]) -> Region:
        region = self._current.get(key)
        if region is None or region.session != call.session:
            region = Region(self, key, call.session)
            self._all.add(region)
            self._current[key] = region
        if not region.is_refused:  # A refusal grows old, and then the server is asked again.
            used.append(region)
            region.users.add(call)
            region.used_at = time.monotonic()
        return region

    def _mapped(self, region: Region, describe: _Describe, call: Call) -> Region | None:
        if not (region.is_mapped or region.is_refused):
            try:
                call.wait(Task(partial(self._map, region, describe)).wait, "sharing memory")
            except _Refused as refusal:
                message = f"kernelserve copies memory that it could not share: {refusal}"
                warnings.warn(message, RuntimeWarning, stacklevel=1)
        return region if region.is_mapped else None

    def _map(self, region: Region, describe: _Describe) -> None:
        with suppress(_errors.Error):
            self._unmap(self._retire_stale(math.inf))  # The new region may need their room.
        endpoint, call = self.session.endpoint, Call(None, region.session)
        with region.lock:
            if region.was_sent or not self.is_current(region):
                return
            region.was_sent = True
            try:
                endpoint.ask("RegisterRegion", call, name=region.name, **describe())
                region.is_mapped = True
            except (_errors.Unavailable, _errors.Cancelled, _errors.SessionLost):
                raise
            except (_errors.Error, OSError) as error:
                endpoint.exchange("Check", b"", call)  # Raises if the server is gone.
                region.is_refused, region.storage = True, None
                raise _Refused(error) from None
            finally:
                if not (region.is_mapped or region.is_refused):
                    self._retire(region)

    def _retire(self, region: Region) -> None:
        with self._lock:
            if self.is_current(region):
                del self._current[region.key]

    def _retire_stale(self, dropped_seconds: float) -> list[Region]:
        """Gives the retired regions that no thread is unmapping yet."""
        now = time.monotonic()
        with self._lock:
            unused = [region for region in self._current.values() if not region.users]
            unused.sort(key=lambda region: region.used_at, reverse=True)
            allocations = dropped_bytes = 0
            for region in unused:
                is_stale = now - region.used_at > _IDLE_SECONDS
                if region.allocation and not region.is_refused:
                    allocations += 1
                    is_stale |= allocations > _MOST_ALLOCATIONS
                    if region.is_dropped:
                        dropped_bytes += region.allocation.size
                        is_stale |= now - region.stored_at > dropped_seconds
                        is_stale |= dropped_bytes >= _MOST_DROPPED_BYTES
                elif not region.is_refused:
                    is_stale = region.is_dropped
                if is_stale:
                    del self._current[region.key]
        return [r for r in self._all.copy() if not (self.is_current(r) or r.lock.locked())]

    def _unmap(self, regions: Collection[Region]) -> None:
        """The locks make a second thread wait too: the server would answer it at once."""
        with ExitStack() as locks:
            for region in sorted(set(regions), key=lambda region: region.name):
                locks.enter_context(region.lock)
            self._forget([r for r in regions if r.is_refused or not r.was_sent])
            mapped = {r for r in regions if r.was_sent and not r.is_refused}
            for session in {region.session for region in mapped}:
                self._unregister([r for r in mapped if r.session == session], session)

    def _unregister(self, regions: list[Region], session: str) -> None:
        names = [region.name for region in regions]
        try:
            # On a connection that closing the client does not end.
            with closing(self.session.endpoint.sibling()) as endpoint:
                endpoint.ask("UnregisterRegions", Call(None, session), names=names)
        except _errors.NotListening:
            self._forget([region for region in regions if not region.may_be_in_use])
            raise
        except _errors.NotFound as error:
            # The owner of a joined session may have closed it, which stops no running request.
            may_be_closed = isinstance(error, _errors.SessionLost) and not self.session.is_owned
            if may_be_closed and any(region.may_be_in_use for region in regions):
                raise
        for region in regions:
            region.was_sent = False
        self._forget(regions)

    def _forget(self, regions: Collection[Region]) -> None:
        for region in regions:
            region.storage, region.abandoned = None, []
            self._all.discard(region)
            _of_allocations.discard(region)


def recycled(shape: Sequence[int], element: Any, device: Any, renew: bool = False) -> Any:
    """A new tensor in the mapped allocation of a dropped one of its size, or else None.

    A loop's large tensors would otherwise each need a new allocation and a new region, because
    the previous one is still kept. With `renew`, the region counts as being in use again.
    """
    size = math.prod(shape) * element.itemsize
    if size < _OWN_ALLOCATION_BYTES:
        return None
    device = cuda.resolve(device)
    for region in _of_allocations.copy():
        if _stored(region) == (size, device) and region.is_dropped:
            tensor = region.owner.recycle(region, partial(cuda.allocate, shape, element, device))
            if tensor is not None:
                if renew:
                    region.stored_at = time.monotonic()
                return tensor
    return None


def _stored(region: Region) -> tuple[int, object] | None:
    storage = region.storage
    return None if storage is None else (storage.nbytes(), storage.device)


def new_output(shape: Sequence[int], element: Any, device: Any) -> Any:
    """As `torch.empty` on a GPU, but if possible in memory that a server has mapped already."""
    tensor = recycled(shape, element, device, renew=True)
    return cuda.allocate(shape, element, device) if tensor is None else tensor
