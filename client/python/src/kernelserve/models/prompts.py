"""Checks prompts, and packs them into the chunks that the prefill program takes."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from kernelserve import _arrays
from kernelserve._dtypes import Array
from kernelserve._errors import InvalidArgument


def token_ids(value: object, what: str, vocabulary: int) -> Array:
    ids = _arrays.to_numpy(value, what)
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise InvalidArgument(f"{what} must be a list of integers, the ids that a tokeniser gives")
    if (bad := np.flatnonzero((ids < 0) | (ids >= vocabulary))).size:
        raise InvalidArgument(
            f"{what} has the id {ids[bad[0]]} at index {bad[0]};"
            f" the model's ids run from 0 to {vocabulary - 1}"
        )
    return ids.astype(np.int32)


def checked(prompts: Any, vocabulary: int) -> list[Array]:
    if isinstance(prompts, str) or not np.iterable(prompts):
        raise InvalidArgument("prompts must be a list of prompts, each a list of token ids")
    rows = [token_ids(ids, f"prompt {row}", vocabulary) for row, ids in enumerate(prompts)]
    for row, ids in enumerate(rows):
        if not ids.size:
            raise InvalidArgument(f"prompt {row} is empty; give at least one token")
    return rows


def _padded(values: Array, filler: int) -> Array:
    """To one of 16 sizes in each doubling, so that the server meets few shapes."""
    unit = max(8, 1 << len(values).bit_length() >> 5)
    return np.concatenate([values, np.full(-len(values) % unit, filler)], dtype=np.int32)


def chunks(prompts: list[Array], size: int) -> Iterator[tuple[slice, dict[str, Array]]]:
    """For every `size` tokens, the prompts that they belong to, and the program's inputs."""
    tokens = np.concatenate(prompts)
    positions = np.concatenate([np.arange(len(ids)) for ids in prompts])
    owners = np.repeat(np.arange(len(prompts)), [len(ids) for ids in prompts])
    for start in range(0, len(tokens), size):
        part = slice(start, start + size)
        first = owners[start]
        ends = np.bincount(owners[part] - first).cumsum(dtype=np.int32)
        inputs = {
            "tokens": _padded(tokens[part], 0),
            "positions": _padded(positions[part], -1),
            "sequence": _padded(owners[part] - first, 0),
            "offsets": np.insert(ends, 0, 0),
            "lengths": (positions[part][ends - 1] + 1).astype(np.int32),
            "last": ends - 1,
        }
        yield slice(first, first + len(ends)), inputs
