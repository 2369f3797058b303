"""One request, whose operands each get to the device in the cheapest way."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from kernelserve._client import Client
from kernelserve._default import default_client
from kernelserve._steps import Step
from kernelserve._tensor import Resident
from kernelserve.torch import operands, weights
from kernelserve.torch.operands import View
from kernelserve.torch.schemas import Schema


def client_for(values: Iterable[object], client: Client | None) -> Client:
    if client is not None:
        return client
    for value in values:
        if isinstance(value, Resident):
            owner: Client = value._blocking().client
            return owner
    return default_client()


class Request:
    """`options` are keywords of `Client.run_steps`."""

    def __init__(self, client: Client, options: Mapping[str, Any]) -> None:
        self.client, self.options = client, options
        self.steps: list[Step] = []

    def add(self, op: str, inputs: Mapping[str, object], **options: Any) -> Step:
        self.steps.append(Step(op, inputs, **options))
        return self.steps[-1]

    def place(self, value: Any, is_weight: bool = False, dtype: torch.dtype | None = None) -> Any:
        """Gives what a step should read for an operand, in `dtype` if that is given."""
        is_cast = dtype is not None and dtype != operands.dtype_of(value)
        if isinstance(value, View):
            value = self.add(value.op, {"x": self.place(value.base)}, **value.attrs)
        elif isinstance(value, Tensor):
            value = weights.as_input(self.client, value, is_weight)
        if not is_cast:
            return value
        if isinstance(value, Tensor):
            return value.detach().to(dtype)
        return self.add("cast", {"x": value}, out_dtype=dtype)

    def place_input(
        self, schema: Schema | None, name: str, value: Any, autocast: torch.dtype | None
    ) -> Any:
        if schema and name in schema.broadcast and isinstance(value, Tensor):
            value = operands.unexpanded(value)
        is_factor = autocast is not None and schema and name in schema.factors
        dtype = operands.cast_dtype(value, autocast) if is_factor else None
        return self.place(value, "." in name, dtype)

    def output(self, beside: object, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        if self.client.is_local and isinstance(beside, Tensor):
            return beside.new_empty(shape, dtype=operands.result_dtype(dtype))
        return operands.new_output(beside, shape, dtype)

    def run(self) -> Any:
        """Gives a way to the result."""
        return self.client._perform(self.steps, **self.options)
