"""The blocking client, on this process's own devices."""

import inspect
import os
import threading
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import numpy as np

from kernelserve import _arrays, _dtypes, _grad
from kernelserve._client import Client
from kernelserve._definition import Definition
from kernelserve._errors import Cancelled, Error, InvalidArgument, NotFound
from kernelserve._program import Program
from kernelserve._steps import Result, Step, StepOutput
from kernelserve._tensor import Resident, ResidentTensor
from kernelserve.local import extension, layouts
from kernelserve.local.calls import Opened, Shortcut, Template, key_of, options_of
from kernelserve.local.device import Device, current_gpu
from kernelserve.local.program import LocalProgram
from kernelserve.local.results import LocalResult
from kernelserve.local.tensor import LocalTensor
from kernelserve.sharing import cuda

T = TypeVar("T")
_Path = str | os.PathLike[str]

ADDRESS = "local"
_MOST_REQUESTS = 4096  # That a client remembers.
_open_clients: "weakref.WeakSet[LocalClient]" = weakref.WeakSet()


def _remember(memory: dict[Hashable, T], key: Hashable, value: T) -> None:
    if len(memory) >= _MOST_REQUESTS:
        memory.clear()
    memory[key] = value


def _paths(given: _Path | Iterable[_Path]) -> list[str]:
    return [
        os.fspath(each) for each in ([given] if isinstance(given, str | os.PathLike) else given)
    ]


