"""One device's engine, and the two ways in which a call runs on it.

A call on arrays that kernels can address is *launched*, on the caller's stream and memory. Any
other is *queued*, as on a server: it runs on the engine's own stream, and the caller waits for it.
"""

import sys
import warnings
from collections.abc import Callable, Generator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from kernelserve import _arrays, _dtypes, _wire
from kernelserve._definition import Definition
from kernelserve._errors import InvalidArgument
from kernelserve._steps import Timing
from kernelserve._target import Target, note_change
from kernelserve._tensor import Resident
from kernelserve.local import extension, places
from kernelserve.local.identities import Identities
from kernelserve.local.places import Place, dense_array
from kernelserve.local.results import Outcome, Report
from kernelserve.local.tensor import LocalTensor
from kernelserve.sharing import cuda


class Asked(NamedTuple):
    """One output of a call."""

    number: int  # Among those of the extension's `Steps`.
    name: str  # There.
    keep: bool = False
    target: Any = None
    what: str = ""  # For errors about the target.


class Lent(NamedTuple):
    place: Place
    native: Any


def _on_host(array: _dtypes.Array, is_device: bool = False) -> tuple[Any, ...]:
    return _dtypes.NUMBERS[array.dtype], array.shape, array.ctypes.data, is_device


def _local(value: Resident) -> LocalTensor:
    if not isinstance(tensor := value._blocking(), LocalTensor):
        raise InvalidArgument(f"{tensor!r} is on a server, and this client is local")
    return tensor


def fill(target: Any, value: Any, what: str) -> Any:
    """Gives the target, once it holds an output."""
    if value is not target:
        checked = Target(target, what, [])
        checked.check(_dtypes.parse(value.dtype), tuple(value.shape))
        _arrays.fill(target, value)
    elif type(target) is not np.ndarray:
        note_change(target)
    return target


