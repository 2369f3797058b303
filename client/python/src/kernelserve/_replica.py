"""One server: its session, its background thread, and the moving of whole tensors."""

import atexit
import os
import queue
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from kernelserve import _arrays, _errors, _wire
from kernelserve._arrays import Source
from kernelserve._dtypes import DType
from kernelserve.sharing import cuda
from kernelserve.sharing.cuda import Buffer, OnGpu
from kernelserve.sharing.lease import Lease, output_range, set_input
from kernelserve.sharing.regions import Regions, new_output
from kernelserve.transport.address import Address
from kernelserve.transport.call import BACKGROUND_SECONDS, Call
from kernelserve.transport.credentials import Credentials
from kernelserve.transport.endpoint import Endpoint
from kernelserve.transport.progress import Progress
from kernelserve.transport.session import Session
from kernelserve.transport.threads import Task
from kernelserve.transport.transfer import Transfers

_TICK_SECONDS = 1.0


@dataclass(frozen=True)
class Settings:
    """The options of `Client` that each of its replicas follows."""

    credentials: Credentials
    connections: int
    stall_timeout: float
    progress: Callable[[Progress], object] | None
    session: str | None
    session_idle: float
    staging_bytes: int


def _close(regions: Regions) -> None:
    session = regions.session
    if not session.endpoint.closed and os.getpid() == session.process:
        regions.close()
        session.close()


def _maintain(replica: "weakref.ref[Replica]", regions: Regions, checks_health: bool) -> None:
    """The background thread. It must not keep the replica alive, since it closes a dropped one."""
    session = regions.session
    endpoint, tick_at = session.endpoint, 0.0
    while replica() is not None and not endpoint.closed:
        if time.monotonic() >= tick_at:
            session.renew_hold()
            endpoint.pool.close_idle()
            regions.maintain()
            if checks_health:
                endpoint.check_health(Call(BACKGROUND_SECONDS))
            tick_at = time.monotonic() + min(_TICK_SECONDS, session.idle_seconds / 4)
        with suppress(_errors.Error):
            session.collect(Call(BACKGROUND_SECONDS, session.name))
        with suppress(queue.Empty):
            session.wakeups.get(timeout=max(tick_at - time.monotonic(), 0))
    _close(regions)
    regions.close()  # Another thread may have shared memory while the client was closing.
    atexit.unregister(session.close)


class Replica:
    """Its session ends when the last reference to it goes."""

    def __init__(self, address: Address, settings: Settings, checks_health: bool) -> None:
        self.endpoint = Endpoint(address, settings.credentials)
        self.session = Session(self.endpoint, settings.session, settings.session_idle)
        self.regions = Regions(self.session, settings.staging_bytes)
        self.transfers = Transfers(
            self.endpoint, settings.connections, settings.stall_timeout, settings.progress
        )
        self.calls: set[Call] = set()  # Those under way.
        atexit.register(self.session.close)
        watched = weakref.ref(self, self.session.wakeups.put)
        Task(partial(_maintain, watched, self.regions, checks_health))

    def close(self) -> None:
        _close(self.regions)

    def finish(self, call: Call, failure: BaseException | None = None) -> None:
        """Gives back all that an attempt took. If this is interrupted, it is called again."""
        if failure is not None or call.is_stream:
            self.endpoint.pool.reclaim(call)
        if failure is not None:
            if call.release_keys and not _errors.proves_finished(failure):
                self.session.release_soon([], call.release_keys)
            call.release_keys.clear()
        while call.cleanups:
            call.cleanups[-1]()
            call.cleanups.pop()
        self.session.release_soon(call.temporaries)
        self.calls.discard(call)

    def create(self, call: Call, **fields: Any) -> _wire.Message:
        """Gives a ResidentTensor message, as the two uploads do."""
        key = self.session.new_release_key(call)
        return self.endpoint.ask("CreateTensor", call, release_key=key, **fields).tensor

    def upload(self, buffer: Buffer, call: Call) -> _wire.Message:
        lease = Lease(self.regions, call)
        if place := lease.lend(buffer):
            request = _wire.message("RunRequest", release_key=self.session.new_release_key(call))
            step = request.steps.add(op="copy", outputs=[{"delivery": _wire.RESIDENT}])
            set_input(step.inputs["x"], buffer, place)
            reply = _wire.decode("RunResponse", lease.run(_wire.encode(request)))[0]
            lease.end()
            return reply.steps[0].outputs[0].resident
        if isinstance(buffer, OnGpu):
            return self.upload(buffer.on_host(), call)
        tensor = self.upload_temporary(buffer, call)
        call.temporaries.remove(tensor.handle)
        return tensor

    def upload_temporary(self, source: Source, call: Call) -> _wire.Message:
        tensor = self.create(call, spec=_arrays.spec(source.dtype, source.shape))
        call.temporaries.append(tensor.handle)
        self.transfers.upload(source, tensor.handle, call)
        self.endpoint.ask("SealTensor", call, handle=tensor.handle)
        return tensor

    def download_into(self, handle: str, buffer: Buffer, call: Call, is_callers: bool) -> None:
        """Fills a dense buffer of the tensor's dtype and shape."""
        lease = Lease(self.regions, call)
        if place := lease.receive(buffer, is_callers):
            request = _wire.message("RunRequest")
            step = request.steps.add(op="copy", outputs=[output_range(buffer, place)])
            step.inputs["x"].handle = handle
            lease.run(_wire.encode(request))
            lease.copy_out()
            lease.end()
        elif isinstance(buffer, OnGpu):
            _arrays.fill(buffer.tensor, self.download(handle, buffer.dtype, buffer.shape, call))
        else:
            self.transfers.download(handle, buffer.array, call)

    def download(
        self, handle: str, dtype: DType, shape: tuple[int, ...], call: Call, gpu: Any = None
    ) -> Any:
        """To a new NumPy array, or to a new PyTorch tensor on `gpu`."""
        if gpu is not None and all(shape):
            tensor = new_output(shape, cuda.torch_dtype(dtype), gpu)
            self.download_into(handle, OnGpu(tensor, dtype), call, is_callers=False)
            return tensor
        array = np.empty(shape, dtype)
        self.download_into(handle, Source(array, dtype), call, is_callers=False)
        return array if gpu is None else _arrays.to_torch(array, gpu)
