"""The blocking client."""

import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any, TypeVar

import numpy as np

from kernelserve import _arrays, _dlpack, _dtypes, _errors, _wire
from kernelserve._arrays import Source
from kernelserve._connection import Connection, Scope
from kernelserve._dtypes import Array
from kernelserve._progress import Progress, print_progress
from kernelserve._request import Local, Request, read_result
from kernelserve._session import Session
from kernelserve._steps import Result, Step
from kernelserve._tensor import Resident
from kernelserve._transfer import Mover

T = TypeVar("T")


class ResidentTensor(Resident):
    """A tensor on the server's device. It is released when the last reference to it goes."""

    def __init__(self, client: "Client", message: _wire.Message, owned: bool = True) -> None:
        spec = message.spec
        super().__init__(message.handle, _dtypes.BY_NUMBER[spec.dtype], tuple(spec.shape))
        self.client = client
        self._drop = weakref.finalize(self, client._session.drop, self.handle)
        if not owned:
            self._drop.detach()

    def numpy(self, *, timeout: float | None = None) -> Array:
        """Downloads the tensor."""
        return self.client._call(lambda scope: self.client._download(self, scope), timeout)

    def torch(self, device: Any = "cpu", *, timeout: float | None = None) -> Any:
        """Downloads the tensor, as a PyTorch tensor."""
        return _arrays.to_torch(self.numpy(timeout=timeout), device)

    def release(self) -> None:
        """Frees the tensor now. One that is already gone is no error."""
        if not self.client.closed:
            with suppress(_errors.NotFound):
                self.client._ask("ReleaseTensors", handles=[self.handle])
        self._drop.detach()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise _errors.InvalidArgument("a resident tensor cannot be read without a copy")
        return np.asarray(self.numpy(), dtype)

    def __dlpack__(self, *, copy: bool | None = None, **_: object) -> Any:
        return _dlpack.to_capsule(self.__array__(copy=copy))

    def __dlpack_device__(self) -> tuple[int, int]:
        return _dlpack.CPU


