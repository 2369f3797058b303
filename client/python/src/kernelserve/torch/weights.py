"""Resident copies of local parameters, which follow their changes."""

import weakref
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from kernelserve._arrays import Source
from kernelserve._client import Client
from kernelserve._tensor import ResidentTensor


class _Copy(NamedTuple):
    parameter: weakref.ref[Any]  # Its callback removes this entry.
    parts: list[ResidentTensor]


def _forget(owner: weakref.ref[Client], key: object, _parameter: object) -> None:
    if client := owner():
        client._weight_copies.pop(key, None)


def _is_copy_of(part: Source, tensor: Any) -> bool:
    # PyTorch's version counter misses writes through `.data`, and inference tensors have none.
    return (part.dtype, part.shape) == (tensor.dtype, tensor.shape) and np.array_equal(
        part.dense_bytes(), tensor._source.dense_bytes()
    )


def _resident_parts(client: Client, parameter: Any, names: list[str]) -> list[ResidentTensor]:
    source = Source.of(parameter, f"input {names[0]!r}")
    arrays = np.array_split(np.atleast_1d(source.array), len(names))
    parts = [Source(array, source.dtype) for array in arrays]
    key = (id(parameter), len(names))
    copy: _Copy | None = client._weight_copies.get(key)
    if copy and all(map(_is_copy_of, parts, copy.parts)):
        return copy.parts
    tensors = [client.put(part.array, part.dtype, replicate=True) for part in parts]
    # The client holds these, so nothing in them may keep it alive once its user has dropped it.
    for tensor in tensors:
        tensor.client = weakref.proxy(client)
    watch = weakref.ref(parameter, partial(_forget, weakref.ref(client), key))
    client._weight_copies[key] = _Copy(watch, tensors)
    return tensors


def as_inputs(client: Client, weights: Mapping[str, Any]) -> Mapping[str, Any]:
    """For an operator that changes none of them. Names joined by "+" split a weight among them.

    Weights on a GPU that the server shares are read where they lie, and so are always current.
    """
    in_place = client._shares_gpu_with(next(iter(weights.values()), None))
    if in_place and "+" not in "".join(weights):
        return weights
    inputs: dict[str, Any] = {}
    for key, parameter in weights.items():
        names = key.split("+")
        if not in_place:
            inputs.update(zip(names, _resident_parts(client, parameter, names), strict=True))
        elif len(names) > 1:
            inputs.update(zip(names, parameter.tensor_split(len(names)), strict=True))
        else:
            inputs[key] = parameter
    return inputs
