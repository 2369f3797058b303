"""Sends a request's bytes again, when a call on shared CUDA tensors repeats an earlier one.

Python takes longer to build a request with many inputs than the server takes to launch it, and
PyTorch's allocator gives a loop the same addresses on every turn.
"""

import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any

from kernelserve import _target, _wire
from kernelserve._replica import Replica
from kernelserve._steps import Result, Step, result_of
from kernelserve._tensor import ResidentTensor
from kernelserve.sharing import cuda
from kernelserve.sharing.lease import Lease
from kernelserve.sharing.regions import Region
from kernelserve.transport.call import Call

_MOST_RECORDINGS = 1024
_PLAIN = frozenset((bool, int, float, str))


def key_of(step: Step, *settings: object) -> Hashable:
    """All that the request's bytes depend on, or None for a step that is never replayed."""
    out: Any = step.out
    if not cuda.is_on_gpu(out) or out.requires_grad or step.outputs or step.keep:
        return None
    if not _PLAIN.issuperset(map(type, step.attrs.values())):
        return None
    places: list[Hashable] = []
    values: tuple[Any, ...] = (*step.inputs.values(), out)
    try:
        for value in values:
            if type(value) is ResidentTensor:
                places.append(value.handle)
            elif value.is_contiguous() and not value.is_neg():
                places.append((value.data_ptr(), value.dtype, value.shape))
            else:
                return None
    except (AttributeError, RuntimeError):  # It is no dense tensor of PyTorch's.
        return None
    return (
        repr((step.op, step.kernel, step.space, step.label, step.attrs, settings)),
        *step.inputs,
        *places,
    )


def _read_reply(data: bytes, step: Step, replica: Replica) -> Result:
    reply = _wire.parse("RunResponse", data)
    outputs = [{reply.steps[0].outputs[0].name: step.out}]
    return result_of(reply, outputs, replica.endpoint.address.target, {weakref.ref(step): 0})


@dataclass(frozen=True)
class Recording:
    """A request that changed no resident tensor, and used each of the caller's where it lay."""

    request: bytes
    regions: frozenset[Region]
    output_region: Region

    def play(self, step: Step, replica: Replica, call: Call) -> Callable[[], Result] | None:
        """None if the memory at those addresses is no longer what the server maps."""
        lease, tensors = Lease(replica.regions, call), [step.out, *step.inputs.values()]
        if not lease.lend_again(self.regions, self.output_region, tensors):
            return None
        data = lease.run(self.request)
        _target.note_change(step.out)
        return partial(_read_reply, data, step, replica)


class Recordings(dict[Hashable, Recording]):
    def add(self, key: Hashable, recording: Recording) -> None:
        if len(self) >= _MOST_RECORDINGS:
            self.clear()
        self[key] = recording
