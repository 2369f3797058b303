"""A result whose fields, but for its outputs, are made only if somebody reads them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from kernelserve._steps import Launch, Positions, Result, StepResult, Timing

# For each output of a call: the position of its step, and its name there.
Sources = Sequence[tuple[int, str]]


class Report(NamedTuple):
    """What the engine says of a call that it ran on its own stream."""

    timing: Timing
    replayed: bool


class Cost(NamedTuple):
    flops: float
    bytes: float
    scratch_bytes: int


# The outputs' values, the extension's listing of the steps, and either a report or, for a call on
# the caller's own stream, the steps' times if they are known.
Outcome = tuple[list[Any], Any, Report | list[float]]


class _Steps(Sequence[StepResult]):
    def __init__(self, outcome: Outcome, outputs: dict[int, dict[str, Any]]) -> None:
        _, self._listing, times = outcome
        self._times, self._outputs = [] if isinstance(times, Report) else times, outputs

    def __len__(self) -> int:
        return len(self._listing)

    def __getitem__(self, index: Any) -> Any:
        position = range(len(self))[index]
        if isinstance(position, range):
            return [self[each] for each in position]
        fields = self._listing[position]
        if self._times:
            fields["kernel_us"] = self._times[position]
        micros, flops, size = (
            fields["kernel_us"] or float("inf"),
            *map(fields.pop, Cost._fields[:2]),
        )
        fields["launches"] = list(map(Launch._make, fields["launches"]))
        rates = {"tflops": flops / micros / 1e6, "gbps": size / micros / 1e3}
        return StepResult(**fields, **rates, outputs=self._outputs.setdefault(position, {}))

    def __repr__(self) -> str:
        return f"<{len(self)} steps>"


class LocalResult(Result):
    _unread: tuple[Outcome, Sources, str, bool]
    _may_be_tracked = False  # By autograd. A shortcut takes no such tensor.

    @property
    def cost(self) -> Cost:
        """The last step's work, and the scratch memory that the call took from its caller."""
        listing = self._unread[0][1]
        last = listing[len(listing) - 1]
        return Cost(last["flops"], last["bytes"], listing.scratch_bytes)

    def __getattr__(self, name: str) -> Any:
        if name not in Result.__match_args__:
            raise AttributeError(f"a result has no attribute {name!r}")
        outcome, sources, device, is_program = self._unread
        values, listing, times = outcome
        outputs: dict[int, dict[str, Any]] = {}
        for (position, own_name), value in zip(sources, values, strict=True):
            outputs.setdefault(position, {})[own_name] = value
        if not is_program:
            outputs[len(listing) - 1] = self.outputs
        if not isinstance(times, Report):
            batch = () if listing.batch_rows is None else (1, listing.batch_rows)
            times = Report(Timing(0, 0, sum(times), 0, sum(times), False, *batch), False)
        steps = _Steps(outcome, outputs)
        fields = {"server": "local", "device": device, "steps": steps, "_positions": {}}
        vars(self).update(vars(steps[-1]) | fields | times._asdict() | vars(self))
        return vars(self)[name]

    def __reduce__(self) -> tuple[Any, ...]:
        fields = {name: getattr(self, name) for name in Result.__match_args__}
        return Result, tuple((fields | {"steps": list(self.steps), "_positions": {}}).values())


def result_of(
    outputs: dict[str, Any],
    outcome: Outcome,
    sources: Sources,
    device: str,
    positions: Positions | None = None,
    is_program: bool = False,
) -> LocalResult:
    result = object.__new__(LocalResult)
    fields = result.__dict__
    fields["outputs"], fields["_unread"] = outputs, (outcome, sources, device, is_program)
    if positions:
        fields["_positions"] = positions
    return result
