"""The shared memory that one request uses."""

import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from kernelserve import _arrays, _cuda, _errors, _shared, _wire
from kernelserve._cuda import Buffer, OnGpu
from kernelserve._dtypes import Array
from kernelserve._regions import Region, Regions
from kernelserve._scope import Scope
from kernelserve._session import CHORE_SECONDS, Session
from kernelserve._shared import Segment

STAGED_BYTES = 1 << 20  # Less travels as fast in a message.
_HOLD_SECONDS = 600.0
_POLL_SECONDS = 1.0
# As CUDA's own waits do: the GPU stands idle for as long as this thread takes to wake.
_SPIN_SECONDS = 2e-3

# After these, the server is known to have finished with the request.
_FINAL = (
    _errors.InvalidArgument,
    _errors.NotFound,
    _errors.NotListening,
    _errors.ResourceExhausted,
    _errors.Unauthenticated,
    _errors.Unimplemented,
)


class Place(NamedTuple):
    region: str
    offset: int


def _hold(tensors: list[Any], session: Session) -> None:
    """Keeps PyTorch from reusing memory that an abandoned request may still write."""
    end = time.monotonic() + _HOLD_SECONDS
    epoch = session.server.epoch
    while tensors and time.monotonic() < end:
        time.sleep(_POLL_SECONDS)
        with suppress(_errors.Error):
            now = session.connection.call("ServerInfo", Scope(CHORE_SECONDS))
            if now.epoch != epoch or now.usage.queued_requests + now.usage.running_requests == 0:
                tensors.clear()


class Loan:
    """`lend` and `receive` give None for a buffer whose bytes must travel in messages."""

    def __init__(self, regions: Regions, scope: Scope) -> None:
        self.gpu_tensors: list[Any] = []
        self._regions, self._scope = regions, scope
        self.used: list[Region] = []
        self._staged: list[Segment] = []
        self._copies: list[tuple[Array, Array]] = []
        self._is_in_use = False

    def __enter__(self) -> "Loan":
        return self

    def __exit__(self, _kind: object, failure: BaseException | None, _trace: object) -> None:
        if not (self.used or self._staged):
            return
        is_abandoned = self._is_in_use and not isinstance(failure, _FINAL)
        is_lost = type(failure) is _errors.NotFound and self._is_in_use
        for region in self.used:
            self._regions.release(region, is_lost)
        for segment in self._staged:
            self._regions.staging.give_back(segment, is_reusable=not is_abandoned)
        if is_abandoned and self.gpu_tensors:
            arguments = (self.gpu_tensors, self._regions.session)
            threading.Thread(None, _hold, "kernelserve", arguments, daemon=True).start()
        self.gpu_tensors, self._staged, self._copies = [], [], []
        if is_lost:
            raise _errors.CopyLost(str(failure)) from None

    def lend(self, buffer: Buffer) -> Place | None:
        """For an input."""
        place, stage = self._place(buffer)
        if stage is not None:
            np.copyto(stage, buffer.on_host().array, casting="unsafe")
        return place

    def receive(self, buffer: Buffer) -> Place | None:
        """For an output, which the buffer holds after `copy_out`."""
        place, stage = self._place(buffer)
        if stage is not None:
            self._copies.append((buffer.on_host().array, stage))
        return place

    def lend_again(self, regions: Iterable[Region], tensors: list[Any]) -> bool:
        """For CUDA tensors at addresses that lay in those regions. False if they no longer do."""
        for region in regions:
            if not self._regions.use_again(region, self._scope):
                return False
            self.used.append(region)
        self.gpu_tensors = tensors
        return True

    def run(self, request: bytes) -> bytes:
        if self.gpu_tensors:
            _cuda.synchronize(self.gpu_tensors[0].device)
            self._scope.spin_seconds = _SPIN_SECONDS
        self._is_in_use = True
        reply = self._regions.session.connection.exchange("Run", request, self._scope)
        self._is_in_use = False
        return reply

    def copy_out(self) -> None:
        for target, stage in self._copies:
            np.copyto(target, stage)

    def _place(self, buffer: Buffer) -> tuple[Place | None, Array | None]:
        """Where the server finds the bytes, and the stand-in that is there if the buffer is not."""
        regions = self._regions
        if isinstance(buffer, OnGpu):
            for known in self.used:
                if (whole := known.allocation) and 0 <= buffer.address - whole.start < whole.size:
                    self.gpu_tensors.append(buffer.tensor)
                    return Place(known.name, buffer.address - whole.start), None
            if (allocation := regions.allocation(buffer)) is None:
                return None, None
            region = regions.of_allocation(allocation, self._scope)
            if region:
                self.gpu_tensors.append(buffer.tensor)
            return self._keep(region, buffer.address - allocation.start), None
        if not (regions.shares_host and buffer.nbytes):
            return None, None
        if buffer.is_dense and (found := _shared.find(buffer.array)):
            return self._keep(regions.of_segment(found[0], self._scope), found[1]), None
        segment = regions.staging.take(buffer.nbytes) if buffer.nbytes >= STAGED_BYTES else None
        if segment is None:
            return None, None
        self._staged.append(segment)
        place = self._keep(regions.of_segment(segment, self._scope), 0)
        return place, segment.view(buffer.dtype, buffer.shape) if place else None

    def _keep(self, region: Region | None, offset: int) -> Place | None:
        if region is None:
            return None
        self.used.append(region)
        return Place(region.name, offset)


def set_input(target: Any, buffer: Buffer, place: Place) -> None:
    """Fills an Input message."""
    shared = target.shared
    shared.region, shared.offset = place
    _arrays.set_spec(shared.spec, buffer.dtype, buffer.shape)


def output_range(buffer: Buffer, place: Place) -> dict[str, Any]:
    """The fields of an OutputRequest, but for its name."""
    extent = {"region": place.region, "offset": place.offset, "bytes": buffer.nbytes}
    return {"delivery": _wire.SHARED, "range": extent}