class Client:
    """A connection to a server, and a session there. Threads may share it.

    Times are in seconds. A `timeout` covers a whole call, its transfers included.
    """

    def __init__(
        self,
        address: str | None = None,
        *,
        timeout: float | None = None,
        connect_timeout: float = 5,
        stall_timeout: float = 120,
        connections: int | None = None,
        progress: Callable[[Progress], object] | None = print_progress,
        session: str | None = None,
        session_idle: float = 60,
    ) -> None:
        self.address = address or os.environ.get("KERNELSERVE_SERVER") or "127.0.0.1:50051"
        self._timeout = timeout
        self._in_place: dict[str, set[str]] = {}
        self._connection = Connection(self.address)
        connections = connections or min(max((os.cpu_count() or 0) // 2, 2), 8)
        self._mover = Mover(self._connection, connections, stall_timeout, progress)
        self._session = Session(self._connection, session, session_idle)
        try:
            self._session.start(connect_timeout)
        except _errors.DeadlineExceeded:
            message = f"the server at {self.address} did not answer in {connect_timeout:g} s"
            raise _errors.Unavailable(message) from None
        weakref.finalize(self, self._session.abandon).atexit = False

    @property
    def session(self) -> str:
        """The session's name, with which another client can join it."""
        return self._session.name

    @property
    def closed(self) -> bool:
        return self._connection.closed

    def close(self) -> None:
        """Ends the client's own session, which frees its tensors."""
        self._session.close()

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def run(
        self,
        op: str,
        inputs: Mapping[str, object],
        /,
        *,
        timeout: float | None = None,
        **options: Any,
    ) -> Result:
        """Runs one operator. The options are its attributes, and the keywords of `Step`."""
        return self.run_steps([Step(op, inputs, **options)], timeout=timeout)

    def run_steps(self, steps: Sequence[Step], *, timeout: float | None = None) -> Result:
        """Runs the steps as one request. Outputs are PyTorch tensors if an input is one."""
        inputs = [value for step in steps for value in step.inputs.values()]
        # Only a resident tensor can be changed in place.
        repeatable = not any(isinstance(value, Resident) for value in inputs)
        result = self._call(lambda scope: self._run(steps, scope), timeout, repeatable)
        if (device := _arrays.torch_device(inputs)) is not None:
            for step in result.steps:
                for name, value in step.items():
                    if isinstance(value, np.ndarray):
                        step.outputs[name] = _arrays.to_torch(value, device)
        return result

    def put(
        self, array: object, dtype: object = None, *, timeout: float | None = None
    ) -> ResidentTensor:
        """Uploads an array, rounding it to `dtype` if that is given."""
        source = Source.of(array, "the array", dtype)
        return self._call(lambda scope: self._upload(source, scope), timeout, repeatable=True)

    def zeros(self, shape: int | Sequence[int], dtype: object = "f32") -> ResidentTensor:
        """Makes a resident tensor without a transfer."""
        spec = _arrays.spec(_dtypes.parse(dtype), np.atleast_1d(shape).tolist())
        return ResidentTensor(self, self._ask("CreateTensor", spec=spec, zeros=True).tensor)

    def attach(self, handle: str) -> ResidentTensor:
        """Finds a tensor of this session, or a preloaded one by name, without owning it."""
        message = self._ask("ListTensors", handles=[handle]).tensors[0]
        return ResidentTensor(self, message, owned=False)

    def tensors(self) -> list[ResidentTensor]:
        """Attaches every tensor of this session."""
        messages = self._ask("ListTensors").tensors
        return [ResidentTensor(self, message, owned=False) for message in messages]

    def info(self) -> dict[str, Any]:
        """The server's version, device, limits and usage."""
        return _wire.to_dict(self._ask("ServerInfo"))

    def ops(self) -> dict[str, dict[str, Any]]:
        """Each operator's inputs, outputs, attributes and kernels."""
        schemas = {op.name: _wire.to_dict(op) for op in self._ask("ListOps").ops}
        for entry in (entry for schema in schemas.values() for entry in schema["inputs"]):
            entry["dtypes"] = [_dtypes.NAMES[_dtypes.BY_NUMBER[n]] for n in entry["dtypes"]]
        return schemas

    def _ask(self, method: str, **fields: Any) -> _wire.Message:
        return self._call(lambda scope: self._connection.call(method, scope, **fields), None, True)

    def _call(
        self, work: Callable[[Scope], T], timeout: float | None, repeatable: bool = False
    ) -> T:
        """Work that can change nothing is repeated if it meets the remains of a restart."""
        scope = Scope(self._timeout if timeout is None else timeout)
        # First the old connection may fail, and then the old session.
        excuses = {_errors.Unavailable, _errors.SessionLost} if repeatable else set()
        while True:
            try:
                scope = self._session.scope(scope.remaining())
                self._session.collect(scope)
                return work(scope)
            except _errors.Error as error:
                if isinstance(error, _errors.SessionLost):
                    self._session.note_loss(scope.session)
                if type(error) not in excuses:
                    raise
                excuses.remove(type(error))

    def _upload(self, source: Source, scope: Scope) -> ResidentTensor:
        spec = _arrays.spec(source.dtype, source.array.shape)
        created = self._connection.call("CreateTensor", scope, spec=spec)
        tensor = ResidentTensor(self, created.tensor)
        try:
            self._mover.upload(source, tensor.handle, scope)
            self._connection.call("SealTensor", scope, handle=tensor.handle)
        except BaseException:
            tensor._drop()  # The traceback would keep it alive.
            raise
        return tensor

    def _download(self, tensor: Resident, scope: Scope) -> Array:
        array = np.empty(tensor.shape, tensor.dtype)
        self._mover.download(tensor.handle, array, scope)
        return array

    def _refuse_changes_to(self, local: Local, scope: Scope) -> None:
        """The server would change the uploaded copy, and the change would be lost with it."""
        for op, name, _ in local.uses:
            if op not in self._in_place:
                schema = self._connection.call("ListOps", scope, op=op).ops[0]
                self._in_place[op] = {entry.name for entry in schema.inputs if entry.in_place}
            if name in self._in_place[op]:
                raise _errors.InvalidArgument(
                    f"{op}: input {name!r} is changed in place, so it must be a resident tensor"
                )

    def _run(self, steps: Sequence[Step], scope: Scope) -> Result:
        request = Request(steps)
        with ExitStack() as temporaries:
            for local in request.large:
                self._refuse_changes_to(local, scope)
                tensor = self._upload(local.source, scope)
                temporaries.callback(lambda tensor: tensor._drop(), tensor)
                for _, _, target in local.uses:
                    target.handle = tensor.handle
            reply = self._connection.exchange("Run", request.encode(), scope)
        result = read_result(reply, lambda message: ResidentTensor(self, message))
        overflow = [
            (done.outputs, name, value)
            for step, done in zip(steps, result.steps, strict=True)
            for name, value in done.items()
            if isinstance(value, ResidentTensor) and not step.keep
        ]
        try:
            for outputs, name, tensor in overflow:
                outputs[name] = self._download(tensor, scope)
        finally:
            for _, _, tensor in overflow:
                tensor._drop()
        return result
