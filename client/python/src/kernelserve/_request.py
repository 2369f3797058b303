"""Turns steps into a RunRequest, and a RunResponse into results."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from kernelserve import _arrays, _dtypes, _wire
from kernelserve._arrays import Source
from kernelserve._errors import InvalidArgument
from kernelserve._steps import Result, Step, StepOutput, StepResult, Timing
from kernelserve._tensor import Resident

_INLINE_BYTES = 4 << 20


@dataclass
class Local:
    """An array of the caller's, and each input that it is: operator, name and Input message."""

    source: Source
    uses: list[tuple[str, str, _wire.Message]] = field(default_factory=list)


def _set_attribute(target: _wire.Message, value: Any, what: str) -> None:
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
    elif isinstance(value, type) or "dtype" in type(value).__name__.lower():
        target.string_value = _dtypes.NAMES[_dtypes.parse(value)]
    else:
        raise InvalidArgument(
            f"{what} is a {type(value).__name__}; expected a bool, number, string or dtype"
        )


class Request:
    """The smallest arrays travel inline. The caller gives handles to those left in `large`."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self.message = _wire.message("RunRequest")
        self._locals: dict[int, Local] = {}
        self._positions: dict[Step, int] = {}
        for position, step in enumerate(steps):
            self._add(step, last=position == len(steps) - 1)
            self._positions[step] = position
        self._inline: list[Source] = []
        self.large: list[Local] = []
        room = _INLINE_BYTES
        for local in sorted(self._locals.values(), key=lambda local: local.source.nbytes):
            room -= local.source.nbytes
            if room < 0:
                self.large.append(local)
                continue
            spec = _arrays.spec(local.source.dtype, local.source.array.shape)
            tensor = _wire.message("InlineTensor", spec=spec, payload=len(self._inline))
            for _, _, target in local.uses:
                target.tensor.CopyFrom(tensor)
            self._inline.append(local.source)

    def encode(self) -> bytes:
        return _wire.encode(self.message, [source.dense_bytes() for source in self._inline])

    def _add(self, step: Step, last: bool) -> None:
        target = self.message.steps.add(op=step.op, kernel=step.kernel or "")
        for name, value in step.inputs.items():
            self._set_input(target.inputs[name], value, step.op, name)
        for name, value in step.attrs.items():
            _set_attribute(target.attrs[name], value, f"{step.op}: attribute {name!r}")
        for name in step.outputs or ([""] if last or step.keep else []):
            target.outputs.add(name=name, delivery=_wire.RESIDENT if step.keep else _wire.AUTO)

    def _set_input(self, target: _wire.Message, value: object, op: str, name: str) -> None:
        what = f"{op}: input {name!r}"
        if isinstance(value, Step):
            value = value[""]
        if isinstance(value, StepOutput):
            if value.step not in self._positions:
                raise InvalidArgument(f"{what} comes from a step that is not earlier in the list")
            position = self._positions[value.step]
            target.from_step.CopyFrom(
                _wire.message("StepOutputRef", step=position, output=value.name)
            )
        elif isinstance(value, Resident):
            target.handle = value.handle
        else:
            if id(value) not in self._locals:
                self._locals[id(value)] = Local(Source.of(value, what))
            self._locals[id(value)].uses.append((op, name, target))


def read_result(data: bytes, adopt: Callable[[_wire.Message], Any]) -> Result:
    """Inline outputs become arrays, and resident ones whatever `adopt` makes of them."""
    reply, payloads = _wire.decode("RunResponse", data)

    def value(output: _wire.Message) -> Any:
        if output.HasField("resident"):
            return adopt(output.resident)
        spec = output.tensor.spec
        flat = np.frombuffer(payloads[output.tensor.payload], np.uint8).copy()
        return flat.view(_dtypes.BY_NUMBER[spec.dtype]).reshape(tuple(spec.shape))

    steps = [
        StepResult(
            step.op,
            step.kernel,
            step.config,
            step.kernel_us,
            step.tflops,
            step.gbps,
            {output.name: value(output) for output in step.outputs},
        )
        for step in reply.steps
    ]
    timing = Timing(*(getattr(reply.timing, name) for name in Timing.__match_args__))
    return Result(**vars(steps[-1]), device=reply.device, timing=timing, steps=steps)