class Device:
    _has_plugins = False  # They belong to the process.

    def __init__(
        self, name: str, plugins: Sequence[str], trust_versions: bool, untried_kernels: bool
    ) -> None:
        self._module = extension.load()
        self.native = self._module.open(name, plugins, untried_kernels)
        self.id: str = self.native.device["id"]
        if self.native.left_out:
            warnings.warn(
                f"kernelserve's tuned kernels have never run on a {self.native.device['name']}, so"
                " only its slower, portable ones are used. Run `kernelserve selftest` on this card,"
                " and then start your program with connect('local', untried_kernels=True)",
                stacklevel=1,
            )
        self._identities = Identities(partial(self._module.Identity, self.native), trust_versions)
        # Plug-ins are promised an alignment that the host's arrays do not have.
        Device._has_plugins |= bool(plugins)
        self._launches = not (Device._has_plugins and self.id == "cpu")
        self._lent: dict[object, Lent | None] = {}  # By PyTorch's device, or None for NumPy.
        step = {
            "op": "copy",
            "inputs": {"x": "x"},
            "attrs": {},
            "kernel": "",
            "space": "",
            "label": "",
        }
        self._copy = self._module.Steps(self.native, [step], [], False)

    def lent(self, where: Any) -> Lent | None:
        """For results on that device of PyTorch's, or in NumPy for None."""
        if where not in self._lent:
            place = Place() if where is None and self.id == "cpu" else None
            if where is not None:
                place = places.torch_place(where, self.id, self._identities)
            is_usable = place and self._launches
            self._lent[where] = (
                Lent(place, self._module.Place(place)) if place and is_usable else None
            )
        return self._lent[where]

    def build(self, definition: Definition, put: Callable[[Any], LocalTensor] | None) -> Any:
        """Gives the extension's `Steps`. With `put`, which makes a constant, they are stored."""
        residents = {id(use[2]): tensor for tensor, use in definition.residents}

        def source(message: _wire.Message) -> object:
            if message.HasField("from_step"):
                return message.from_step.step, message.from_step.output
            if message.HasField("program_input"):
                return message.program_input
            if put and id(message) in residents:
                return put(residents[id(message)])._native
            spec, data = message.tensor.spec, definition.payloads[message.tensor.payload]
            return spec.dtype, tuple(spec.shape), data.ctypes.data, False

        steps = [
            {
                **{name: getattr(step, name) for name in ("op", "kernel", "space", "label")},
                "inputs": {name: source(step.inputs[name]) for name in sorted(step.inputs)},
                "attrs": {n: getattr(v, v.WhichOneof("value")) for n, v in step.attrs.items()},
            }
            for step in definition.message.steps
        ]
        outputs = [
            (output.name, (output.from_step.step, output.from_step.output))
            for output in definition.message.outputs
        ]
        batching = definition.batch_axis, list(definition.message.unbatched_inputs)
        return self._module.Steps(self.native, steps, outputs, put is not None, *batching)

    def perform(
        self,
        client: Any,
        steps: Any,
        inputs: Mapping[str, tuple[Any, str]],
        asked: Sequence[Asked],
        profile: bool,
    ) -> Outcome:
        """`inputs` has each value with its name for errors."""
        where = _arrays.torch_device(value for value, _ in inputs.values())
        for output in asked:
            if output.target is not None:
                Target(output.target, output.what, [])  # Refuses a bad one before anything runs.
        outcome, lent = None, self.lent(where)
        if lent and not (profile or any(output.keep for output in asked)):
            outcome = self._launch(steps, lent, inputs, asked)
        if outcome is None:
            deliveries = [(output.name, output.keep) for output in asked]
            bound, _alive = self._bind(inputs, lent)
            outcome = self._take(
                client, self._queue(steps, bound, deliveries, profile), asked, where
            )
        values = outcome[0]
        for index, output in enumerate(asked):
            if output.target is not None:
                values[index] = fill(output.target, values[index], output.what)
        return outcome

    def loop(
        self,
        steps: Any,
        inputs: Mapping[str, tuple[Any, str]],
        asked: Sequence[Asked],
        loop: _wire.Message,
    ) -> Generator[Outcome, None, None]:
        where = _arrays.torch_device(value for value, _ in inputs.values())
        # The loop reads its inputs again whenever it resumes.
        copies = {
            name: (value if isinstance(value, Resident) else dense_array(value, what).copy(), what)
            for name, (value, what) in inputs.items()
        }
        bound, _alive = self._bind(copies, None, may_share=False)
        self.synchronize()
        deliveries = [(output.name, False) for output in asked]
        rounds = self._module.Loop(
            steps, bound, deliveries, loop.rounds, dict(loop.carry), loop.stop
        )
        try:
            listing = None
            while reply := rounds.next():
                values, listed, report = self._take(None, reply, asked, where)
                listing = listing or listed  # Only the first round has one.
                yield values, listing, report
        finally:
            rounds.stop()

    def put(self, value: Any, dtype: object) -> Any:
        """Gives the extension's `Resident`."""
        buffer = cuda.buffer_of(value, "the array", dtype)
        lent = self.lent(value.device) if isinstance(buffer, cuda.OnGpu) else None
        if lent is None:
            value = dense_array(value, "the array", dtype)
        bound, _alive = self._bind({"x": (value, "the array")}, lent)
        return self._queue(self._copy, bound, [("out", True)], False)[0]["out"]

    def read(self, resident: Any, where: Any, into: Any = None) -> Any:
        """Gives a NumPy array, or a PyTorch tensor on `where`. `into` is a dense array to fill."""
        lent = self.lent(cuda.resolve(where)) if where is not None and self.id != "cpu" else None
        if lent:
            result = lent.place.makers[resident.dtype](resident.shape)
            target = result.data_ptr(), True
        else:
            dtype = _dtypes.BY_NUMBER[resident.dtype]
            result = np.empty(resident.shape, dtype) if into is None else into
            target = result.ctypes.data, self.id == "cpu"
        self._queue(self._copy, {"x": resident}, [("out", target)], False)
        return result if lent or where is None else _arrays.to_torch(result, where)

    def synchronize(self) -> None:
        """Waits for the caller's work on this device, and raises what a launch has found."""
        for place, native in filter(None, list(self._lent.values())):
            with place.selected():
                if place.is_capturing():
                    raise InvalidArgument(
                        "this call has to wait for the device, which it cannot while a CUDA graph"
                        " is being captured"
                    )
                place.synchronize()
                self._module.check(self.native, native)

    def _launch(
        self, steps: Any, lent: Lent, inputs: Mapping[str, tuple[Any, str]], asked: Sequence[Asked]
    ) -> Outcome | None:
        numbers = tuple(output.number for output in asked)
        targets = tuple(output.target for output in asked)
        launch: Callable[..., Outcome | None] = partial(self._module.launch, steps, lent.native)
        # Most inputs need no tidying, which takes longer than the launch.
        given = {name: value for name, (value, _) in inputs.items()}
        if outcome := launch(given, numbers, targets, False):
            return outcome
        with lent.place.selected():
            readable = {
                name: _local(value)
                if isinstance(value, Resident)
                else lent.place.readable(value, what)
                for name, (value, what) in inputs.items()
            }
            return launch(readable, numbers, targets, True)

    def _bind(
        self, inputs: Mapping[str, tuple[Any, str]], lent: Lent | None, may_share: bool = True
    ) -> tuple[dict[str, Any], list[Any]]:
        """Gives the inputs of a queued call, and the arrays that must live as long as it runs."""
        bound, alive = {}, []
        for name, (value, what) in inputs.items():
            if isinstance(value, Resident):
                bound[name] = _local(value)._native
            elif lent and self.id != "cpu" and _arrays.is_torch(value):
                with lent.place.selected():
                    alive.append(tensor := lent.place.dense(lent.place.readable(value, what)))
                bound[name] = lent.place.dtypes[tensor.dtype], tensor.shape, tensor.data_ptr(), True
            else:
                alive.append(array := dense_array(value, what))
                bound[name] = _on_host(array, may_share and self.id == "cpu")
        return bound, alive

    def _queue(
        self, steps: Any, bound: dict[str, Any], deliveries: list[Any], profile: bool
    ) -> Any:
        self.synchronize()
        return steps.run(bound, deliveries, bool(profile))

    def _take(self, client: Any, reply: Any, asked: Sequence[Asked], where: Any) -> Outcome:
        outputs, listing, timing, replayed = reply
        values = []
        for output in asked:
            value = outputs.pop(output.name)
            if isinstance(value, tuple):
                value = np.frombuffer(value[2], _dtypes.BY_NUMBER[value[0]]).reshape(value[1])
                values.append(value if where is None else _arrays.to_torch(value, where))
            else:
                values.append(
                    LocalTensor(client, self, value) if output.keep else self.read(value, where)
                )
        return values, listing, Report(Timing(*timing), replayed)


def current_gpu() -> int:
    """PyTorch's, without starting CUDA."""
    gpus = getattr(sys.modules.get("torch"), "cuda", None)
    return int(gpus.current_device()) if gpus and gpus.is_initialized() else 0
