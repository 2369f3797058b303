"""The steps of a request, and their results."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, NamedTuple


class Step:
    """One operator's call, for `Client.run_steps`.

    An input is an array, a resident tensor, an earlier step (for its first output) or
    `step["name"]`. Inputs and attributes that are None are left out. `outputs` names those to get
    back; by default the last step gives its usual ones, as do steps with `keep`, which leaves them
    on the device. `out` is an array for the first output to fill, or arrays by output name.
    `space="full"` has the server time the candidate kernels, once for each problem.
    `attrs` is for attributes whose names cannot be keywords.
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
        given = {**(attrs or {}), **attributes}
        self.attrs = {name: value for name, value in given.items() if value is not None}

    def __getitem__(self, output: str) -> "StepOutput":
        return StepOutput(self, output)


def take_request_options(options: dict[str, Any]) -> dict[str, Any]:
    """Removes the keywords of `Client.run` that are not a step's, and gives them."""
    names = options.keys() & {"timeout", "priority", "profile", "traceparent"}
    return {name: options.pop(name) for name in names}


@dataclass(frozen=True)
class StepOutput:
    step: Step
    name: str


@dataclass(frozen=True)
class Timing:
    """The server's times for a request. Chunked transfers are not part of them."""

    queue_us: float
    upload_us: float
    kernel_us: float
    download_us: float
    total_us: float
    overlapped: bool


class Launch(NamedTuple):
    """One of a profiled step's launches."""

    name: str
    us: float


@dataclass(frozen=True, eq=False)
class StepResult(Mapping[str, Any]):
    """A step's outputs by name, and how they were computed."""

    op: str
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


@dataclass(frozen=True, eq=False)
class Result(StepResult):
    """The last step's result, with the whole request's."""

    server: str
    device: str
    timing: Timing
    steps: list[StepResult]


_timing_fields = attrgetter(*Timing.__match_args__)


def result_of(reply: Any, outputs: list[dict[str, Any]], server: str) -> Result:
    """From a RunResponse, and each step's outputs."""
    steps = []
    for done, values in zip(reply.steps, outputs, strict=True):
        launches = [Launch(launch.name, launch.us) for launch in done.launches]
        sections = {section.name: section.ticks for section in done.sections}
        rates = (done.kernel_us, done.tflops, done.gbps)
        figures = (*rates, launches, sections, done.candidates_timed)
        steps.append(StepResult(done.op, done.kernel, done.config, *figures, values))
    timing = Timing(*_timing_fields(reply.timing))
    return Result(**vars(steps[-1]), server=server, device=reply.device, timing=timing, steps=steps)
