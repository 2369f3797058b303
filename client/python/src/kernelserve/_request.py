"""Turns steps into a RunRequest, but for what depends on the replica that gets it."""

import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from kernelserve import _arrays, _dtypes, _scalars, _wire
from kernelserve._errors import InvalidArgument
from kernelserve._replica import Replica
from kernelserve._steps import Input, Positions, Result, Step, StepOutput, result_of
from kernelserve._target import Target
from kernelserve._tensor import Resident, ResidentTensor
from kernelserve.sharing import cuda
from kernelserve.sharing.cuda import Buffer
from kernelserve.transport.call import Call
from kernelserve.transport.session import Schema

INLINE_BYTES = 4 << 20  # The most bytes of arrays that travel in a request.
_PRIORITIES = {"normal": 0, "low": 1, "high": 2}

# An operator, the name of one of its inputs, and that input's message.
Use = tuple[str, str, _wire.Message]


@dataclass
class Local:
    """An array of the caller's, and each input that it is."""

    buffer: Buffer
    uses: list[Use] = field(default_factory=list)


def priority_number(priority: str) -> int:
    if not isinstance(priority, str) or priority not in _PRIORITIES:
        raise InvalidArgument(f"priority is {priority!r}; expected 'low', 'normal' or 'high'")
    return _PRIORITIES[priority]


def _set_attribute(target: _wire.Message, value: Any, op: str, name: str) -> None:
    if isinstance(value, np.generic) or (_arrays.is_torch(value) and value.ndim == 0):
        value = value.item()
    if isinstance(value, bool):
        target.bool_value = value
    elif isinstance(value, int) and abs(value) < 2**63:
        target.int_value = value
    elif isinstance(value, int | float):
        target.float_value = float(value)
    elif isinstance(value, str):
        target.string_value = value
    elif isinstance(value, tuple | list) and all(isinstance(n, int | np.integer) for n in value):
        target.string_value = f"[{','.join(map(str, value))}]"  # A shape, or an order of axes.
    elif isinstance(value, type | np.dtype) or "dtype" in type(value).__name__.lower():
        target.string_value = _dtypes.NAMES[_dtypes.parse(value)]
    else:
        raise InvalidArgument(
            f"{op}: attribute {name!r} is a {type(value).__name__};"
            " expected a bool, number, string, dtype or sequence of integers"
        )


class Steps:
    """Writes steps into a message, but for the inputs that are `residents` or `locals`."""

    def __init__(self, steps: Sequence[Step], message: _wire.Message) -> None:
        self.message = message
        self.residents: list[tuple[ResidentTensor, Use]] = []
        self.positions: Positions = {}
        self._locals: dict[int, Local] = {}
        numbers = _scalars.Numbers(steps)
        for position, step in enumerate(steps):
            target = self._add(step)
            for name, value in numbers.typed_inputs(position).items():
                self._set_input(value, (step.op, name, target.inputs[name]))
            self.positions[weakref.ref(step)] = position
        self.locals = sorted(self._locals.values(), key=lambda local: local.buffer.nbytes)

    def _add(self, step: Step) -> _wire.Message:
        if not isinstance(step.label, str):
            raise InvalidArgument(f"{step.op}: the label is {step.label!r}; expected text")
        target = self.message.steps.add(op=step.op, kernel=step.kernel, space=step.space)
        if step.label:
            target.label = step.label
        for name, value in step.attrs.items():
            _set_attribute(target.attrs[name], value, step.op, name)
        return target

    def _set_input(self, value: object, use: Use) -> None:
        op, name, target = use
        if isinstance(value, Step | StepOutput):
            if not self._refer(value, target.from_step):
                raise InvalidArgument(
                    f"{op}: input {name!r} comes from a step that is not earlier in the list"
                )
        elif isinstance(value, Resident):
            self.residents.append((value._blocking(), use))
        elif isinstance(value, Input):
            self._leave_open(value, use)
        else:
            if id(value) not in self._locals:
                self._locals[id(value)] = Local(cuda.buffer_of(value, f"{op}: input {name!r}"))
            self._locals[id(value)].uses.append(use)

    def _refer(self, value: Step | StepOutput, target: _wire.Message) -> bool:
        """Fills a StepOutputRef. False if the step has not been written."""
        step, name = (value, "") if isinstance(value, Step) else (value.step, value.name)
        if (position := self.positions.get(weakref.ref(step))) is not None:
            target.step, target.output = position, name
        return position is not None

    def _leave_open(self, _value: Input, use: Use) -> None:
        raise InvalidArgument(
            f"{use[0]}: input {use[1]!r} is an Input, which only the steps of a program take"
        )


class Request(Steps):
    changes = False  # Whether it is known to change a tensor, whatever its inputs.

    def __init__(self, steps: Sequence[Step], priority: str, profile: bool) -> None:
        fields = {"priority": priority_number(priority), "profile": bool(profile)}
        super().__init__(steps, _wire.message("RunRequest", **fields))
        self.steps = steps
        # For each step, by output name. The empty name stands for the first output.
        self.targets: list[dict[str, Target]] = []
        for step in steps:
            self._add_targets(step)
        # Where results belong, or None if they are NumPy arrays.
        self.device = _arrays.torch_device(v for step in steps for v in step.inputs.values())

    def schema(self, op: str, replica: Replica, call: Call) -> Schema:
        return replica.session.schema(op, call)

    def parts(self, message: _wire.Message) -> Sequence[_wire.Message]:
        """Of the request or its reply: for each step, the message that has its `outputs`."""
        steps: Sequence[_wire.Message] = message.steps
        return steps

    def result(self, reply: _wire.Message, outputs: list[dict[str, Any]], server: str) -> Result:
        return result_of(reply, outputs, server, self.positions)

    def _add_targets(self, step: Step) -> None:
        self.targets.append({})
        if step.out is None:
            return
        if step.keep:
            raise InvalidArgument(f"{step.op}: 'out' and 'keep' exclude each other")
        for name, value in (step.out if isinstance(step.out, Mapping) else {"": step.out}).items():
            others = [local.buffer for local in self.locals]
            others += [t.buffer for targets in self.targets for t in targets.values() if t.buffer]
            what = f"{step.op}: out[{name!r}]" if name else f"{step.op}: 'out'"
            self.targets[-1][name] = Target(value, what, others)
