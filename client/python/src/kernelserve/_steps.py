"""The steps of a request, and their results."""

import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from operator import attrgetter, index
from typing import Any, NamedTuple

from kernelserve import _dtypes
from kernelserve._errors import InvalidArgument


class Input:
    """A step's input that each call of a program binds by name.

    `dtype` is that of the Python numbers which are bound to it, or are combined with it. A saved
    model tells its callers that dtype and `shape`, in which -1 or None stands for any size.
    In a program with a batch axis, `batched=False` marks an input that lacks it.
    """

    def __init__(
        self,
        name: str,
        dtype: object = None,
        shape: Sequence[int | None] | None = None,
        *,
        batched: bool = True,
    ) -> None:
        if not (isinstance(name, str) and name):
            raise InvalidArgument(f"an Input's name is {name!r}; expected some text")
        self.name = name
        self.batched = bool(batched)
        self.dtype = None if dtype is None else _dtypes.parse(dtype)
        self.shape = None
        if shape is not None:
            with suppress(TypeError):
                self.shape = tuple(-1 if size is None else index(size) for size in shape)
            if self.shape is None or len(self.shape) > 8 or min(self.shape, default=0) < -1:
                raise InvalidArgument(
                    f"the input {name!r} has the shape {shape!r}; expected up to 8 sizes,"
                    " with -1 for any"
                )
            if dtype is None:
                raise InvalidArgument(f"the input {name!r} has a shape, so it needs a dtype too")


class Step:
    """One operator's call, for `Client.run_steps` or `Client.program`.

    An input is an array, a resident tensor, an earlier step (for its first output) or
    `step["name"]`. Inputs and attributes that are None are left out. `outputs` names those to get
    back; by default the last step gives its usual ones, as do steps with `keep`, which leaves them
    on the device. `out` is an array for the first output to fill, or arrays by output name.
    `space="full"` has the server time the candidate kernels, once for each problem.
    `label` names the step in errors and results. `attrs` is for attributes whose names cannot be
    keywords.
    """

    def __init__(
        self,
        op: str,
        inputs: Mapping[str, object],
        /,
        *,
        outputs: Sequence[str] | None = None,
        keep: bool = False,
        out: Any = None,
        kernel: str | None = None,
        space: str | None = None,
        label: str = "",
        attrs: Mapping[str, object] | None = None,
        **attributes: object,
    ) -> None:
        self.op = op
        self.inputs = {name: value for name, value in inputs.items() if value is not None}
        self.outputs = [outputs] if isinstance(outputs, str) else outputs
        self.keep = keep
        self.out = out
        self.kernel = kernel
        self.space = space
        self.label = label
        given = {**(attrs or {}), **attributes}
        self.attrs = {name: value for name, value in given.items() if value is not None}

    def __getitem__(self, output: str) -> "StepOutput":
        return StepOutput(self, output)

    __iter__ = None  # Or Python would iterate by `__getitem__`, for ever.


REQUEST_OPTIONS = frozenset(("timeout", "priority", "profile", "traceparent"))


def take_request_options(options: dict[str, Any]) -> dict[str, Any]:
    """Removes the keywords of `Client.run` that are not a step's, and gives them."""
    return {name: options.pop(name) for name in options.keys() & REQUEST_OPTIONS}


@dataclass(frozen=True)
class StepOutput:
    step: Step
    name: str


@dataclass(frozen=True)
class Timing:
    """The server's times for a request. Chunked transfers are not part of them.

    For a program with a batch axis, `batch_calls` and `batch_rows` count what ran as one with it.
    """

    queue_us: float
    upload_us: float
    kernel_us: float
    download_us: float
    total_us: float
    overlapped: bool
    batch_calls: int = 0
    batch_rows: int = 0


class Launch(NamedTuple):
    """One of a profiled step's launches."""

    name: str
    us: float


@dataclass(frozen=True, eq=False)
class StepResult(Mapping[str, Any]):
    """A step's outputs by name, and how they were computed."""

    op: str
    label: str
    kernel: str
    config: str
    kernel_us: float
    tflops: float
    gbps: float
    launches: list[Launch]
    sections: dict[str, int]
    candidates_timed: int
    outputs: dict[str, Any]

    def __getitem__(self, name: str) -> Any:
        return self.outputs[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.outputs)

    def __len__(self) -> int:
        return len(self.outputs)


# Each step's place in its list. A result must not keep a step alive, and with it its tensors.
Positions = dict["weakref.ref[Step]", int]


@dataclass(frozen=True, eq=False)
class Result(StepResult):
    """The last step's result, with the whole request's. A program's has the program's outputs.

    `result[step]` is that step's result, and `result[step["name"]]` one of its outputs.
    """

    server: str
    device: str
    timing: Timing
    replayed: bool
    steps: Sequence[StepResult]
    _positions: Positions = field(repr=False)

    def __getitem__(self, key: str | Step | StepOutput) -> Any:
        if isinstance(key, str):
            return self.outputs[key]
        if isinstance(key, StepOutput):
            return self[key.step][key.name]
        if not isinstance(key, Step) or weakref.ref(key) not in self._positions:
            raise KeyError(key)
        return self.steps[self._positions[weakref.ref(key)]]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"steps": list(self.steps), "_positions": {}}


_timing_fields = attrgetter(*Timing.__match_args__)


def step_result(done: Any, outputs: dict[str, Any]) -> StepResult:
    """From a StepResult message."""
    launches = [Launch(launch.name, launch.us) for launch in done.launches]
    sections = {section.name: section.ticks for section in done.sections}
    figures = (done.kernel_us, done.tflops, done.gbps, launches, sections, done.candidates_timed)
    return StepResult(done.op, done.label, done.kernel, done.config, *figures, outputs)


def whole_result(
    reply: Any,
    server: str,
    last: StepResult,
    outputs: dict[str, Any],
    steps: Sequence[StepResult],
    positions: Positions,
) -> Result:
    """From a RunResponse. A frozen dataclass's own `__init__` would take several times as long."""
    result = object.__new__(Result)
    vars(result).update(
        vars(last),
        outputs=outputs,
        server=server,
        device=reply.device,
        timing=Timing(*_timing_fields(reply.timing)),
        replayed=reply.replayed,
        steps=steps,
        _positions=positions,
    )
    return result


def result_of(
    reply: Any, outputs: list[dict[str, Any]], server: str, positions: Positions
) -> Result:
    """From a RunResponse, and each step's outputs."""
    steps = [step_result(done, values) for done, values in zip(reply.steps, outputs, strict=True)]
    return whole_result(reply, server, steps[-1], outputs[-1], steps, positions)
