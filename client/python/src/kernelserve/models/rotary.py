"""The table of angles that the `rope` operator reads, for each way of stretching a context."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from kernelserve._dtypes import Array
from kernelserve.models.config import choice, flag, number, yarn_gain

_Rope = Mapping[str, Any]
# The angle by which each pair of channels turns from one token to the next, and a gain on q and k.
_Scaled = tuple[Array, float]


def _slowed(frequencies: Array, factor: float, share: Array) -> Array:
    """A pair whose share is 1 turns `factor` times slower, and one whose share is 0 is kept."""
    share = np.clip(share, 0, 1)
    return np.asarray(frequencies * (1 - share + share / factor))


def _linear(frequencies: Array, rope: _Rope) -> _Scaled:
    return frequencies / number(rope, "factor"), 1


def _llama3(frequencies: Array, rope: _Rope) -> _Scaled:
    turns = frequencies * number(rope, "original_max_position_embeddings") / math.tau
    few, many = number(rope, "low_freq_factor"), number(rope, "high_freq_factor")
    share = turns < few if few == many else (many - turns) / (many - few)
    return _slowed(frequencies, number(rope, "factor"), share), 1


def _yarn(frequencies: Array, rope: _Rope) -> _Scaled:
    pairs, trained = len(frequencies), number(rope, "original_max_position_embeddings")
    stretch = None if rope.get("factor") else number(rope, "max_position_embeddings") / trained
    factor = number(rope, "factor", stretch)

    def pair_that_makes(turns: float) -> float:
        return pairs * math.log(trained / (turns * math.tau), rope["rope_theta"])

    first = pair_that_makes(number(rope, "beta_fast", 32))
    last = pair_that_makes(number(rope, "beta_slow", 1))
    if flag(rope, "truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    gain = yarn_gain(factor)
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        gain = yarn_gain(factor, number(rope, "mscale"))
        gain /= yarn_gain(factor, number(rope, "mscale_all_dim"))
    share = (np.arange(pairs) - first) / (last - first or 1e-3)
    return _slowed(frequencies, factor, share), number(rope, "attention_factor", gain)


_KINDS = {
    "default": lambda frequencies, _: (frequencies, 1),
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
}


def cos_sin(rope: _Rope, head_size: int, positions: int) -> Array:
    plain = float(number(rope, "rope_theta")) ** (-np.arange(0, head_size, 2) / head_size)
    frequencies, gain = _KINDS[choice(rope, "rope_type", _KINDS)](plain, rope)
    angles = np.outer(np.arange(positions), frequencies)
    return np.asarray(gain * np.hstack([np.cos(angles), np.sin(angles)]), np.float32)
