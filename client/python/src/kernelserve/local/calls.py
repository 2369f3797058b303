"""Steps that run once. Those that differ only in their arrays share what was planned for them."""

import weakref
from collections.abc import Hashable, Iterable, Mapping, Sequence
from copy import copy
from typing import Any

from kernelserve import _arrays, _scalars
from kernelserve._definition import Definition
from kernelserve._errors import InvalidArgument
from kernelserve._steps import Input, Positions, Step, StepOutput
from kernelserve.local import extension
from kernelserve.local.device import Asked, Device, fill
from kernelserve.local.results import LocalResult, result_of

_OPTIONS = ("attrs", "outputs", "keep", "kernel", "space", "label")


def targets_of(out: Any) -> Mapping[str, Any]:
    """By output name. The empty name stands for the first."""
    return {} if out is None else out if isinstance(out, Mapping) else {"": out}


def name_target(op: str, name: str) -> str:
    return f"{op}: out[{name!r}]" if name else f"{op}: 'out'"


def options_of(step: Step) -> dict[str, Any]:
    """The keywords that make the step again, but for `out`."""
    return {name: getattr(step, name) for name in _OPTIONS}


def key_of(op: str, options: Mapping[str, Any], out: Any, inputs: Iterable[Hashable]) -> Hashable:
    """All that a step's plan depends on but its arrays. Text tells 1 from 1.0 and from True."""
    targets = out is not None and (not isinstance(out, Mapping) or tuple(out))
    return op, repr(options), targets, *inputs


class Opened:
    """A request, with every input from outside it replaced by a name."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self.steps = steps = [] if isinstance(steps, Step) else list(steps)
        if not steps or not all(isinstance(step, Step) for step in steps):
            raise InvalidArgument("a request needs a list of one or more steps")
        self.inputs: dict[str, tuple[Any, str]] = {}  # With their names for errors.
        self.positions: Positions = {}
        self.sources: list[dict[str, str | tuple[int, str]]] = []
        self._names: dict[int, str] = {}
        numbers = _scalars.Numbers(steps)
        for position, step in enumerate(steps):
            typed = numbers.typed_inputs(position)
            self.sources.append({name: self._source(step, name, typed[name]) for name in typed})
            self.positions[weakref.ref(step)] = position

    def key(self) -> Hashable | None:
        """None if an attribute is a tensor, whose text does not show all of its value."""
        if any(_arrays.is_torch(value) for step in self.steps for value in step.attrs.values()):
            return None
        pairs = zip(self.steps, self.sources, strict=True)
        return tuple(key_of(s.op, options_of(s), s.out, sources.items()) for s, sources in pairs)

    def _source(self, step: Step, name: str, value: object) -> str | tuple[int, str]:
        what = f"{step.op}: input {name!r}"
        if isinstance(value, Step | StepOutput):
            source = value if isinstance(value, StepOutput) else StepOutput(value, "")
            if (position := self.positions.get(weakref.ref(source.step))) is None:
                raise InvalidArgument(f"{what} comes from a step that is not earlier in the list")
            return position, source.name
        if isinstance(value, Input):
            raise InvalidArgument(f"{what} is an Input, which only the steps of a program take")
        # A lone step's inputs keep their own names, so that a `Shortcut` can pass them as they are.
        if len(self.steps) == 1 or id(value) not in self._names:
            self._names[id(value)] = f"{name} {len(self.inputs)}" if name in self.inputs else name
            self.inputs[self._names[id(value)]] = value, what
        return self._names[id(value)]


class Template:
    """What requests with one key share, on one device."""

    def __init__(self, client: Any, device: Device, opened: Opened) -> None:
        self.device = device
        self.sources: list[tuple[int, str]] = []
        # For each output: whether it is kept, and its key in `targets_of`.
        self._wishes: list[tuple[bool, str | None]] = []
        steps: list[Step] = []
        for position, (step, sources) in enumerate(zip(opened.steps, opened.sources, strict=True)):
            self._ask(client, step, position, position == len(opened.steps) - 1)
            steps.append(plain := copy(step))
            plain.outputs, plain.keep, plain.out = None, False, None
            plain.inputs = {
                name: Input(source) if isinstance(source, str) else steps[source[0]][source[1]]
                for name, source in sources.items()
            }
        self._names = [f"{position}.{name}" for position, name in self.sources]
        outputs = {
            n: steps[at][own] for n, (at, own) in zip(self._names, self.sources, strict=True)
        }
        self.native = device.build(Definition(client, steps, outputs), None)

    def _ask(self, client: Any, step: Step, position: int, is_last: bool) -> None:
        targets = targets_of(step.out)
        if targets and step.keep:
            raise InvalidArgument(f"{step.op}: 'out' and 'keep' exclude each other")
        usual = client._usual_outputs(step.op)
        keys = {name or next(iter(usual), "out"): name for name in targets}
        names = step.outputs or (usual if step.keep or is_last else [])
        for name in dict.fromkeys([*names, *keys]):
            self.sources.append((position, name))
            self._wishes.append((bool(step.keep), keys.get(name)))

    def perform(self, client: Any, opened: Opened, profile: bool) -> LocalResult:
        asked = []
        for number, ((position, _), (keep, key)) in enumerate(
            zip(self.sources, self._wishes, strict=True)
        ):
            step = opened.steps[position]
            target = () if key is None else (targets_of(step.out)[key], name_target(step.op, key))
            asked.append(Asked(number, self._names[number], keep, *target))
        outcome = self.device.perform(client, self.native, opened.inputs, asked, profile)
        pairs, last = zip(self.sources, outcome[0], strict=True), len(opened.steps) - 1
        outputs = {name: value for (position, name), value in pairs if position == last}
        return result_of(outputs, outcome, self.sources, self.device.id, opened.positions)


class Shortcut:
    """Launches a lone step again, with next to no Python, if kernels can address its arrays."""

    def __init__(self, template: Template, place: Any, op: str) -> None:
        self._launch, self._steps, self._place = extension.load().launch, template.native, place
        self._sources, self._device, self._op = template.sources, template.device.id, op
        self._names = [name for _, name in template.sources]
        self._numbers = tuple(range(len(self._names)))
        self._keys = [key for _, key in template._wishes]

    def run(self, inputs: dict[str, Any], out: Any) -> LocalResult | None:
        targets: tuple[Any, ...] = ()
        if out is not None:
            targets = tuple(map(targets_of(out).get, self._keys))  # type: ignore[arg-type]
            if any(getattr(target, "requires_grad", False) for target in targets):
                return None  # Its history has to be replaced.
        outcome = self._launch(self._steps, self._place, inputs, self._numbers, targets, False)
        if outcome is None:
            return None
        values = outcome[0]
        for index, target in enumerate(targets):
            if target is not None:
                what = (
                    ""
                    if target is values[index]
                    else name_target(self._op, self._keys[index] or "")
                )
                values[index] = fill(target, values[index], what)
        return result_of(dict(zip(self._names, values)), outcome, self._sources, self._device)  # noqa: B905
