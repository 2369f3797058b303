"""Records an operator's call in PyTorch's graph, so that the server computes its gradients."""

from collections.abc import Mapping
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


def _ask_for_lse(step: Step) -> None:
    """Attention's backward pass starts from the forward pass's `out` and `lse`."""
    step.outputs = ["out", "lse"]
    q: Any = step.inputs.get("q")
    v: Any = step.inputs.get("v")
    if isinstance(q, Tensor) and isinstance(v, Tensor) and q.ndim in (3, 4):
        is_heads_first = q.ndim == 4 and step.attrs.get("layout") == "bhsd"
        rows = q.shape[:-1] if is_heads_first else q.transpose(-2, -3).shape[:-1]
        out = operands.output_like(q, (*q.shape[:-1], *v.shape[-1:]))
        step.out = {"out": out, "lse": q.new_empty(rows, dtype=torch.float32)}


class _Constants:
    """The inputs that are not PyTorch's, which autograd neither saves nor watches for changes."""

    def __init__(self, inputs: Mapping[str, object]) -> None:
        self._values: dict[str, Any] = {}
        self._versions: dict[str, int] = {}
        for name, value in inputs.items():
            if isinstance(value, Resident):
                self._values[name] = value._blocking()
                self._versions[name] = self._values[name]._version
            elif not isinstance(value, Tensor):
                self._values[name] = np.array(_arrays.to_numpy(value, name))

    def unchanged(self, op: str) -> dict[str, Any]:
        for name, version in self._versions.items():
            if self._values[name]._version != version:
                raise InvalidArgument(
                    f"{op}: the gradients need input {name!r}, a resident tensor that has been"
                    " changed in place since the forward pass"
                )
        return self._values


class Operator(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, client: Client, step: Step, options: dict[str, Any], *_tensors: Tensor
    ) -> Tensor:
        tensors = _tensors_of(step)
        context.operand_names = list(tensors)
        if step.op == "attention":
            _ask_for_lse(step)
        result = client.run_steps([step], **options)
        if step.op == "attention":
            tensors |= result.outputs
        # Only `save_for_backward` may hold tensors, or checkpointing could not free them.
        context.save_for_backward(*tensors.values())
        context.saved_names, context.constants = list(tensors), _Constants(step.inputs)
        context.attrs = {
            name: value.item() if isinstance(value, Tensor) else value
            for name, value in step.attrs.items()
        }
        context.client, context.op, context.options = client, step.op, options
        return result["out"]

    @staticmethod
    def backward(context: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        saved = dict(zip(context.saved_names, context.saved_tensors, strict=True))
        needs = zip(context.operand_names, context.needs_input_grad[3:], strict=True)
        wanted = [name for name, is_needed in needs if is_needed]
        inputs = {name: value for name, value in saved.items() if name not in context.attrs}
        inputs |= context.constants.unchanged(context.op)
        work = backward.Pass(context.client, context.options, inputs, context.attrs, wanted)
        with torch.no_grad():
            gradients = backward.compute(context.op, work, d_out)
        # PyTorch's `once_differentiable` is silent when `d_out` is a constant, as that of a sum is.
        if sources := _grad.tracked([d_out, *saved.values()]):
            gradients = {name: gradient.detach() for name, gradient in gradients.items()}
            for gradient in gradients.values():
                _grad.forbid_backward(gradient, sources, f"{context.op} has no second derivatives")
        return None, None, None, *map(gradients.get, context.operand_names)


def _tensors_of(step: Step) -> dict[str, Tensor]:
    values = step.inputs | step.attrs
    return {name: value for name, value in values.items() if isinstance(value, Tensor)}


def run(client: Client, step: Step, options: dict[str, Any] | None = None) -> Tensor:
    """Gives the step's `out`. `options` are keywords of `Client.run_steps`, for both passes."""
    tensors = _tensors_of(step)
    for name, tensor in tensors.items():
        _arrays.require_plain(tensor, f"{step.op}: input {name!r}")
    return Operator.apply(client, step, options or {}, *tensors.values())
