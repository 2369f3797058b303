"""One attempt at a request, on one replica: how each input gets there, and each output back."""

from collections.abc import Callable
from typing import Any

import numpy as np

from kernelserve import _arrays, _cuda, _dtypes, _errors, _loan, _wire
from kernelserve._cuda import OnGpu
from kernelserve._dtypes import Array, DType
from kernelserve._loan import Loan
from kernelserve._replay import Recording
from kernelserve._replica import Replica
from kernelserve._request import Local, Request, Use
from kernelserve._scope import Scope
from kernelserve._steps import Result, Step, result_of
from kernelserve._target import Target
from kernelserve._tensor import ReplicatedTensor, ResidentTensor

_INLINE_BYTES = 4 << 20


def _dtype_and_shape(tensor: _wire.Message) -> tuple[DType, tuple[int, ...]]:
    return _dtypes.BY_NUMBER[tensor.spec.dtype], tuple(tensor.spec.shape)


class Attempt:
    """`adopt` makes a tensor of each ResidentTensor message that the caller is to keep."""

    def __init__(
        self,
        request: Request,
        replica: Replica,
        scope: Scope,
        adopt: Callable[[_wire.Message], ResidentTensor],
    ) -> None:
        self._request, self._replica, self._scope, self._adopt = request, replica, scope, adopt
        self.recording: Recording | None = None  # Of a run that could be replayed.
        self._temporaries: list[str] = []
        self._targets: list[dict[str, Target]] = []  # As the request's, with every name in full.

    def run(self) -> Result:
        try:
            reply, outputs = self._exchange()
            self._download(reply, outputs)
        except _errors.NotFound as error:
            if not self._scope.has_changed and not isinstance(error, _errors.SessionLost):
                tensors = (tensor for tensor, _ in self._request.residents)
                if sum(tensor._note_if_lost(self._replica, self._scope) for tensor in tensors):
                    raise _errors.CopyLost(str(error)) from None
            raise
        finally:
            self._drop_temporaries()
        return self._result(reply, outputs)

    def _exchange(self) -> tuple[_wire.Message, list[dict[str, Any]]]:
        """Of the outputs, those still on the server or already in their targets are None."""
        changes = self._name_residents()
        with Loan(self._replica.regions, self._scope) as loan:
            payloads = self._send_locals(loan)
            self._ask_for_outputs(loan)
            data = _wire.encode(self._request.message, payloads)
            self._scope.has_changed = changes
            reply, received = _wire.decode("RunResponse", loan.run(data))
            self._drop_temporaries()
            outputs = [
                {output.name: self._take(output, step, received) for output in done.outputs}
                for step, done in zip(self._request.steps, reply.steps, strict=True)
            ]
            for done, targets in zip(reply.steps, self._targets, strict=True):
                for output in done.outputs if targets else ():
                    if output.name in targets:
                        tensor = getattr(output, output.WhichOneof("value"))
                        targets[output.name].check(*_dtype_and_shape(tensor))
            loan.copy_out()
            if not changes and self._is_all_in_place(loan, reply):
                self.recording = Recording(data, frozenset(loan.used))
        return reply, outputs

    def _is_all_in_place(self, loan: Loan, reply: _wire.Message) -> bool:
        """Whether the server mapped every input, and also the one output."""
        outputs = reply.steps[-1].outputs
        is_lent = len(loan.gpu_tensors) == len(self._request.locals) + 1
        return is_lent and len(outputs) == 1 and outputs[0].HasField("shared")

    def _is_changed(self, use: Use) -> bool:
        return use[1] in self._replica.session.schema(use[0], self._scope).in_place

    def _name_residents(self) -> bool:
        """Whether the request changes one."""
        changes = False
        for tensor, use in self._request.residents:
            if self._is_changed(use):
                if isinstance(tensor, ReplicatedTensor):
                    raise _errors.InvalidArgument(
                        f"{use[0]}: input {use[1]!r} is changed in place,"
                        " so it cannot be a replicated tensor"
                    )
                changes = True
                tensor._version += 1
            use[2].handle = tensor._handle_on(self._replica, self._scope)
        return changes

    def _send_locals(self, loan: Loan) -> list[Array]:
        """What cannot be shared goes inline, the smallest first, and then in chunks."""
        payloads: list[Array] = []
        room = _INLINE_BYTES
        for local in self._request.locals:
            buffer = local.buffer
            place = loan.lend(buffer)
            if place is None and isinstance(buffer, OnGpu):
                buffer = buffer.on_host()
                place = loan.lend(buffer)
            if place:
                for _, _, target in local.uses:
                    _loan.set_input(target, buffer, place)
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
        handle = self._replica.upload_in_chunks(local.buffer.on_host(), self._scope).handle
        self._temporaries.append(handle)
        for _, _, target in local.uses:
            target.handle = handle

    def _ask_for_outputs(self, loan: Loan) -> None:
        request = self._request
        # A result's size is not known yet, so one for a shared GPU waits there for its tensor.
        stays = bool(loan.gpu_tensors) and _cuda.is_gpu(request.device)
        for step, message, targets in zip(
            request.steps, request.message.steps, request.targets, strict=True
        ):
            names = step.outputs or ([""] if step.keep or step is request.steps[-1] else [])
            if targets:
                usual = self._replica.session.schema(step.op, self._scope).outputs or ["out"]
                targets = {name or usual[0]: target for name, target in targets.items()}
                names = [*(usual if names == [""] else names), *targets]
            self._targets.append(targets)
            del message.outputs[:]
            for name in dict.fromkeys(names):
                buffer = targets[name].buffer if name in targets else None
                if buffer and (place := loan.receive(buffer)):
                    message.outputs.add(name=name, **_loan.output_range(buffer, place))
                else:
                    delivery = _wire.RESIDENT if step.keep or stays else _wire.AUTO
                    message.outputs.add(name=name, delivery=delivery)

    def _take(self, output: _wire.Message, step: Step, payloads: list[memoryview]) -> Any:
        kind = output.WhichOneof("value")
        if kind == "tensor":
            dtype, shape = _dtype_and_shape(output.tensor)
            flat = np.frombuffer(payloads[output.tensor.payload], np.uint8).copy()
            return flat.view(dtype).reshape(shape)
        if kind == "resident":
            if step.keep:
                return self._adopt(output.resident)
            self._temporaries.append(output.resident.handle)
        return None

    def _download(self, reply: _wire.Message, outputs: list[dict[str, Any]]) -> None:
        if not self._temporaries:
            return
        gpu = self._request.device if _cuda.is_gpu(self._request.device) else None
        for done, values, targets in zip(reply.steps, outputs, self._targets, strict=True):
            for output in done.outputs:
                if values[output.name] is not None or not output.HasField("resident"):
                    continue
                tensor = (output.resident.handle, *_dtype_and_shape(output.resident), self._scope)
                if output.name in targets:
                    values[output.name] = targets[output.name].download(self._replica, *tensor)
                else:
                    values[output.name] = self._replica.download(*tensor, gpu)

    def _drop_temporaries(self) -> None:
        while self._temporaries:
            self._replica.session.drop(self._temporaries.pop())

    def _result(self, reply: _wire.Message, outputs: list[dict[str, Any]]) -> Result:
        for values, targets in zip(outputs, self._targets, strict=True):
            for name, value in values.items():
                if name in targets:
                    values[name] = targets[name].finish(value)
                elif self._request.device is not None and isinstance(value, np.ndarray):
                    values[name] = _arrays.to_torch(value, self._request.device)
        return result_of(reply, outputs, self._replica.connection.address.target)
