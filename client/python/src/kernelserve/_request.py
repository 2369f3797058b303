"""Turns steps into a RunRequest, but for what depends on the replica that gets it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from kernelserve import _arrays, _dtypes, _scalars, _wire
from kernelserve._errors import InvalidArgument
from kernelserve._steps import Step, StepOutput
from kernelserve._target import Target
from kernelserve._tensor import Resident, ResidentTensor
from kernelserve.sharing import cuda
from kernelserve.sharing.cuda import Buffer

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


class Request:
    def __init__(self, steps: Sequence[Step], priority: str, profile: bool) -> None:
        self.steps = steps
        self.message = _wire.message(
            "RunRequest", priority=priority_number(priority), profile=bool(profile)
        )
        self.residents: list[tuple[ResidentTensor, Use]] = []
        self._locals: dict[int, Local] = {}
        self._positions: dict[Step, int] = {}
        for position, step in enumerate(steps):
            self._add(step)
            self._positions[step] = position
        self.locals = sorted(self._locals.values(), key=lambda local: local.buffer.nbytes)
        # For each step, by output name. The empty name stands for the first output.
        self.targets: list[dict[str, Target]] = []
        for step in steps:
            self._add_targets(step)
        # Where results belong, or None if they are NumPy arrays.
        self.device = _arrays.torch_device(v for step in steps for v in step.inputs.values())

    def _add(self, step: Step) -> None:
        target = self.message.steps.add(op=step.op, kernel=step.kernel, space=step.space)
        for name, value in _scalars.typed_inputs(step).items():
            self._set_input(value, (step.op, name, target.inputs[name]))
        for name, value in step.attrs.items():
            _set_attribute(target.attrs[name], value, step.op, name)

    def _set_input(self, value: object, use: Use) -> None:
        op, name, target = use
        if isinstance(value, Step):
            value = value[""]
        if isinstance(value, StepOutput):
            if value.step not in self._positions:
                raise InvalidArgument(
                    f"{op}: input {name!r} comes from a step that is not earlier in the list"
                )
            target.from_step.step = self._positions[value.step]
            target.from_step.output = value.name
        elif isinstance(value, Resident):
            self.residents.append((value._blocking(), use))
        else:
            if id(value) not in self._locals:
                self._locals[id(value)] = Local(cuda.buffer_of(value, f"{op}: input {name!r}"))
            self._locals[id(value)].uses.append(use)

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
