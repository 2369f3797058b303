"""One call of a stored program: its request, its result, and what spares the next call work."""

import os
import time
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from kernelserve import _dtypes, _wire
from kernelserve._definition import Stored
from kernelserve._replica import Replica
from kernelserve._request import Request
from kernelserve._run import inline_array
from kernelserve._steps import Result, Step, StepResult, step_result, whole_result
from kernelserve._tensor import ResidentTensor
from kernelserve.sharing.lease import Lease
from kernelserve.transport.call import Call
from kernelserve.transport.session import Schema

T = TypeVar("T")

_MOST_SHAPES = 256  # That a program remembers, for each server.
# On few cores, polling would take one that the server or the caller's other threads need.
_HAS_CORES = (os.cpu_count() or 1) >= 4


def _remember(memory: dict[Hashable, T], key: Hashable, value: T) -> None:
    if len(memory) >= _MOST_SHAPES:
        memory.clear()
    memory[key] = value


def key_of(inputs: Mapping[str, Any], *settings: Hashable) -> Hashable:
    """All that a request depends on but its arrays' bytes, or None unless its inputs are plain."""
    key = [*settings]
    for name, value in inputs.items():
        if type(value) is np.ndarray and value.dtype in _dtypes.NAMES:
            key += name, value.dtype, value.shape
        elif type(value) is ResidentTensor:
            key += name, value.handle
        else:
            return None
    return tuple(key)


class _Listing:
    """How a program's steps run on one set of shapes. Only the first such call asks for it."""

    def __init__(self, stored: Stored, steps: Sequence[_wire.Message]) -> None:
        self.steps, self.sources, self._positions = steps, stored.sources, stored.positions
        self._last = step_result(steps[-1], {})

    def result(self, reply: _wire.Message, outputs: dict[str, Any], server: str) -> Result:
        steps = _StepResults(self, outputs)
        return whole_result(reply, server, self._last, outputs, steps, self._positions)


class _StepResults(Sequence[StepResult]):
    """Makes each when it is asked for, so that a call's cost does not grow with its steps."""

    def __init__(self, listing: _Listing, outputs: dict[str, Any]) -> None:
        self._listing, self._outputs = listing, outputs

    def __len__(self) -> int:
        return len(self._listing.steps)

    def __getitem__(self, index: Any) -> Any:
        position = range(len(self))[index]
        if isinstance(position, range):
            return [self[each] for each in position]
        names, given = self._listing.sources.get(position, {}), self._outputs
        outputs = {own: given[name] for own, name in names.items() if name in given}
        return step_result(self._listing.steps[position], outputs)

    def __repr__(self) -> str:
        return f"<{len(self)} steps>"


def inline_outputs(reply: _wire.Message) -> dict[str, Any]:
    payloads = reply.payloads
    return {output.name: inline_array(output.tensor, payloads) for output in reply.outputs}


def spin_around(seconds: float) -> tuple[float, float]:
    """`Call.spin` for a reply that is due after `seconds`.

    A thread that has slept for long is slow to wake, though beside a second that is nothing.
    """
    if not 250e-6 < seconds < 1:
        return 0, 0
    margin = min(500e-6 + seconds / 20, 3e-3)
    return seconds - margin, seconds + margin


@dataclass
class Recording:
    """A request whose arrays all travelled in it, as its outputs did in the reply."""

    head: bytes
    payloads: list[tuple[str, bytes]]  # Each array's name, and the bytes that announce it.
    changed: list[str]  # The inputs that the call changes.
    listing: _Listing
    seconds: float = 0  # That the last call took, if it was a graph's, whose time hardly varies.

    def play(
        self, inputs: Mapping[str, Any], changes: bool, replica: Replica, call: Call
    ) -> Result:
        parts = [self.head]
        for name, header in self.payloads:
            parts += header, inputs[name].tobytes()
        for name in self.changed:
            inputs[name]._version += 1
        if _HAS_CORES and len(replica.calls) == 1:
            call.spin = spin_around(self.seconds)
        start = time.monotonic()
        data = Lease(replica.regions, call).run(b"".join(parts), changes)
        seconds = time.monotonic() - start
        reply = _wire.parse("RunResponse", data)
        self.seconds = seconds if reply.replayed else 0
        return self.listing.result(reply, inline_outputs(reply), replica.endpoint.address.target)


class Memory:
    """A program in one session, and what earlier calls of it have shown."""

    def __init__(self, stored: Stored) -> None:
        self.stored = stored
        in_place = {each.name for each in stored.info.inputs if each.in_place}
        self.schema = Schema(in_place, list(stored.info.outputs))
        self.changes = bool(in_place or stored.changed)
        self.listings: dict[Hashable, _Listing] = {}
        self.recordings: dict[Hashable, Recording] = {}


class Binding(Request):
    """The call is written as one step, which has the program's inputs and outputs."""

    def __init__(self, step: Step, priority: str, profile: bool, memory: Memory) -> None:
        super().__init__([step], priority, profile)
        self._memory = memory
        self.changes = memory.changes
        tensors = [
            *((each.buffer, use) for each in self.locals for use in each.uses),
            *self.residents,
        ]
        self._shapes = frozenset((use[1], tensor.dtype, tensor.shape) for tensor, use in tensors)
        self._listing = None if profile else memory.listings.get(self._shapes)
        self._is_all_inline = False
        self.message.call.program = memory.stored.info.handle
        self.message.call.list_steps = self._listing is None

    def schema(self, op: str, replica: Replica, call: Call) -> Schema:
        return self._memory.schema

    def parts(self, message: _wire.Message) -> Sequence[_wire.Message]:
        return [message.call if message is self.message else message]

    def result(self, reply: _wire.Message, outputs: list[dict[str, Any]], server: str) -> Result:
        if self._listing is None:
            self._listing = _Listing(self._memory.stored, reply.steps)
            if not self.message.profile:
                _remember(self._memory.listings, self._shapes, self._listing)
        self._is_all_inline = all(output.HasField("tensor") for output in reply.outputs)
        return self._listing.result(reply, outputs[0], server)

    def record(self, key: Hashable) -> None:
        """After `result`. The next call like this one will have outputs of the same sizes."""
        arrays = [local.uses[0] for local in self.locals]
        if not (self._listing and self._is_all_inline):
            return
        if any(local.uses[1:] or not local.uses[0][2].HasField("tensor") for local in self.locals):
            return
        self.message.release_key, self.message.call.list_steps = "", False
        for output in self.message.call.outputs:
            output.delivery = _wire.INLINE
        inputs: Mapping[str, Any] = self.steps[0].inputs
        payloads = [(name, _wire.bulk_header(inputs[name].nbytes)) for _, name, _ in arrays]
        changed = list(self._memory.schema.in_place)
        recording = Recording(_wire.encode(self.message), payloads, changed, self._listing)
        _remember(self._memory.recordings, key, recording)

    def _add(self, step: Step) -> _wire.Message:
        return self.message.call
