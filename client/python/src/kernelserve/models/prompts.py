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
    if ids.size and (ids.min() < 0 or ids.max() >= vocabulary):
        bad = np.flatnonzero((ids < 0) | (ids >= vocabulary))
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


def _packed(pieces: list[tuple[Array, int]], count: int) -> dict[str, Array]:
    """Each piece is some ids of a prompt, with the position of the first: `count` ids in all."""
    # Padding gives 16 sizes in each doubling, so that the server meets few shapes.
    unit = max(8, 1 << count.bit_length() >> 5)
    tokens, positions, sequence = np.zeros((3, count + -count % unit), np.int32)
    offsets, lengths = [0], []
    for row, (ids, first) in enumerate(pieces):
        part = slice(offsets[-1], offsets[-1] + len(ids))
        tokens[part], sequence[part] = ids, row
        positions[part] = np.arange(first, first + len(ids), dtype=np.int32)
        offsets.append(part.stop)
        lengths.append(first + len(ids))
    positions[count:] = -1
    return {
        "tokens": tokens,
        "positions": positions,
        "sequence": sequence,
        "offsets": np.array(offsets, np.int32),
        "lengths": np.array(lengths, np.int32),
        "last": np.array([end - 1 for end in offsets[1:]], np.int32),
    }


def chunks(prompts: list[Array], size: int) -> Iterator[tuple[slice, dict[str, Array]]]:
    """For every `size` tokens, the prompts that they belong to, and the program's inputs."""
    pieces: list[tuple[Array, int]] = []
    count = 0
    for row, ids in enumerate(prompts):
        first = 0
        while first < len(ids):
            piece = ids[first : first + size - count]
            pieces.append((piece, first))
            first, count = first + len(piece), count + len(piece)
            if count == size or row == len(prompts) - 1:
                yield slice(row + 1 - len(pieces), row + 1), _packed(pieces, count)
                pieces, count = [], 0
