"""The blocking client."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, ClassVar, TypeVar
from weakref import WeakValueDictionary

import numpy as np

from kernelserve import _arrays, _dtypes, _errors, _grad, _replay, _wire
from kernelserve._arrays import Source
from kernelserve._balancer import Balancer
from kernelserve._definition import Definition
from kernelserve._program import Program
from kernelserve._replica import Replica, Settings
from kernelserve._request import Request, priority_number
from kernelserve._run import Attempt
from kernelserve._steps import Result, Step, StepOutput
from kernelserve._tensor import ReplicatedTensor, ResidentTensor
from kernelserve.sharing import cuda
from kernelserve.transport.address import parse_addresses
from kernelserve.transport.call import CANCELLATION, Call
from kernelserve.transport.credentials import Credentials, File
from kernelserve.transport.progress import Progress, print_progress

T = TypeVar("T")


def address_or_default(address: str | None) -> str:
    return address or os.environ.get("KERNELSERVE_SERVER") or "127.0.0.1:50051"


class Client:
    """A connection to a server or its replicas, and a session on each. Threads may share it.

    Times are in seconds. A `timeout` covers a whole call, its transfers and retries included.
    """

    address: str
    is_local = False  # Whether the kernels run in this process, with no server.
    # A traced graph can hold text, but no client, so kernelserve.torch finds one by its name.
    _by_name: ClassVar[WeakValueDictionary[str, "Client"]] = WeakValueDictionary()

    def __init__(
        self,
        address: str | None = None,
        *,
        token: str | None = None,
        token_file: File | None = None,
        tls_ca: File | None = None,
        client_cert: File | None = None,
        client_key: File | None = None,
        timeout: float | None = None,
        connect_timeout: float = 5,
        stall_timeout: float = 120,
        retries: int = 5,
        priority: str = "normal",
        traceparent: str | Callable[[], str | None] | None = None,
        connections: int | None = None,
        staging_bytes: int = 256 << 20,
        progress: Callable[[Progress], object] | None = print_progress,
        session: str | None = None,
        session_idle: float = 60,
    ) -> None:
        self._begin(address_or_default(address))
        if self.address == "local":
            raise _errors.InvalidArgument("a local client comes from kernelserve.connect('local')")
        priority_number(priority)
        self._timeout, self._priority, self._traceparent = timeout, priority, traceparent
        self._retries = retries
        self._recordings = _replay.Recordings()
        self._shared_weights: WeakValueDictionary[int, Any] = WeakValueDictionary()  # By address.
        credentials = Credentials(token, token_file, tls_ca, client_cert, client_key)
        connections = connections or min(max((os.cpu_count() or 0) // 2, 2), 8)
        settings = Settings(
            credentials, connections, stall_timeout, progress, session, session_idle, staging_bytes
        )
        addresses = parse_addresses(self.address, credentials.wants_tls)
        call = self._new_call(connect_timeout, None)
        self._balancer = Balancer(addresses, settings)
        try:
            self._balancer.await_health(call)
            self._balancer.perform(lambda *_: None, call)
        except BaseException as error:
            self.close()
            if isinstance(error, _errors.DeadlineExceeded):
                message = f"the server at {self.address} did not answer in {connect_timeout:g} s"
                raise _errors.Unavailable(message) from None
            raise

    def _begin(self, address: str) -> None:
        """What a local client has too."""
        self.address = address
        self._weight_copies: dict[object, Any] = {}  # kernelserve.torch keeps its own here.
        self._name = os.urandom(8).hex()
        self._by_name[self._name] = self

    @property
    def session(self) -> str:
        """The session's name, with which another client can join it. Of replicas, the home's."""
        return self._balancer.home.session.name

    @property
    def replicas(self) -> dict[str, bool]:
        """Each replica's address, and whether calls go to it. A lone server always gets them."""
        return {
            replica.endpoint.address.target: bool(replica.endpoint.is_serving)
            or not self._balancer.is_group
            for replica in self._balancer.members
        }

    @property
    def closed(self) -> bool:
        return self._balancer.closed

    def close(self) -> None:
        """Ends the client's own sessions, which frees its tensors."""
        self._balancer.close()
        self._weight_copies.clear()

    def synchronize(self) -> None:
        """Waits for a local client's launches, and raises what they found."""

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __deepcopy__(self, _memo: object) -> "Client":
        """The copy of a model that holds a client goes on using that client."""
        return self

    def run(
        self,
        op: str,
        inputs: Mapping[str, object],
        /,
        *,
        timeout: float | None = None,
        priority: str | None = None,
        profile: bool = False,
        traceparent: str | None = None,
        **options: Any,
    ) -> Result:
        """Runs one operator. The options are its attributes, and the keywords of `Step`."""
        steps = [Step(op, inputs, **options)]
        return self.run_steps(
            steps, timeout=timeout, priority=priority, profile=profile, traceparent=traceparent
        )

    def run_steps(
        self,
        steps: Sequence[Step],
        *,
        timeout: float | None = None,
        priority: str | None = None,
        profile: bool = False,
        traceparent: str | None = None,
    ) -> Result:
        """Runs the steps as one request. Outputs are PyTorch tensors if an input is one."""
        result = self._perform(steps, timeout, priority, profile, traceparent)()
        _grad.guard_results(steps, result.steps)
        return result

    def program(
        self,
        steps: Sequence[Step],
        *,
        outputs: Mapping[str, Step | StepOutput] | None = None,
        batch_axis: int | None = None,
    ) -> Program:
        """Stores steps on the server, to be called many times. Each call binds their `Input`s.

        `outputs` names what a call gives back. By default that is the last step's usual outputs.
        With `batch_axis=0`, calls that wait for the program run as one.
        """
        return Program(self, Definition(self, steps, outputs, batch_axis))

    def model(self, name: str) -> Program:
        """A model that the servers have loaded with `--models`."""
        if not isinstance(name, str):
            raise _errors.InvalidArgument(f"a model's name is text, but {name!r} is not")
        return Program(self, name)

    def models(self) -> list[str]:
        """The names of those models."""
        return [model.handle for model in self._ask("ListPrograms", models=True).programs]

    def put(
        self,
        array: object,
        dtype: object = None,
        *,
        replicate: bool = False,
        timeout: float | None = None,
    ) -> ResidentTensor:
        """Uploads an array, rounding it to `dtype` if that is given.

        With `replicate` the tensor is a constant, of which the client keeps a copy. It is uploaded
        to each replica that needs it, and again after a restart.
        """
        if replicate:
            tensor = ReplicatedTensor(self, Source.of(array, "the array", dtype))
            self._call(tensor._handle_on, timeout)
            return tensor
        buffer = cuda.buffer_of(array, "the array", dtype)

        def work(replica: Replica, call: Call) -> ResidentTensor:
            return ResidentTensor(self, replica, replica.upload(buffer, call))

        return self._call(work, timeout)

    def zeros(self, shape: int | Sequence[int], dtype: object = "f32") -> ResidentTensor:
        """Makes a resident tensor without a transfer."""
        spec = _arrays.spec(_dtypes.parse(dtype), np.atleast_1d(shape).tolist())

        def work(replica: Replica, call: Call) -> ResidentTensor:
            return ResidentTensor(self, replica, replica.create(call, spec=spec, zeros=True))

        return self._call(work)

    def attach(self, handle: str) -> ResidentTensor:
        """Finds a tensor of this session, or a preloaded one by name, without owning it."""
        if self._balancer.is_group and handle not in self.preloaded():
            for replica in self._serving():
                with suppress(_errors.NotFound):
                    message = self._ask("ListTensors", replica, handles=[handle]).tensors[0]
                    return ResidentTensor(self, replica, message, owned=False)
        # Replicas are taken to preload the same tensors.
        message = self._ask("ListTensors", handles=[handle]).tensors[0]
        return ResidentTensor(self, None, message, owned=False)

    def tensors(self) -> list[ResidentTensor]:
        """Attaches every tensor of this session, on each replica that is serving."""
        return [
            ResidentTensor(self, replica, message, owned=False)
            for replica in self._serving()
            for message in self._ask("ListTensors", replica).tensors
        ]

    def preloaded(self) -> dict[str, ResidentTensor]:
        """Attaches every tensor that the server has preloaded, by name."""
        listed = self._ask("ListTensors", preloaded=True).tensors
        return {each.handle: ResidentTensor(self, None, each, owned=False) for each in listed}

    def unshare(self) -> None:
        """Has the servers unmap what no call is using, so that PyTorch can free its memory."""
        for replica in self._balancer.everyone():
            replica.regions.unshare(self._new_call(None, None))

    def info(self) -> dict[str, Any]:
        """The server's version, device, limits and usage, and who it takes the caller for."""
        return _wire.to_dict(self._ask("ServerInfo"))

    def ops(self) -> dict[str, dict[str, Any]]:
        """Each operator's inputs, outputs, attributes and kernels."""
        schemas = {op.name: _wire.to_dict(op) for op in self._ask("ListOps").ops}
        for entry in (entry for schema in schemas.values() for entry in schema["inputs"]):
            entry["dtypes"] = [_dtypes.NAMES[_dtypes.BY_NUMBER[n]] for n in entry["dtypes"]]
        return schemas

    def _perform(
        self,
        steps: Sequence[Step],
        timeout: float | None = None,
        priority: str | None = None,
        profile: bool = False,
        traceparent: str | None = None,
    ) -> Callable[[], Result]:
        """Gives a way to the result, which a caller who wants only its `out` filled can skip."""
        priority = priority or self._priority
        call = self._new_call(timeout, traceparent)
        may_replay = len(steps) == 1 and not self._balancer.is_group
        key = _replay.key_of(steps[0], priority, profile) if may_replay else None
        recording = self._recordings.get(key)
        if recording:
            read = self._balancer.perform(partial(recording.play, steps[0]), call)
            if read:
                return read
        request = Request(steps, priority, profile)

        def work(replica: Replica, call: Call) -> Result:
            attempt = Attempt(request, replica, call, partial(ResidentTensor, self, replica))
            done = attempt.run()
            if key and attempt.recording:
                self._recordings.add(key, attempt.recording)
            return done

        holder = self._replica_for(tensor for tensor, _ in request.residents)
        spread = not any(step.keep for step in steps)
        done = self._balancer.perform(work, call, holder, spread)
        return lambda: done

    def _new_call(self, timeout: float | None, traceparent: str | None) -> Call:
        trace = traceparent or self._traceparent
        seconds = self._timeout if timeout is None else timeout
        trace = trace() if callable(trace) else trace
        return Call(seconds, "", CANCELLATION.get(), trace, self._retries)

    def _call(
        self,
        work: Callable[[Replica, Call], T],
        timeout: float | None = None,
        only: Replica | None = None,
    ) -> T:
        return self._balancer.perform(work, self._new_call(timeout, None), only)

    def _ask(self, method: str, only: Replica | None = None, /, **fields: Any) -> _wire.Message:
        def work(replica: Replica, call: Call) -> _wire.Message:
            return replica.endpoint.ask(method, call, **fields)

        return self._call(work, only=only)

    def _serving(self) -> list[Replica]:
        """The home comes first."""
        home = self._call(lambda replica, _: replica)
        others = (replica for replica in self._balancer.everyone() if replica is not home)
        return [home, *(replica for replica in others if replica.endpoint.is_serving)]

    def _replica_for(self, tensors: Iterable[ResidentTensor]) -> Replica | None:
        """The one that holds a request's tensors, if it matters."""
        if not self._balancer.is_group:
            return None
        holders = {tensor._replica for tensor in tensors if tensor._replica}
        addresses = {replica.endpoint.address for replica in holders}
        if len(addresses) > 1:
            names = " and ".join(sorted(address.target for address in addresses))
            raise _errors.InvalidArgument(
                f"the request's tensors are on different servers: {names}"
            )
        # By address, since a tensor may come from another client of the same session.
        ours = (r for r in self._balancer.everyone() if r.endpoint.address in addresses)
        return next(ours, None) if addresses else None

    def _shares_gpu_with(self, value: Any) -> bool:
        """A yes is remembered while the tensor lives. A stale one would only cost copies."""
        if self._balancer.is_group or not cuda.is_on_gpu(value):
            return False
        if value.data_ptr() in self._shared_weights:
            return True
        buffer = cuda.buffer_of(value, "a weight")
        if not (isinstance(buffer, cuda.OnGpu) and self._balancer.home.regions.allocation(buffer)):
            return False
        self._shared_weights[buffer.address] = value
        return True
