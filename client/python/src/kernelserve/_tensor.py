"""What the resident tensors of the blocking and asyncio clients share."""

import math
from typing import NoReturn

from kernelserve._dtypes import NAMES, DType


class Resident:
    def __init__(self, handle: str, dtype: DType, shape: tuple[int, ...]) -> None:
        self.handle = handle
        self.dtype = dtype
        self.shape = shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {NAMES[self.dtype]}{list(self.shape)}>"

    def __reduce__(self) -> NoReturn:
        # A copy would dangle once the original is dropped.
        raise TypeError("a resident tensor cannot be copied or pickled; attach() its handle")
