"""Resident copies of local parameters, which follow changes and restarts."""

import hashlib
import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np

from kernelserve import _errors
from kernelserve._arrays import Source
from kernelserve._client import Client, ResidentTensor

# By the identities of the client and the parameter, and the count of parts.
_copies: dict[tuple[int, int, int], tuple[object, list[ResidentTensor]]] = {}


def _resident_parts(client: Client, parameter: Any, names: tuple[str, ...]) -> list[ResidentTensor]:
    source = Source.of(parameter, f"input {names[0]!r}")
    # PyTorch's version counter misses writes through `.data`, and inference tensors have none.
    digest = hashlib.sha256(source.dense_bytes().data).digest()
    state = (client.session, source.dtype, source.array.shape, digest)
    key = (id(client), id(parameter), len(names))
    if key not in _copies:
        weakref.finalize(parameter, _copies.pop, key, None)
    elif _copies[key][0] == state:
        return _copies[key][1]
    arrays = np.array_split(np.atleast_1d(source.array), len(names))
    parts = [client.put(array) for array in arrays]
    _copies[key] = (state, parts)
    return parts


def run_with_weights(
    client: Client,
    op: str,
    inputs: Mapping[str, Any],
    weights: Mapping[tuple[str, ...], Any],
    **options: Any,
) -> Any:
    """Runs an operator that changes nothing. A weight with several names is split among them."""

    def attempt() -> Any:
        residents: dict[str, ResidentTensor] = {}
        for names, parameter in weights.items():
            if parameter is not None:
                residents.update(zip(names, _resident_parts(client, parameter, names), strict=True))
        return client.run(op, {**inputs, **residents}, **options)["out"]

    try:
        return attempt()
    except (_errors.NotFound, _errors.Unavailable):
        client.info()  # Finds the restarted server, and opens a new session if need be.
        for names, parameter in weights.items():
            _copies.pop((id(client), id(parameter), len(names)), None)
        return attempt()
