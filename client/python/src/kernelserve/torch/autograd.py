"""Runs an operator's call, and records it so that the server also computes its gradients."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kernelserve import _arrays, _grad
from kernelserve._client import Client
from kernelserve._errors import InvalidArgument
from kernelserve._steps import Step
from kernelserve._tensor import Resident
from kernelserve.torch import backward, operands
from kernelserve.torch.request import Request
from kernelserve.torch.schemas import SCHEMAS, lse_shape


@dataclass
class Call:
    """`options` are keywords of `Client.run_steps`, for both passes.

    With `is_drop_in`, the step keeps to its operator's entry in `SCHEMAS`. With `dropout`, the step
    gives a sublayer's update, and the call gives `x + dropout * update`.
    """

    client: Client
    step: Step
    options: dict[str, Any] = field(default_factory=dict)
    autocast: torch.dtype | None = None
    is_drop_in: bool = True
    dropout: Tensor | None = None

    def forward(self, saves: bool) -> dict[str, Tensor]:
        """Gives `out`, and with `saves` whatever else the backward pass starts from."""
        if self.dropout is None:
            return self._run_step(saves)
        x: Any = self.step.inputs["x"]
        return {"out": torch.addcmul(x, self.dropout, self._run_step(saves)["out"])}

    def _run_step(self, saves: bool) -> dict[str, Tensor]:
        step, request = self.step, Request(self.client, self.options)
        schema = SCHEMAS[step.op] if self.is_drop_in else None
        given: dict[str, Any] = step.inputs
        beside = next((value for value in given.values() if isinstance(value, Tensor)), None)
        out = {}
        # A local client makes the result sooner itself, and lays it out as suits its kernel. The
        # backward pass and a traced graph need it dense.
        if schema and (saves or beside is None or not self.client.is_local):
            dtype = operands.cast_dtype(given[schema.inputs[0]], self.autocast)
            out["out"] = request.output(beside, schema.shape(given, step.attrs), dtype)
        if saves and step.op == "attention":
            step.outputs = ["out", "lse"]
            if schema:
                rows = lse_shape(given["q"].shape, step.attrs.get("layout"))
                out["lse"] = request.output(beside, rows, torch.float32)
        step.out = out["out"] if len(out) == 1 else out or None
        step.inputs = {
            n: request.place_input(schema, n, v, self.autocast) for n, v in given.items()
        }
        request.steps.append(step)
        result = request.run()
        if schema:
            return out or result().outputs
        # The result is NumPy's if every tensor has been replaced by its resident copy.
        device = _arrays.torch_device([*given.values(), *step.attrs.values()])
        return {
            name: value if isinstance(value, Tensor) else _arrays.to_torch(value, device)
            for name, value in result().outputs.items()
        }

    def run(self) -> Tensor:
        """Gives the step's `out`."""
        if not _grad.tracked_operands([self.step]):
            return self.forward(saves=False)["out"]
        return _Operator.apply(self, *_tensors_of(self.step).values())


class _Constants:
    """The inputs that are not PyTorch's, which autograd neither saves nor watches for changes."""

    def __init__(self, inputs: Mapping[str, object]) -> None:
        self._values: dict[str, Any] = {}
        self._versions: dict[str, int] = {}
        for name, value in inputs.items():
            if isinstance(value, Resident):
                self._values[name] = value
                self._versions[name] = value._blocking()._version
            elif not isinstance(value, Tensor):
                self._values[name] = np.array(_arrays.to_numpy(value, name))

    def unchanged(self, op: str) -> dict[str, Any]:
        for name, version in self._versions.items():
            if self._values[name]._blocking()._version != version:
                raise InvalidArgument(
                    f"{op}: the gradients need input {name!r}, a resident tensor that has been"
                    " changed in place since the forward pass"
                )
        return self._values


class _Operator(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, call: Call, *_tensors: Tensor) -> Tensor:
        step = call.step
        tensors, context.constants = _tensors_of(step), _Constants(step.inputs)
        context.operand_names = list(tensors)
        results = call.forward(saves=True)
        if "lse" in results:
            tensors |= results
        if call.dropout is not None:
            tensors["dropout"] = call.dropout
        # Only `save_for_backward` may hold tensors, or checkpointing could not free them.
        context.save_for_backward(*tensors.values())
        context.saved_names = list(tensors)
        context.attrs = {
            name: value.item() if isinstance(value, Tensor) else value
            for name, value in step.attrs.items()
        }
        if call.dropout is not None:
            context.attrs["residual"] = True
        context.client, context.op, context.options = call.client, step.op, call.options
        context.autocast = call.autocast
        return results["out"]

    @staticmethod
    def backward(context: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        saved = dict(zip(context.saved_names, context.saved_tensors, strict=True))
        needs = zip(context.operand_names, context.needs_input_grad[1:], strict=True)
        wanted = [name for name, is_needed in needs if is_needed]
        inputs = {name: value for name, value in saved.items() if name not in context.attrs}
        inputs |= context.constants.unchanged(context.op)
        request = Request(context.client, context.options)
        work = backward.Pass(request, context.op, inputs, context.attrs, context.autocast, wanted)
        with torch.no_grad():
            gradients = work.compute(d_out)
        # PyTorch's `once_differentiable` is silent when `d_out` is a constant, as that of a sum is.
        if sources := _grad.tracked([d_out, *saved.values()]):
            gradients = {name: gradient.detach() for name, gradient in gradients.items()}
            for gradient in gradients.values():
                _grad.forbid_backward(gradient, sources, f"{context.op} has no second derivatives")
        return None, *map(gradients.get, context.operand_names)


def _tensors_of(step: Step) -> dict[str, Tensor]:
    values = step.inputs | step.attrs
    return {name: value for name, value in values.items() if isinstance(value, Tensor)}


def run(client: Client, step: Step, options: dict[str, Any]) -> Tensor:
    """For `kernelserve.ops`, whose steps may have any input and attribute."""
    for name, tensor in _tensors_of(step).items():
        _arrays.require_plain(tensor, f"{step.op}: input {name!r}")
    return Call(client, step, options, is_drop_in=False).run()
