"""The shared memory that one request uses, from its placement until the server has let go."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from kernelserve import _arrays, _errors, _wire
from kernelserve.sharing import cuda, segments
from kernelserve.sharing.cuda import Buffer, OnGpu
from kernelserve.sharing.regions import Region, Regions, recycled
from kernelserve.transport.call import Call

STAGED_BYTES = 1 << 20  # Less travels as fast in a message.
# As CUDA's own waits do: the GPU stands idle for as long as this thread takes to wake.
_SPIN_SECONDS = 2e-3

UNSAFE = (
    "the server did not confirm the end of the request, so `out` is unsafe:"
    " it may still be written, and its memory must not be reused"
)


def unsafe_output() -> _errors.Error:
    """The cause of an interrupt, which must itself stay what it is."""
    return _errors.from_status("CANCELLED", UNSAFE, _errors.OUTPUT_UNSAFE)


class Place(NamedTuple):
    region: Region
    offset: int


def _memory_of(buffer: Buffer) -> Any:
    return buffer.tensor if isinstance(buffer, OnGpu) else buffer.array


def _copy(target: Any, source: Any) -> None:
    if isinstance(target, np.ndarray):
        np.copyto(target, source, casting="unsafe")
    else:
        cuda.copy(target, source)


class Lease:
    """`lend` and `receive` give None for a buffer whose bytes must travel in messages.

    The server uses a buffer where it lies, or else a staging buffer that the lease copies.
    """

    def __init__(self, regions: Regions, call: Call) -> None:
        self.gpu_tensors: list[Any] = []
        self.used: list[Region] = []
        self.has_staged = False
        self._regions, self._call = regions, call
        self._copies: list[tuple[Any, Any]] = []  # Each output, and its staging buffer.
        self.written: list[Region] = []
        self._reads_callers_memory = self._fills_callers_memory = False
        self._is_running = False
        call.cleanups.append(self.end)

    def lend(self, buffer: Buffer) -> Place | None:
        """For an input."""
        place, stage = self._place(buffer)
        if stage is not None:
            _copy(stage, _memory_of(buffer))
        elif place:
            self._reads_callers_memory = True
        return place

    def receive(self, buffer: Buffer, is_callers: bool = True) -> Place | None:
        """For an output, which the buffer holds after `copy_out`."""
        place, stage = self._place(buffer)
        if place:
            self.written.append(place.region)
            self._fills_callers_memory |= is_callers and stage is None
        if stage is not None:
            self._copies.append((_memory_of(buffer), stage))
        return place

    def lend_again(self, regions: Iterable[Region], written: Region, tensors: list[Any]) -> bool:
        """For CUDA tensors at addresses that lay in those regions. False if they no longer do."""
        for region in regions:
            if not self._regions.use_again(region, self._call, self.used):
                return False
        self.gpu_tensors, self.written, self._fills_callers_memory = tensors, [written], True
        return True

    def run(self, request: bytes | Iterator[bytes], changes: bool = False) -> bytes:
        """Sends a RunRequest, which `changes` a resident tensor or does not, or starts a loop."""
        call = self._call
        if self.gpu_tensors:
            cuda.synchronize(self.gpu_tensors[0].device)
            call.spin = (0, _SPIN_SECONDS)
        before = call.may_have_run, call.may_have_changed
        call.may_have_run, call.may_have_changed = True, call.may_have_changed or changes
        self._is_running = True
        try:
            if isinstance(request, bytes):
                reply = self._regions.session.endpoint.exchange("Run", request, call)
            else:
                reply = next(request)
        except _errors.Error as error:
            self._is_running = not _errors.proves_finished(error)
            if _errors.proves_not_run(error):
                call.may_have_run, call.may_have_changed = before
            if type(error) is _errors.NotFound and self.used:
                raise self._lost(str(error)) from None
            raise
        self._is_running = False
        return reply

    def copy_out(self) -> None:
        for target, stage in self._copies:
            _copy(target, stage)
        if self._copies and self.gpu_tensors:
            cuda.synchronize(self.gpu_tensors[0].device)

    def end(self) -> None:
        """If the request may still be running, this waits until the caller's memory is safe."""
        if self._is_running and self.used:
            self._abandon()
        self._is_running = False
        for region in self.used:
            region.users.discard(self._call)
        if self.has_staged:
            self._regions.staging.give_back(self)
        self.gpu_tensors, self.used, self._copies = [], [], []

    def _abandon(self) -> None:
        self._regions.staging.discard(self)
        # A request that changes a tensor must not read inputs that the caller has since reused.
        changes = self._call.may_have_changed
        if not (changes or self.written):
            return
        revoked = self.used if changes else self.written
        revocation = self._regions.revoke(revoked, self.gpu_tensors)
        if not (self._fills_callers_memory or (changes and self._reads_callers_memory)):
            return
        try:
            has_let_go = self._regions.await_revocation(revocation)
        except BaseException as interrupt:
            if self._fills_callers_memory:
                raise interrupt from unsafe_output()
            raise
        self._call.is_output_unsafe |= self._fills_callers_memory and not has_let_go

    def _lost(self, message: str) -> _errors.Error:
        """After a NOT_FOUND, which does not say whether a region was its cause."""
        if not all(map(self._regions.is_current, self.used)):
            return _errors.RegionRevoked(message)
        self._regions.revoke(self.used)
        return _errors.CopyLost(message)

    def _place(self, buffer: Buffer) -> tuple[Place | None, Any]:
        """Where the server finds the bytes, and the staging buffer if one is there instead."""
        if isinstance(buffer, OnGpu):
            return self._place_on_gpu(buffer, may_stage=True)
        regions, call = self._regions, self._call
        if not (regions.shares_host and buffer.nbytes):
            return None, None
        if buffer.is_dense and (found := segments.find(buffer.array)):
            region = regions.of_segment(found[0], call, self.used)
            return (Place(region, found[1]) if region else None), None
        if buffer.nbytes < STAGED_BYTES:
            return None, None
        self.has_staged = True
        segment = regions.staging.take(buffer.nbytes, self)
        if segment is None or not (region := regions.of_segment(segment, call, self.used)):
            return None, None
        return Place(region, 0), segment.view(buffer.dtype, buffer.shape)

    def _place_on_gpu(self, buffer: OnGpu, may_stage: bool) -> tuple[Place | None, Any]:
        tensor, address = buffer.tensor, buffer.address
        region: Region | None
        for region in self.used:
            if region.is_mapped and region.allocation and region.allocation.holds(address):
                self.gpu_tensors.append(tensor)
                return Place(region, address - region.allocation.start), None
        if (allocation := self._regions.allocation(buffer)) is None:
            return None, None
        # A copy on the device spares the two RPCs, and the waits, of mapping and unmapping.
        if may_stage and not self._regions.knows(allocation):
            stage = recycled(buffer.shape, tensor.dtype, tensor.device)
            if stage is not None:
                self.has_staged = True
                place, _ = self._place_on_gpu(OnGpu(stage, buffer.dtype), may_stage=False)
                return place, stage if place else None
        region = self._regions.of_allocation(allocation, tensor, self._call, self.used)
        if region is None:
            return None, None
        self.gpu_tensors.append(tensor)
        return Place(region, address - allocation.start), None


def set_input(target: Any, buffer: Buffer, place: Place) -> None:
    """Fills an Input message."""
    shared = target.shared
    shared.region, shared.offset = place.region.name, place.offset
    _arrays.set_spec(shared.spec, buffer.dtype, buffer.shape)


def output_range(buffer: Buffer, place: Place) -> dict[str, Any]:
    """The fields of an OutputRequest, but for its name."""
    extent = {"region": place.region.name, "offset": place.offset, "bytes": buffer.nbytes}
    return {"delivery": _wire.SHARED, "range": extent}
