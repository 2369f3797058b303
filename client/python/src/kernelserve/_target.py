"""An array of the caller's that an output fills."""

import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

from kernelserve import _arrays, _dtypes, _grad
from kernelserve._arrays import Source
from kernelserve._dtypes import DType
from kernelserve._errors import InvalidArgument
from kernelserve._replica import Replica
from kernelserve.sharing import cuda
from kernelserve.sharing.cuda import Buffer
from kernelserve.transport.call import Call


def _own_memory(value: Any, what: str) -> Buffer | None:
    """None unless the output's bytes can go straight there."""
    if _arrays.is_torch(value):
        is_usable = value.is_contiguous() and not value.is_neg()
        if not (is_usable and value.device.type in ("cpu", "cuda")):
            return None
        if cuda.wire_dtype(value.dtype) is None:
            return None
        return cuda.buffer_of(value, what)
    is_dense = value.dtype in _dtypes.NAMES and value.flags.c_contiguous
    return Source(value, value.dtype) if is_dense else None


def note_change(tensor: Any) -> None:
    """Or autograd would use a tensor that it had saved, not knowing that the server changed it."""
    if not tensor.is_inference():
        sys.modules["torch"].autograd.graph.increment_version(tensor)


class Target:
    """One that overlaps any of `others` is filled last, so that its call can still be repeated."""

    def __init__(self, value: Any, what: str, others: Iterable[Buffer]) -> None:
        _arrays.require_plain(value, what)
        if _arrays.is_torch(value):
            if _grad.tracked([value]) and (value if value._base is None else value._base).is_leaf:
                raise InvalidArgument(f"{what} requires a gradient, so it cannot be filled")
        elif not isinstance(value, np.ndarray):
            raise InvalidArgument(f"{what} must be a NumPy array or a PyTorch tensor")
        elif not value.flags.writeable:
            raise InvalidArgument(f"{what} is read-only")
        self.value, self._what = value, what
        buffer = _own_memory(value, what)
        self.buffer = None if buffer is None or any(map(buffer.overlaps, others)) else buffer

    def check(self, dtype: DType, shape: tuple[int, ...]) -> None:
        if self.buffer and (self.buffer.dtype, self.buffer.shape) == (dtype, shape):
            return
        given = f"{str(self.value.dtype).removeprefix('torch.')}{list(self.value.shape)}"
        if given != (wanted := f"{dtype}{list(shape)}"):
            raise InvalidArgument(f"{self._what} is {given}; expected {wanted}")

    def download(
        self, replica: Replica, handle: str, dtype: DType, shape: tuple[int, ...], call: Call
    ) -> Any:
        """Gives what `finish` takes."""
        if self.buffer:
            return replica.download_into(handle, self.buffer, call, is_callers=True)
        gpu = self.value.device if cuda.is_on_gpu(self.value) else None
        return replica.download(handle, dtype, shape, call, gpu)

    def finish(self, values: Any) -> Any:
        """`values` is None if they are there already."""
        if values is not None:
            _arrays.fill(self.value, values)
        elif _arrays.is_torch(self.value):
            note_change(self.value)
        return self.value
