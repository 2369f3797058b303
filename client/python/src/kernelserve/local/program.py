"""A program that the engine in this process has stored."""

from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from typing import Any

from kernelserve import _dtypes, _grad, _wire
from kernelserve._definition import Definition
from kernelserve._errors import InvalidArgument, NotFound
from kernelserve._program import Program
from kernelserve._steps import Result, Step
from kernelserve._tensor import ReplicatedTensor, ResidentTensor
from kernelserve.local.calls import name_target, targets_of
from kernelserve.local.device import Asked, Device
from kernelserve.local.results import Outcome, result_of
from kernelserve.local.tensor import LocalTensor

_OP = "program"


class LocalProgram(Program):
    """One with no resident tensor is stored on each device that a call needs it on."""

    def __init__(self, client: Any, source: Definition | str, loaded: Any = None) -> None:
        """For a model, `source` is its name, and `loaded` its steps on the client's home device."""
        self.client, self._source = client, source
        self._stored: dict[Device, tuple[Any, list[LocalTensor]]] = {}
        self._home: Device | None
        if isinstance(source, str):
            self._home = client._device_for([])
            self._stored[self._home] = loaded, []
            self._dtypes = {name: _dtypes.BY_NUMBER[each] for name, each in loaded.dtypes.items()}
            self._positions = {}
        else:
            own = [each for each, _ in source.residents if not isinstance(each, ReplicatedTensor)]
            self._home = client._device_for(own) if own else None
            self._dtypes, self._positions = source.dtypes, source.positions
            source.name_usual_outputs(client._usual_outputs)
        native = self._on(client._device_for([], self._home))
        self.batch_axis = native.batch_axis
        self.inputs = tuple(native.inputs)
        self.outputs = tuple(name for name, *_ in native.outputs)
        self._numbers = {name: number for number, name in enumerate(self.outputs)}
        self._sources = [(position, own_name) for _, position, own_name in native.outputs]
        client._programs.add(self)

    def __call__(
        self,
        inputs: Mapping[str, object] | None = None,
        /,
        *,
        outputs: Sequence[str] | None = None,
        keep: bool = False,
        out: Any = None,
        timeout: float | None = None,
        priority: str | None = None,
        profile: bool = False,
        traceparent: str | None = None,
        **named: object,
    ) -> Result:
        step = Step(_OP, self._bind(inputs, named), outputs=outputs, keep=keep, out=out)
        device, native, bound, asked = self._prepare(step)
        outcome = device.perform(self.client, native, bound, asked, profile)
        return self._result(step, device, asked, outcome)

    def another_reference(self) -> "LocalProgram":
        """Releasing it leaves this one as it is."""
        other = object.__new__(LocalProgram)
        vars(other).update(vars(self), _stored=dict(self._stored))
        self.client._programs.add(other)
        return other

    def release(self) -> None:
        self._source, self._home = None, None
        self._stored.clear()

    def _rounds(
        self, step: Step, fields: _wire.Message, priority: str, new_call: Callable[[], Any]
    ) -> Generator[Result, None, None]:
        device, native, bound, asked = self._prepare(step)
        with closing(device.loop(native, bound, asked, fields)) as rounds:
            for outcome in rounds:
                yield self._result(step, device, asked, outcome)
                self.client._require_open()

    def _prepare(self, step: Step) -> tuple[Device, Any, dict[str, Any], list[Asked]]:
        device = self.client._device_for([*step.inputs.values()], self._home)
        bound = {name: (value, f"{_OP}: input {name!r}") for name, value in step.inputs.items()}
        targets = targets_of(step.out)
        if targets and step.keep:
            raise InvalidArgument(f"{_OP}: 'out' and 'keep' exclude each other")
        keys = {name or next(iter(self.outputs), "out"): name for name in targets}
        asked = []
        for name in dict.fromkeys([*(step.outputs or self.outputs), *keys]):
            if name not in self._numbers:
                known = ", ".join(map(repr, self.outputs))
                raise InvalidArgument(
                    f"the program has no output {name!r}; its outputs are: {known}"
                )
            target = (targets[keys[name]], name_target(_OP, keys[name])) if name in keys else ()
            asked.append(Asked(self._numbers[name], name, bool(step.keep), *target))
        return device, self._on(device), bound, asked

    def _result(
        self, step: Step, device: Device, asked: Sequence[Asked], outcome: Outcome
    ) -> Result:
        outputs = {output.name: value for output, value in zip(asked, outcome[0], strict=True)}
        sources = [self._sources[output.number] for output in asked]
        result = result_of(outputs, outcome, sources, device.id, self._positions, is_program=True)
        _grad.guard_results([step], [result])
        return result

    def _on(self, device: Device) -> Any:
        if (definition := self._source) is None:
            raise NotFound("the program was released")
        if device not in self._stored and isinstance(definition, Definition):
            constants: dict[int, LocalTensor] = {}

            def put(tensor: ResidentTensor) -> Any:
                if not (isinstance(tensor, ReplicatedTensor) and tensor._source):
                    return tensor
                if id(tensor) not in constants:
                    native = device.put(tensor._source.array, None)
                    constants[id(tensor)] = LocalTensor(self.client, device, native)
                return constants[id(tensor)]

            self._stored[device] = device.build(definition, put), list(constants.values())
        return self._stored[device][0]