class LocalClient(Client):
    """What `connect("local")` gives. It takes the options of a connection too, and ignores them.

    With `device="auto"`, a call on CUDA tensors runs on their GPU, and any other on the current one
    or else the CPU. `plugins` and `models` are paths, as for `kernelserve serve`.
    """

    is_local = True

    def __init__(
        self,
        address: str = ADDRESS,
        *,
        device: object = "auto",
        plugins: _Path | Iterable[_Path] = (),
        models: _Path | Iterable[_Path] = (),
        trust_versions: bool = False,
        untried_kernels: bool = False,
        **ignored: Any,
    ) -> None:
        inspect.signature(Client).bind(**ignored)  # Refuses a misspelt one.
        self._begin(address)
        self._priority = "normal"
        self._settings = _paths(plugins), bool(trust_versions), bool(untried_kernels)
        self._follows_tensors = device == "auto"
        self._lock = threading.RLock()
        self._templates: dict[Hashable, Template] = {}
        self._shortcuts: dict[Hashable, Shortcut] = {}
        self._tensors: weakref.WeakValueDictionary[str, LocalTensor] = weakref.WeakValueDictionary()
        self._programs: weakref.WeakSet[LocalProgram] = weakref.WeakSet()
        home = None
        if self._follows_tensors and (index := current_gpu()):
            with suppress(NotFound):  # The build may have no GPU kernels.
                home = Device(f"cuda:{index}", *self._settings)
        home = home or Device(str(device), *self._settings)
        self._devices = {home.id: home}  # The home comes first.
        self._usual = {
            name: [output["name"] for output in schema["outputs"] if not output["on_request"]]
            for name, schema in self.ops().items()
        }
        loaded, remarks = extension.load().load_models(home.native, _paths(models))
        for remark in remarks:
            warnings.warn(remark, stacklevel=1)
        self._models = {name: LocalProgram(self, name, loaded[name]) for name in sorted(loaded)}
        _open_clients.add(self)

    @property
    def session(self) -> str:
        return ADDRESS

    @property
    def replicas(self) -> dict[str, bool]:
        return {ADDRESS: True}

    @property
    def closed(self) -> bool:
        return not self._devices

    def close(self) -> None:
        """Frees the client's tensors and programs, once the launches that use them have ended."""
        try:
            if self in _open_clients:
                self.synchronize()
        finally:
            for device in self._devices.values():
                device.native.drop_packings()
            _open_clients.discard(self)
            self._devices = {}
            for memory in (self._shortcuts, self._templates, self._models):
                memory.clear()
            for program in list(self._programs):
                program.release()
            for tensor in self.tensors():
                tensor.release()

    def synchronize(self) -> None:
        for device in list(self._devices.values()):
            device.synchronize()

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
        out: Any = None,
        **options: Any,
    ) -> Result:
        given = {name: value for name, value in inputs.items() if value is not None}
        result = self._run_alone(op, given, options, out, profile)
        if result._may_be_tracked:
            _grad.guard_results([Step(op, given, **options)], [result])
        return result

    def program(
        self,
        steps: Sequence[Step],
        *,
        outputs: Mapping[str, Step | StepOutput] | None = None,
        batch_axis: int | None = None,
    ) -> Program:
        return LocalProgram(self, Definition(self, steps, outputs, batch_axis))

    def model(self, name: str) -> Program:
        if name not in self._models:
            raise NotFound(f"there is no model {name!r} in the folders given as `models`")
        return self._models[name].another_reference()

    def models(self) -> list[str]:
        return list(self._models)

    def put(
        self,
        array: object,
        dtype: object = None,
        *,
        replicate: bool = False,
        timeout: float | None = None,
    ) -> ResidentTensor:
        device = self._device_for([] if isinstance(array, Resident) else [array])
        return LocalTensor(self, device, device.put(array, dtype))

    def zeros(self, shape: int | Sequence[int], dtype: object = "f32") -> ResidentTensor:
        device, number = self._device_for([]), _dtypes.NUMBERS[_dtypes.parse(dtype)]
        device.synchronize()
        return LocalTensor(self, device, device.native.zeros(number, np.atleast_1d(shape).tolist()))

    def attach(self, handle: str) -> ResidentTensor:
        if (tensor := self._tensors.get(handle)) is None:
            raise NotFound(f"tensor {handle!r} was released, or is another client's")
        return tensor

    def tensors(self) -> list[ResidentTensor]:
        return list(self._tensors.values())

    def preloaded(self) -> dict[str, ResidentTensor]:
        return {}

    def unshare(self) -> None:
        pass

    def info(self) -> dict[str, Any]:
        native = self._device_for([]).native
        usage = native.usage() | {"tensors": len(self._tensors), "programs": len(self._programs)}
        return {"version": extension.load().version, "device": native.device, "usage": usage}

    def ops(self) -> dict[str, dict[str, Any]]:
        return {schema["name"]: schema for schema in self._device_for([]).native.ops()}

    def _perform(
        self,
        steps: Sequence[Step],
        timeout: float | None = None,
        priority: str | None = None,
        profile: bool = False,
        traceparent: str | None = None,
    ) -> Callable[[], Result]:
        if isinstance(steps, Sequence) and len(steps) == 1 and isinstance(step := steps[0], Step):
            result = self._run_alone(step.op, step.inputs, options_of(step), step.out, profile)
            vars(result)["_positions"] = {weakref.ref(step): 0}
        else:
            result = self._run_opened(Opened(steps), profile, None)
        return lambda: result

    def _run_alone(
        self, op: str, inputs: dict[str, Any], options: dict[str, Any], out: Any, profile: bool
    ) -> LocalResult:
        """Takes a step in pieces, since making one would be a good part of a small call."""
        restore = None
        if reordered := layouts.reordered(op, inputs, options, out):
            inputs, options, out, restore = reordered
        key = key_of(op, options, out, inputs)
        shortcut = None if profile else self._shortcuts.get(key)
        if shortcut is None or (result := shortcut.run(inputs, out)) is None:
            result = self._run_opened(Opened([Step(op, inputs, out=out, **options)]), profile, key)
            vars(result)["_may_be_tracked"] = True
        if restore:
            restore(result.outputs)
        return result

    def _run_opened(self, opened: Opened, profile: bool, shortcut_key: Hashable) -> LocalResult:
        values = [value for value, _ in opened.inputs.values()]
        device, key = self._device_for(values), opened.key()
        if (template := self._templates.get((device.id, key))) is None:
            template = Template(self, device, opened)
            if key:
                _remember(self._templates, (device.id, key), template)
        result = template.perform(self, opened, profile)
        lent = device.lent(_arrays.torch_device(values))
        if key and shortcut_key and lent and not opened.steps[0].keep:
            shortcut = Shortcut(template, lent.native, opened.steps[0].op)
            _remember(self._shortcuts, shortcut_key, shortcut)
        return result

    def _usual_outputs(self, op: str) -> list[str]:
        """The engine refuses an unknown operator, and lists the known ones."""
        return self._usual.get(op, [])

    def _require_open(self) -> None:
        if self.closed:
            raise Cancelled("the client is closed, or belongs to the process that forked this one")

    def _device_for(self, values: Sequence[Any], holder: Device | None = None) -> Device:
        """That of the resident tensors, or else of the first CUDA tensor, or else the home.

        `holder` has resident tensors that are not among the values.
        """
        self._require_open()
        residents = [value._blocking() for value in values if isinstance(value, Resident)]
        for tensor in residents:
            if not (isinstance(tensor, LocalTensor) and tensor.client is self):
                raise InvalidArgument(f"{tensor!r} belongs to another client")
        holders: set[Device] = {getattr(tensor, "_device") for tensor in residents}  # noqa: B009
        if holder:
            holders.add(holder)
        if len(holders) > 1:
            names = " and ".join(sorted(device.id for device in holders))
            raise InvalidArgument(f"the request's tensors are on different devices: {names}")
        home: Device = next(iter(holders or self._devices.values()))
        where = _arrays.torch_device(values)
        if holders or not (self._follows_tensors and cuda.is_gpu(where)):
            return home
        if home.id == "cpu":
            warnings.warn(
                "kernelserve was installed without kernels for this GPU, so it copies your tensors"
                " to the CPU and computes there. Install it again with nvcc on the PATH",
                stacklevel=1,
            )
            return home
        with self._lock:
            if (name := f"{home.id.partition(':')[0]}:{where.index}") not in self._devices:
                self._devices[name] = Device(name, *self._settings)
            return self._devices[name]

    def _shares_gpu_with(self, value: Any) -> bool:
        return True


def _close_inherited() -> None:
    """A fork leaves the engines' threads behind."""
    inherited = list(_open_clients)
    _open_clients.clear()
    for client in inherited:
        with suppress(Error):
            client.close()


os.register_at_fork(after_in_child=_close_inherited)
