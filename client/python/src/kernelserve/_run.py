"""One attempt at a request, on one replica: how each input gets there, and each output back."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from kernelserve import _arrays, _dtypes, _errors, _wire
from kernelserve._dtypes import Array, DType
from kernelserve._replay import Recording
from kernelserve._replica import Replica
from kernelserve._request import INLINE_BYTES, Local, Request, Use
from kernelserve._steps import Result, Step
from kernelserve._target import Target
from kernelserve._tensor import ResidentTensor
from kernelserve.sharing import cuda
from kernelserve.sharing.cuda import OnGpu
from kernelserve.sharing.lease import Lease, output_range, set_input
from kernelserve.transport.call import Call


def _dtype_and_shape(tensor: _wire.Message) -> tuple[DType, tuple[int, ...]]:
    return _dtypes.BY_NUMBER[tensor.spec.dtype], tuple(tensor.spec.shape)


def inline_array(tensor: _wire.Message, payloads: Sequence[bytes | memoryview]) -> Array:
    """A writable copy of an InlineTensor."""
    spec = tensor.spec
    dtype = _dtypes.BY_NUMBER[spec.dtype]
    return np.frombuffer(payloads[tensor.payload], dtype).reshape(spec.shape[:]).copy()


class Attempt:
    """`adopt` makes a tensor of each ResidentTensor message that the caller is to keep."""

    def __init__(
        self,
        request: Request,
        replica: Replica,
        call: Call,
        adopt: Callable[[_wire.Message], ResidentTensor],
    ) -> None:
        self._request, self._replica, self._call, self._adopt = request, replica, call, adopt
        self.recording: Recording | None = None  # Of a run that could be replayed.
        self._targets: list[dict[str, Target]] = []  # As the request's, with every name in full.

    def run(self) -> Result:
        try:
            reply, outputs = self._exchange()
            self._download(reply, outputs)
        except _errors.NotFound as error:
            is_explained = isinstance(error, _errors.SessionLost | _errors.RegionRevoked)
            if not (self._call.may_have_changed or is_explained):
                tensors = (tensor for tensor, _ in self._request.residents)
                if sum(tensor._note_if_lost(self._replica, self._call) for tensor in tensors):
                    raise _errors.CopyLost(str(error)) from None
            raise
        return self._result(reply, outputs)

    def unshared(self) -> bytes:
        """The request, for a call that outlasts its first reply and so can lend no memory."""
        self._name_residents()
        return _wire.encode(self._request.message, self._send_locals(None))

    def _exchange(self) -> tuple[_wire.Message, list[dict[str, Any]]]:
        """Of the outputs, those still on the server or already in their targets are None."""
        changes = self._name_residents()
        lease = Lease(self._replica.regions, self._call)
        payloads = self._send_locals(lease)
        self._ask_for_outputs(lease)
        data = _wire.encode(self._request.message, payloads)
        reply, received = _wire.decode("RunResponse", lease.run(data, changes))
        self._replica.session.release_soon(self._call.temporaries)
        parts = self._request.parts(reply)
        outputs = [
            {output.name: self._take(output, step, received) for output in done.outputs}
            for step, done in zip(self._request.steps, parts, strict=True)
        ]
        for done, targets in zip(parts, self._targets, strict=True):
            for output in done.outputs if targets else ():
                if output.name in targets:
                    tensor = getattr(output, output.WhichOneof("value"))
                    targets[output.name].check(*_dtype_and_shape(tensor))
        if lease.used:
            lease.copy_out()
            if not changes and self._is_all_in_place(lease, reply):
                self.recording = Recording(data, frozenset(lease.used), lease.written[-1])
            lease.end()  # The downloads may reuse its staging buffers.
        return reply, outputs

    def _is_all_in_place(self, lease: Lease, reply: _wire.Message) -> bool:
        """Whether the server mapped every input, and also the one output."""
        outputs = self._request.parts(reply)[-1].outputs
        is_lent = len(lease.gpu_tensors) == len(self._request.locals) + 1
        is_lent &= not lease.has_staged
        return is_lent and len(outputs) == 1 and outputs[0].HasField("shared")

    def _is_changed(self, use: Use) -> bool:
        return use[1] in self._request.schema(use[0], self._replica, self._call).in_place

    def _name_residents(self) -> bool:
        """Whether the request changes one."""
        changes = self._request.changes
        for tensor, use in self._request.residents:
            if self._is_changed(use):
                tensor._require_changeable(*use[:2])
                changes = True
                tensor._version += 1
            use[2].handle = tensor._handle_on(self._replica, self._call)
        return changes

    def _send_locals(self, lease: Lease | None) -> list[Array]:
        """What cannot be shared goes inline, the smallest first, and then in chunks."""
        payloads: list[Array] = []
        room = INLINE_BYTES
        for local in self._request.locals:
            buffer = local.buffer
            place = lease.lend(buffer) if lease else None
            if lease and place is None and isinstance(buffer, OnGpu):
                buffer = buffer.on_host()
                place = lease.lend(buffer)
            if place:
                for _, _, target in local.uses:
                    set_input(target, buffer, place)
            elif (room := room - buffer.nbytes) >= 0:
                for _, _, target in local.uses:
                    target.tensor.payload = len(payloads)
                    _arrays.set_spec(target.tensor.spec, buffer.dtype, buffer.shape)
                payloads.append(buffer.on_host().dense_bytes())
            else:
                self._upload(Local(buffer, local.uses))
        return payloads

    def _upload(self, local: Local) -> None:
        # The server would change the uploaded copy, and the change would be lost with it.
        for op, name, _ in filter(self._is_changed, local.uses):
            raise _errors.InvalidArgument(
                f"{op}: input {name!r} is changed in place, so it must be a resident tensor"
            )
        handle = self._replica.upload_temporary(local.buffer.on_host(), self._call).handle
        for _, _, target in local.uses:
            target.handle = handle

    def _ask_for_outputs(self, lease: Lease) -> None:
        request = self._request
        # A result's size is not known yet, so one for a shared GPU waits there for its tensor.
        # DELIVERY_AUTO, unlike DELIVERY_RESIDENT, has a stopping server wait until it is fetched.
        stays = bool(lease.gpu_tensors) and cuda.is_gpu(request.device)
        request.message.max_inline_bytes = int(stays)
        may_leave_tensors = False
        for step, message, targets in zip(
            request.steps, request.parts(request.message), request.targets, strict=True
        ):
            names = step.outputs or ([""] if step.keep or step is request.steps[-1] else [])
            if targets:
                usual = request.schema(step.op, self._replica, self._call).outputs or ["out"]
                targets = {name or usual[0]: target for name, target in targets.items()}
                names = [*(usual if names == [""] else names), *targets]
            self._targets.append(targets)
            del message.outputs[:]
            for name in dict.fromkeys(names):
                buffer = targets[name].buffer if name in targets else None
                if buffer and (place := lease.receive(buffer)):
                    message.outputs.add(name=name, **output_range(buffer, place))
                else:
                    delivery = _wire.RESIDENT if step.keep else _wire.AUTO
                    message.outputs.add(name=name, delivery=delivery)
                    may_leave_tensors = True
        session = self._replica.session
        request.message.release_key = (
            session.new_release_key(self._call) if may_leave_tensors else ""
        )

    def _take(self, output: _wire.Message, step: Step, payloads: list[memoryview]) -> Any:
        kind = output.WhichOneof("value")
        if kind == "tensor":
            return inline_array(output.tensor, payloads)
        if kind == "resident":
            if step.keep:
                return self._adopt(output.resident)
            self._call.temporaries.append(output.resident.handle)
        return None

    def _download(self, reply: _wire.Message, outputs: list[dict[str, Any]]) -> None:
        if not self._call.temporaries:
            return
        parts = self._request.parts(reply)
        for done, values, targets in zip(parts, outputs, self._targets, strict=True):
            for output in done.outputs:
                if values[output.name] is None and output.HasField("resident"):
                    values[output.name] = self._fetch(output.resident, targets.get(output.name))

    def _fetch(self, resident: _wire.Message, target: Target | None) -> Any:
        """Outlasts a refusal by itself, since the request may be one that cannot be repeated."""
        gpu = self._request.device if cuda.is_gpu(self._request.device) else None
        tensor = (resident.handle, *_dtype_and_shape(resident), self._call)
        while True:
            try:
                if target:
                    return target.download(self._replica, *tensor)
                return self._replica.download(*tensor, gpu)
            except _errors.RegionRevoked:
                pass
            except _errors.Error as error:
                if not (error.reason == _errors.NOT_RUN and self._call.back_off(error.retry_after)):
                    raise

    def _result(self, reply: _wire.Message, outputs: list[dict[str, Any]]) -> Result:
        for values, targets in zip(outputs, self._targets, strict=True):
            for name, value in values.items():
                if name in targets:
                    values[name] = targets[name].finish(value)
                elif self._request.device is not None and isinstance(value, np.ndarray):
                    values[name] = _arrays.to_torch(value, self._request.device)
        return self._request.result(reply, outputs, self._replica.endpoint.address.target)
