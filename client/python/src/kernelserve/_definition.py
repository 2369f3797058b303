"""A program's steps and constants, from which it is stored on any server that needs it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from kernelserve import _arrays, _wire
from kernelserve._dtypes import Array, DType
from kernelserve._errors import InvalidArgument
from kernelserve._replica import Replica
from kernelserve._request import INLINE_BYTES, Steps, Use
from kernelserve._steps import Input, Positions, Step, StepOutput
from kernelserve._tensor import ReplicatedTensor, ResidentTensor
from kernelserve.transport.call import Call

_MOST_PAYLOADS = 65_536  # The server's limit.


def is_by_name(value: object) -> bool:
    return isinstance(value, Mapping) and all(isinstance(key, str) for key in value)


@dataclass(eq=False)
class Stored:
    """A program in one session, which releases it when this is dropped."""

    session: str
    info: _wire.Message  # A ProgramInfo.
    changed: list[ResidentTensor] = field(default_factory=list)  # Its own, by every call.
    positions: Positions = field(default_factory=dict)
    # By a step's position: the program's name for each of the step's outputs that it gives.
    sources: dict[int, dict[str, str]] = field(default_factory=dict)


class Definition(Steps):
    """`message` is a CreateProgramRequest. Arrays are copied, into `payloads` or `residents`."""

    def __init__(
        self,
        client: Any,
        steps: Sequence[Step],
        outputs: Mapping[str, Step | StepOutput] | None,
        batch_axis: int | None = None,
    ) -> None:
        steps = [] if isinstance(steps, Step) else list(steps)
        if not steps or not all(isinstance(step, Step) for step in steps):
            raise InvalidArgument("a program needs a list of one or more steps")
        if outputs is not None and not is_by_name(outputs):
            raise InvalidArgument("a program's 'outputs' is a dictionary from names to steps")
        if batch_axis is not None and (isinstance(batch_axis, bool) or batch_axis != 0):
            raise InvalidArgument(f"batch_axis is {batch_axis!r}; expected 0 or None")
        self.batch_axis = batch_axis
        self.dtypes: dict[str, DType] = {}  # Of the inputs that have one.
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._batched: dict[str, bool] = {}
        self.payloads: list[Array] = []
        super().__init__(steps, _wire.message("CreateProgramRequest"))
        self._copy_constants(client)
        if batch_axis is not None:
            self.message.batch_axis = 0
            self.message.unbatched_inputs.extend(n for n, has in self._batched.items() if not has)
        for name, source in (outputs or {}).items():
            self._add_output(name, source)
        for position, step in enumerate(steps):
            if step.keep or step.out is not None:
                raise InvalidArgument(f"{step.op}: give 'keep' and 'out' to the program's call")
            prefix = "" if step is steps[-1] else f"{step.label or position}."
            for name in step.outputs or ():
                self._add_output(prefix + name, step[name])
        # Only a server knows the last step's usual outputs.
        self._lacks_usual_outputs = not (outputs or steps[-1].outputs)

    def name_usual_outputs(self, outputs_of: Callable[[str], Sequence[str]]) -> None:
        if self._lacks_usual_outputs:
            last = len(self.message.steps) - 1
            for name in outputs_of(self.message.steps[last].op):
                self.message.outputs.add(name=name, from_step={"step": last, "output": name})
            self._lacks_usual_outputs = False

    def store(self, replica: Replica, call: Call) -> Stored:
        """Threads must take turns, since this writes one replica's handles into `message`."""
        session, message = replica.session, self.message

        def usual_outputs(position: int) -> Sequence[str]:
            return session.schema(message.steps[position].op, call).outputs

        self.name_usual_outputs(lambda op: session.schema(op, call).outputs)
        changed = {}
        for tensor, (op, name, target) in self.residents:
            if name in session.schema(op, call).in_place:
                tensor._require_changeable(op, name)
                changed[id(tensor)] = tensor
            target.handle = tensor._handle_on(replica, call)
        message.release_key = session.new_release_key(call)
        data = replica.endpoint.exchange(
            "CreateProgram", _wire.encode(message, self.payloads), call
        )
        info = _wire.parse("CreateProgramResponse", data).program
        stored = Stored(call.session, info, list(changed.values()), self.positions)
        session.own(stored, message.release_key, is_copy=True, is_key=True)
        call.release_keys.pop()  # The program stays even if the rest of the call fails.
        for output in message.outputs:
            position = output.from_step.step
            own_name = output.from_step.output or usual_outputs(position)[0]
            stored.sources.setdefault(position, {})[own_name] = output.name
        return stored

    def _leave_open(self, value: Input, use: Use) -> None:
        use[2].program_input = value.name
        self._declare(self.dtypes, value.name, value.dtype, "dtypes")
        self._declare(self.shapes, value.name, value.shape, "shapes")
        self._declare(self._batched, value.name, value.batched, "values of 'batched'")

    @staticmethod
    def _declare(known: dict[str, Any], name: str, value: object, what: str) -> None:
        if value is not None and known.setdefault(name, value) != value:
            raise InvalidArgument(f"the input {name!r} is given two {what}")

    def _add_output(self, name: str, source: object) -> None:
        target = self.message.outputs.add(name=name).from_step
        if not (isinstance(source, Step | StepOutput) and self._refer(source, target)):
            raise InvalidArgument(f"output {name!r} must come from one of the program's steps")
        target.SetInParent()

    def _copy_constants(self, client: Any) -> None:
        """Small ones travel with the steps, and equal ones only once."""
        indices: dict[bytes, int] = {}
        room = INLINE_BYTES
        for local in self.locals:
            source = local.buffer.on_host()
            if source.nbytes > room or len(self.payloads) == _MOST_PAYLOADS:
                tensor = ReplicatedTensor(client, source)
                self.residents += [(tensor, use) for use in local.uses]
                continue
            data = source.dense_bytes().copy()
            key = repr((source.dtype, source.shape)).encode() + data.tobytes()
            if indices.setdefault(key, len(self.payloads)) == len(self.payloads):
                self.payloads.append(data)
                room -= source.nbytes
            for _, _, target in local.uses:
                target.tensor.payload = indices[key]
                _arrays.set_spec(target.tensor.spec, source.dtype, source.shape)
        self.locals, self._locals = [], {}
