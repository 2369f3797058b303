"""The server's dtypes as NumPy dtypes, and the ways to spell them."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from kernelserve._errors import InvalidArgument

Array = NDArray[Any]
DType = np.dtype[Any]

# In the order of the protocol's enum, which starts at 1. The first spelling is the server's.
_TABLE: list[tuple[DType, list[str]]] = [
    (np.dtype("<f4"), ["f32", "fp32", "float", "single"]),
    (np.dtype("<f2"), ["f16", "fp16", "half"]),
    (np.dtype(ml_dtypes.bfloat16), ["bf16"]),
    (np.dtype(ml_dtypes.float8_e4m3fn), ["e4m3", "f8_e4m3", "fp8_e4m3"]),
    (np.dtype(ml_dtypes.float8_e8m0fnu), ["e8m0", "f8_e8m0", "ue8m0"]),
    (np.dtype("<i4"), ["i32", "int"]),
    (np.dtype("<i8"), ["i64", "long"]),
    (np.dtype("u1"), ["u8"]),
    (np.dtype("?"), ["bool", "boolean", "bool_"]),
]
BY_NUMBER = {number: dtype for number, (dtype, _) in enumerate(_TABLE, 1)}
NUMBERS = {dtype: number for number, dtype in BY_NUMBER.items()}
NAMES = {dtype: names[0] for dtype, names in _TABLE}
FLOATING = [dtype for dtype, _ in _TABLE[:3]]
_BY_NAME = {name: dtype for dtype, names in _TABLE for name in [*names, dtype.name]}

# NumPy knows these only through ml_dtypes, so other libraries get their bits as integers.
CARRIERS: dict[str, DType] = {
    "bfloat16": np.dtype("i2"),
    "float8_e4m3fn": np.dtype("u1"),
    "float8_e8m0fnu": np.dtype("u1"),
}


def parse(spelling: object) -> DType:
    """Takes a name, or a dtype of NumPy, ml_dtypes, JAX or PyTorch."""
    name = getattr(spelling, "__name__", None) or getattr(spelling, "name", None) or str(spelling)
    dtype = _BY_NAME.get(name.lower().rpartition(".")[2])
    if dtype is None:
        raise InvalidArgument(
            f"unknown dtype {name!r}; expected one of {', '.join(NAMES.values())}"
        )
    return dtype
