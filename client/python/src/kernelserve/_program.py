"""Steps that a server stores once, and then runs for each call or each round of a loop."""

import os
import threading
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn, TypeVar

import numpy as np

from kernelserve import _arrays, _binding, _dtypes, _errors, _grad, _model_folder, _scalars, _wire
from kernelserve._binding import Binding, Memory
from kernelserve._definition import Definition, Stored, is_by_name
from kernelserve._replica import Replica
from kernelserve._run import Attempt
from kernelserve._steps import Result, Step
from kernelserve._tensor import Resident, ResidentTensor
from kernelserve.sharing.lease import Lease
from kernelserve.transport.call import Call
from kernelserve.transport.session import Session

T = TypeVar("T")

_OP = "program"  # What errors and `_grad` call it, where they would name an operator.
_F32 = np.dtype(np.float32)


class Program:
    """Made by `Client.program` or `Client.model`. Its last reference releases it.

    It keeps its resident tensors alive, and stores itself again on any server that lacks it.
    """

    def __init__(self, client: Any, source: Definition | str) -> None:
        """`source` may also be the name of a model that the servers have loaded."""
        self.client = client  # A `Client`, whose module imports this one.
        self._source: Definition | str | None = source
        self._dtypes = {} if isinstance(source, str) else source.dtypes
        residents = [] if isinstance(source, str) else source.residents
        self._anchors = list({tensor._replica: tensor for tensor, _ in residents}.values())
        self._memories: dict[Session, Memory] = {}
        self._storing = threading.RLock()
        info = self._perform(
            lambda memory, *_: memory.stored.info, {}, client._new_call(None, None)
        )
        self.inputs: tuple[str, ...] = tuple(each.name for each in info.inputs)
        self.outputs: tuple[str, ...] = tuple(info.outputs)
        self.batch_axis: int | None = info.batch_axis if info.HasField("batch_axis") else None
        for each in info.inputs:
            if each.spec.dtype:  # A model's folder declares it.
                self._dtypes[each.name] = _dtypes.BY_NUMBER[each.spec.dtype]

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
        """Runs the steps once. Inputs whose names cannot be keywords go in the mapping.

        The other keywords are those of `Client.run`, and apply to the program's outputs.
        """
        bound = self._bind(inputs, named)
        level = priority or self.client._priority
        key = None
        if out is None and not (keep or profile):
            key = _binding.key_of(bound, repr(level), repr(outputs))

        def work(memory: Memory, replica: Replica, call: Call) -> Result:
            if recording := memory.recordings.get(key):
                return recording.play(bound, memory.changes, replica, call)
            step = Step(_OP, bound, outputs=outputs, keep=keep, out=out)
            binding = Binding(step, level, profile, memory)
            result = self._attempt(binding, replica, call).run()
            if key:
                binding.record(key)
            _grad.guard_results([step], [result])
            return result

        return self._perform(work, bound, self.client._new_call(timeout, traceparent), not keep)

    def loop(
        self,
        inputs: Mapping[str, object] | None = None,
        /,
        *,
        rounds: int,
        carry: Mapping[str, str] | None = None,
        stop: str | None = None,
        outputs: Sequence[str] | None = None,
        timeout: float | None = None,
        priority: str | None = None,
        traceparent: str | None = None,
        **named: object,
    ) -> Generator[Result, None, None]:
        """Has the server run up to `rounds` rounds, and yields each one's result as it comes.

        `carry` maps an input to the output that it is in the next round. The round in which the
        bool output `stop` is all true is the last. Closing the iterator stops the loop, and
        returns once the server has ended it.
        """
        if not (isinstance(rounds, int | np.integer) and 0 < rounds < 2**64):
            raise _errors.InvalidArgument(f"rounds is {rounds!r}; expected a positive integer")
        if carry is not None and not is_by_name(carry):
            raise _errors.InvalidArgument("'carry' is a dictionary from inputs' names to outputs'")
        if not all(isinstance(name, str) for name in (*(carry or {}).values(), stop or "")):
            raise _errors.InvalidArgument("'carry' and 'stop' take outputs by their names")
        step = Step(_OP, self._bind(inputs, named), outputs=outputs)
        fields = _wire.message("Loop", rounds=int(rounds), carry=carry, stop=stop)
        new_call = partial(self.client._new_call, timeout, traceparent)
        return self._rounds(step, fields, priority or self.client._priority, new_call)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the steps and their tensors as a folder, for `kernelserve serve --models`.

        A model that is already there is replaced at one stroke, or else stays as it was.
        """
        if (source := self._source) is None:
            raise _errors.NotFound("the program was released")
        if isinstance(source, str):
            raise _errors.InvalidArgument(f"the model {source!r} is already saved; copy its folder")
        _model_folder.save(source, path, self.client.ops())

    def release(self) -> None:
        """Frees the program now, and lets go of its tensors."""
        sessions = list(self._memories)
        self._source, self._anchors = None, []
        self._memories.clear()
        for session in sessions:
            session.collect_if_serving()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a program cannot be copied or pickled")

    def _bind(self, inputs: Mapping[str, object] | None, named: dict[str, Any]) -> dict[str, Any]:
        if inputs is not None:
            if not is_by_name(inputs):
                raise _errors.InvalidArgument(f"give the inputs by name: {', '.join(self.inputs)}")
            named = {**inputs, **named}
        for name, value in named.items():
            if type(value) is float or (type(value) is int and name in self._dtypes):
                dtype = self._dtypes.get(name, _F32)
                named[name] = _scalars.as_array(value, dtype, f"{_OP}: input {name!r}")
        return named

    def _attempt(self, binding: Binding, replica: Replica, call: Call) -> Attempt:
        return Attempt(binding, replica, call, partial(ResidentTensor, self.client, replica))

    def _rounds(
        self, step: Step, fields: _wire.Message, priority: str, new_call: Callable[[], Call]
    ) -> Generator[Result, None, None]:
        finish: Callable[[], None] = lambda: None  # noqa: E731

        def start(memory: Memory, replica: Replica, call: Call) -> tuple[Any, ...]:
            """Up to the first reply, a loop is retried as any call is."""
            nonlocal finish
            finish = partial(replica.finish, call)
            binding = Binding(step, priority, False, memory)
            binding.message.call.loop.CopyFrom(fields)
            for name in step.outputs or ():
                binding.message.call.outputs.add(name=name)
            replies = replica.endpoint.loop(self._attempt(binding, replica, call).unshared(), call)
            data = Lease(replica.regions, call).run(replies, memory.changes)
            replica.session.release_soon(call.temporaries)
            return binding, replica.endpoint.address.target, replies, data

        call, replies = new_call(), None
        call.is_stream = True
        try:
            try:
                binding, server, replies, data = self._perform(start, step.inputs, call, True)
                while data is not None:
                    reply = _wire.parse("RunResponse", data)
                    values = _binding.inline_outputs(reply)
                    if binding.device is not None:
                        values = {n: _arrays.to_torch(v, binding.device) for n, v in values.items()}
                    result = binding.result(reply, [values], server)
                    if binding.device is not None:
                        _grad.guard_results([step], [result])
                    try:
                        yield result
                    except GeneratorExit:
                        # A round that fails after the caller has left has ended the loop as well.
                        with suppress(_errors.InvalidArgument, _errors.Cancelled):
                            replies.close()
                        return
                    data = next(replies, None)
            except _errors.Error as error:
                if replies and error.reason == _errors.NOT_RUN:  # Only its last round did not.
                    error.reason = None
                raise
            finally:
                finish()
        finally:
            finish()  # Ctrl-C may have come in the middle of the first.

    def _perform(
        self,
        work: Callable[[Memory, Replica, Call], T],
        inputs: Mapping[str, object],
        call: Call,
        spread: bool = False,
    ) -> T:
        def on(replica: Replica, call: Call) -> T:
            memory = self._memories.get(replica.session)
            if memory is None or memory.stored.session != call.session:
                store = partial(self._store, replica, call)
                memory = call.under(self._storing, "storing a program", store)
            for tensor in memory.stored.changed:
                tensor._version += 1
            try:
                return work(memory, replica, call)
            except _errors.ProgramLost:
                self._memories.pop(replica.session, None)
                raise

        balancer, holder = self.client._balancer, None
        if balancer.is_group:
            given = [value._blocking() for value in inputs.values() if isinstance(value, Resident)]
            holder = self.client._replica_for([*self._anchors, *given])
        done: T = balancer.perform(on, call, holder, spread)
        return done

    def _store(self, replica: Replica, call: Call) -> Memory:
        memory, source = self._memories.get(replica.session), self._source
        if memory and memory.stored.session == call.session:
            return memory
        if source is None:
            raise _errors.NotFound("the program was released")
        if isinstance(source, str):
            listed = replica.endpoint.ask("ListPrograms", call, handles=[source])
            memory = Memory(Stored(call.session, listed.programs[0]))
        else:
            memory = Memory(source.store(replica, call))
        kept = {key: each for key, each in self._memories.copy().items() if not key.endpoint.closed}
        self._memories = kept | {replica.session: memory}
        return memory
