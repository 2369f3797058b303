"""One server, and the moving of whole tensors to and from it."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from kernelserve import _arrays, _loan, _wire
from kernelserve._address import Address
from kernelserve._arrays import Source
from kernelserve._connection import Connection
from kernelserve._credentials import Credentials
from kernelserve._cuda import Buffer, OnGpu
from kernelserve._dtypes import DType
from kernelserve._loan import Loan
from kernelserve._progress import Progress
from kernelserve._regions import Regions
from kernelserve._scope import Scope
from kernelserve._session import Session
from kernelserve._transfer import Mover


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


class Replica:
    """Its session ends when the last reference to it goes."""

    def __init__(self, address: Address, settings: Settings, check_health: bool) -> None:
        self.connection = Connection(address, settings.credentials)
        self.session = Session(self.connection, settings.session, settings.session_idle)
        self.regions = Regions(self.session, settings.staging_bytes)
        self.mover = Mover(
            self.connection, settings.connections, settings.stall_timeout, settings.progress
        )
        self.calls: set[Scope] = set()  # Those under way.
        if check_health:
            self.session.chores.append(self.connection.check_health)
        self.session.start()
        weakref.finalize(self, self.session.abandon).atexit = False

    def close(self) -> None:
        self.session.close()
        self.regions.staging.clear()

    def upload(self, buffer: Buffer, scope: Scope) -> _wire.Message:
        """Gives a ResidentTensor message."""
        with Loan(self.regions, scope) as loan:
            if place := loan.lend(buffer):
                request = _wire.message("RunRequest")
                step = request.steps.add(op="copy", outputs=[{"delivery": _wire.RESIDENT}])
                _loan.set_input(step.inputs["x"], buffer, place)
                reply = _wire.decode("RunResponse", loan.run(_wire.encode(request)))[0]
                return reply.steps[0].outputs[0].resident
        if isinstance(buffer, OnGpu):
            return self.upload(buffer.on_host(), scope)
        return self.upload_in_chunks(buffer, scope)

    def upload_in_chunks(self, source: Source, scope: Scope) -> _wire.Message:
        spec = _arrays.spec(source.dtype, source.shape)
        tensor = self.connection.call("CreateTensor", scope, spec=spec).tensor
        try:
            self.mover.upload(source, tensor.handle, scope)
            self.connection.call("SealTensor", scope, handle=tensor.handle)
        except BaseException:
            self.session.drop(tensor.handle)
            raise
        return tensor

    def download_into(self, handle: str, buffer: Buffer, scope: Scope) -> None:
        """Fills a dense buffer of the tensor's dtype and shape."""
        with Loan(self.regions, scope) as loan:
            if place := loan.receive(buffer):
                request = _wire.message("RunRequest")
                step = request.steps.add(op="copy", outputs=[_loan.output_range(buffer, place)])
                step.inputs["x"].handle = handle
                loan.run(_wire.encode(request))
                return loan.copy_out()
        if isinstance(buffer, OnGpu):
            _arrays.fill(buffer.tensor, self.download(handle, buffer.dtype, buffer.shape, scope))
        else:
            self.mover.download(handle, buffer.array, scope)

    def download(
        self, handle: str, dtype: DType, shape: tuple[int, ...], scope: Scope, gpu: Any = None
    ) -> Any:
        """To a new NumPy array, or to a new PyTorch tensor on `gpu`."""
        if gpu is not None and all(shape):
            on_gpu = OnGpu.empty(dtype, shape, gpu)
            self.download_into(handle, on_gpu, scope)
            return on_gpu.tensor
        array = np.empty(shape, dtype)
        self.download_into(handle, Source(array, dtype), scope)
        return array if gpu is None else _arrays.to_torch(array, gpu)
