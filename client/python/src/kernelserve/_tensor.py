"""Tensors that stay on a server."""

import math
import threading
import weakref
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import numpy as np

from kernelserve import _arrays, _dlpack, _dtypes, _errors, _wire
from kernelserve._arrays import Source
from kernelserve._dtypes import Array, DType
from kernelserve._replica import Replica
from kernelserve._target import Target
from kernelserve.sharing import cuda
from kernelserve.transport.call import Call
from kernelserve.transport.session import Session


class Resident:
    """What the resident tensors of the blocking and asyncio clients share."""

    def __init__(self, handle: str, dtype: DType, shape: tuple[int, ...]) -> None:
        self.handle = handle
        self.dtype = dtype
        self.shape = shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def _blocking(self) -> "ResidentTensor":
        raise NotImplementedError

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {_dtypes.NAMES[self.dtype]}{list(self.shape)}>"

    def __reduce__(self) -> NoReturn:
        # A copy would dangle once the original is dropped.
        raise TypeError("a resident tensor cannot be copied or pickled; attach() its handle")


class ResidentTensor(Resident):
    """A tensor on the server's device. It is released when the last reference to it goes."""

    def __init__(
        self, client: Any, replica: Replica | None, message: _wire.Message, owned: bool = True
    ) -> None:
        spec = message.spec
        super().__init__(message.handle, _dtypes.BY_NUMBER[spec.dtype], tuple(spec.shape))
        self.client = client  # A `Client`, whose module imports this one.
        self._replica = replica  # None if every replica has it, or can be given it.
        self._session = replica.session.name if replica else ""
        self._version = 0  # Counts the requests that change it, so that autograd can tell.
        if owned and replica:
            replica.session.own(self, self.handle)

    def numpy(self, *, out: Any = None, timeout: float | None = None) -> Array:
        """Downloads the tensor, into `out` if that is given."""
        if out is not None and not isinstance(out, np.ndarray):
            raise _errors.InvalidArgument("'out' must be a NumPy array")
        array: Array = self._download(out, None, timeout)
        return array

    def torch(self, device: Any = "cpu", *, timeout: float | None = None) -> Any:
        """Downloads the tensor, as a PyTorch tensor."""
        if cuda.is_gpu(device):
            return self._download(None, device, timeout)
        return _arrays.to_torch(self.numpy(timeout=timeout), device)

    def release(self) -> None:
        """Frees the tensor now. One that is already gone is no error."""
        if not self.client.closed:
            with suppress(_errors.NotFound):
                self.client._ask("ReleaseTensors", self._replica, handles=[self.handle])
        if self._replica:
            self._replica.session.disown(self.handle)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise _errors.InvalidArgument("a resident tensor cannot be read without a copy")
        return np.asarray(self.numpy(), dtype)

    def __dlpack__(self, *, copy: bool | None = None, **_: object) -> Any:
        return _dlpack.to_capsule(self.__array__(copy=copy))

    def __dlpack_device__(self) -> tuple[int, int]:
        return _dlpack.CPU

    def _blocking(self) -> "ResidentTensor":
        return self

    def _handle_on(self, replica: Replica, call: Call) -> str:
        if replica is self._replica and call.session != self._session:
            error = _errors.NotFound(f"the tensor went with its session: {replica.session.loss}")
            error.reason = _errors.SESSION_LOST
            raise error
        return self.handle

    def _require_changeable(self, op: str, name: str) -> None:
        """For a tensor that is that input of that operator, which changes it in place."""

    def _note_if_lost(self, replica: Replica, call: Call) -> bool:
        """After a NOT_FOUND: whether this tensor was the cause, and can be supplied again."""
        return False

    def _download(self, out: Any, gpu: Any, timeout: float | None) -> Any:
        target = None if out is None else Target(out, "'out'", [])
        if target:
            target.check(self.dtype, self.shape)

        def work(replica: Replica, call: Call) -> Any:
            handle = self._handle_on(replica, call)
            try:
                if target:
                    return target.download(replica, handle, self.dtype, self.shape, call)
                return replica.download(handle, self.dtype, self.shape, call, gpu)
            except _errors.NotFound as error:
                if self._note_if_lost(replica, call):
                    raise _errors.CopyLost(str(error)) from None
                raise

        values = self.client._call(work, timeout, self._replica)
        return target.finish(values) if target else values


@dataclass(frozen=True)
class _Copy:
    """A replicated tensor's copy on one server, which is released when this is dropped."""

    session: str
    handle: str


class ReplicatedTensor(ResidentTensor):
    """A constant that is uploaded, from a private copy, to whichever replica needs it."""

    def __init__(self, client: Any, source: Source) -> None:
        spec = _arrays.spec(source.dtype, source.shape)
        super().__init__(client, None, _wire.message("ResidentTensor", spec=spec))
        self._source: Source | None = Source(
            np.array(source.array, source.dtype, order="C"), source.dtype
        )
        self._copies: dict[Session, _Copy] = {}
        self._uploading: weakref.WeakKeyDictionary[Replica, Any] = weakref.WeakKeyDictionary()

    def release(self) -> None:
        """Frees every copy, at the latest before the next call to its replica."""
        self._source = None
        sessions = list(self._copies)
        self._copies.clear()
        for session in sessions:
            session.collect_if_serving()

    def _handle_on(self, replica: Replica, call: Call) -> str:
        if handle := self._copy_on(replica, call):
            return handle
        lock = self._uploading.setdefault(replica, threading.RLock())
        return call.under(
            lock, "uploading a replicated tensor", partial(self._upload, replica, call)
        )

    def _require_changeable(self, op: str, name: str) -> None:
        raise _errors.InvalidArgument(
            f"{op}: input {name!r} is changed in place, so it cannot be a replicated tensor"
        )

    def _upload(self, replica: Replica, call: Call) -> str:
        if handle := self._copy_on(replica, call):
            return handle
        if (source := self._source) is None:
            raise _errors.NotFound("the replicated tensor was released")
        copy = _Copy(call.session, replica.upload(source, call).handle)
        replica.session.own(copy, copy.handle, is_copy=True)
        call.release_keys.pop()  # The copy stays even if the rest of the call fails.
        for gone in [session for session in list(self._copies) if session.endpoint.closed]:
            self._copies.pop(gone, None)
        self._copies[replica.session], self.handle = copy, copy.handle
        return copy.handle

    def _copy_on(self, replica: Replica, call: Call) -> str:
        copy = self._copies.get(replica.session)
        return copy.handle if copy and copy.session == call.session else ""

    def _note_if_lost(self, replica: Replica, call: Call) -> bool:
        if not (handle := self._copy_on(replica, call)):
            return self._source is not None
        try:
            replica.endpoint.ask("ListTensors", call, handles=[handle])
        except _errors.SessionLost:
            raise
        except _errors.NotFound:
            self._copies.pop(replica.session, None)
            return True
        return False
