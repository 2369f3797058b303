"""How one input of a step is made from a checkpoint's tensors, quantised ones included."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kernelserve import _arrays, _dtypes
from kernelserve._dtypes import Array, DType
from kernelserve._errors import InvalidArgument

State = Mapping[str, object]
Shapes = Mapping[str, tuple[int, ...]]  # By the names of a checkpoint's tensors.
Arrange = Callable[[Iterator[Array]], Array]

F32, E4M3, U8 = map(_dtypes.parse, ["f32", "e4m3", "u8"])
_FP8_BLOCK, _MXFP4_BLOCK = 128, 32


class Part(NamedTuple):
    name: str
    shape: tuple[int, ...]
    stored: DType | None = None  # None for any floating dtype.

    def read(self, state: State) -> Array:
        array = _arrays.to_numpy(state[self.name], repr(self.name))
        if array.shape != self.shape:
            raise InvalidArgument(
                f"the checkpoint's {self.name!r} is {list(array.shape)}, and its configuration"
                f" asks for {list(self.shape)}"
            )
        if array.dtype not in (_dtypes.FLOATING if self.stored is None else [self.stored]):
            expected = "f32, f16 or bf16" if self.stored is None else _dtypes.NAMES[self.stored]
            raise InvalidArgument(
                f"the checkpoint's {self.name!r} is {array.dtype}; expected {expected}"
            )
        return array


@dataclass(frozen=True)
class Stack:
    parts: tuple[Part, ...]
    dtype: DType | None = None  # None for the model's.
    arrange: Arrange | None = None  # Without it, the parts are joined along their rows.

    @property
    def size(self) -> int:
        return sum(math.prod(part.shape) for part in self.parts)

    def pieces(self, state: State) -> list[Array]:
        """What is left to join along its rows."""
        arrays = (part.read(state) for part in self.parts)
        return [self.arrange(arrays)] if self.arrange else list(arrays)


Layout = dict[str, dict[str, Stack]]  # By a step's label and its input's name.


def floating(shapes: Shapes, arrange: Arrange | None = None, dtype: DType | None = None) -> Stack:
    return Stack(tuple(Part(*each) for each in shapes.items()), dtype, arrange)


def _stored(shapes: Shapes, dtype: DType, arrange: Arrange | None) -> Stack:
    return Stack(tuple(Part(*each, dtype) for each in shapes.items()), dtype, arrange)


def matrix(
    state: State, name: str, shapes: Shapes, arrange: Arrange | None = None
) -> dict[str, Stack]:
    """The input `name`, and its scales if the checkpoint has it in block-scaled FP8."""
    *_, last = shapes
    if not any(f"{key}_scale_inv" in state for key in shapes):
        return {name: floating(shapes, arrange)}
    scales = {}
    for key, (*stack, rows, columns) in shapes.items():
        # Only the last part may end inside a block.
        if columns % _FP8_BLOCK or (key != last and rows % _FP8_BLOCK):
            raise InvalidArgument(
                f"the checkpoint's {key!r} has {rows} rows and {columns} columns; in FP8, Decoder"
                f" needs multiples of {_FP8_BLOCK} there"
            )
        scales[f"{key}_scale_inv"] = (*stack, -(-rows // _FP8_BLOCK), columns // _FP8_BLOCK)
    return {name: _stored(shapes, E4M3, arrange), f"{name}_scale": floating(scales, arrange, F32)}


def mxfp4(name: str, key: str, shape: tuple[int, ...], arrange: Arrange) -> dict[str, Stack]:
    """The input `name` and its scales, for values of `shape`."""
    blocks = (*shape[:-1], -(-shape[-1] // _MXFP4_BLOCK))
    return {
        name: _stored({f"{key}_blocks": (*blocks, _MXFP4_BLOCK // 2)}, U8, arrange),
        f"{name}_scale": _stored({f"{key}_scales": blocks}, U8, arrange),
    }


def dequantized(
    state: State, key: str, shape: tuple[int, int], arrange: Callable[[Array], Array]
) -> Stack:
    """A floating function of one matrix, which may be in FP8."""

    def product(arrays: Iterator[Array]) -> Array:
        values = next(arrays)
        for scales in arrays:
            wide = scales.astype(F32).repeat(_FP8_BLOCK, 0).repeat(_FP8_BLOCK, 1)
            values = values.astype(F32) * wide[: len(values)]
        return np.ascontiguousarray(arrange(values))

    stacks = matrix(state, "weight", {key: shape}).values()
    return Stack(tuple(part for stack in stacks for part in stack.parts), None, product)


def require(state: State, stacks: Iterable[Stack]) -> None:
    names = dict.fromkeys(part.name for stack in stacks for part in stack.parts)
    if missing := [name for name in names if name not in state]:
        more = f", nor {len(missing) - 1} more of its tensors" if missing[1:] else ""
        raise InvalidArgument(f"the checkpoint has no {missing[0]!r}{more}")
