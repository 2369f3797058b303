"""Prepares operands as PyTorch's own functions would: autocast, broadcasting and views.

An operand is a tensor of PyTorch's or a resident one. The compiler can trace all but `new_output`.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from kernelserve import _arrays
from kernelserve._errors import InvalidArgument
from kernelserve._tensor import Resident, ResidentTensor
from kernelserve.sharing import cuda, regions
from kernelserve.torch.compiler import is_traced

Operand: TypeAlias = Tensor | Resident


class View(Resident):
    """A reshape or a slice of a resident tensor, which becomes a step of the call that reads it."""

    def __init__(self, base: Resident, shape: Sequence[int], op: str, **attrs: Any) -> None:
        super().__init__(base.handle, base.dtype, tuple(shape))
        self.base, self.op, self.attrs = base, op, attrs or {"shape": self.shape}

    def _blocking(self) -> ResidentTensor:
        return self.base._blocking()


def checked(value: Any, name: str) -> Any:
    """Refuses a tensor that the server cannot take, before anything reshapes it."""
    if not is_traced():  # A tracer's own tensors are subclasses.
        _arrays.require_plain(value, name)
    return value


def dtype_of(value: Operand) -> torch.dtype:
    return value.dtype if isinstance(value, Tensor) else cuda.torch_dtype(value.dtype)


def autocast_of(*values: object) -> torch.dtype | None:
    """Autocast's dtype, if it is on for the device of the first of PyTorch's tensors."""
    for value in values:
        if isinstance(value, Tensor):
            kind = "cuda" if value.is_cuda else "cpu"  # Making a device object is slow.
            return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
    return None


def cast_dtype(value: Operand, autocast: torch.dtype | None) -> torch.dtype:
    own = dtype_of(value)
    is_cast = autocast is not None and own in (torch.float32, torch.float16, torch.bfloat16)
    return autocast if is_cast else own


def autocast_dtype(value: Operand) -> torch.dtype:
    return cast_dtype(value, autocast_of(value))


def activation(value: Operand, name: str, autocast: torch.dtype | None) -> Any:
    """Casts it now, so that autograd saves the smaller tensor. A parameter is cast where it is."""
    checked(value, name)
    if autocast is None or not isinstance(value, Tensor) or isinstance(value, torch.nn.Parameter):
        return value
    return value.to(cast_dtype(value, autocast))


def widened(result: Tensor, like: Operand) -> Tensor:
    """float64 is computed as float32."""
    return result.double() if like.dtype is torch.float64 else result


def broadcast(shapes: Iterable[Sequence[int]], what: str) -> tuple[int, ...]:
    """PyTorch's own is much slower, and NumPy's would fix a symbolic size."""
    shapes = list(shapes)
    sizes = [1] * max([len(shape) for shape in shapes])
    for shape in shapes:
        for axis, size in enumerate(shape, len(sizes) - len(shape)):
            if sizes[axis] == 1:
                sizes[axis] = size
            elif size != 1 and size != sizes[axis]:
                raise InvalidArgument(f"{what} do not broadcast: {[list(s) for s in shapes]}")
    return tuple(sizes)


def reshape(value: Operand, shape: Sequence[int]) -> Any:
    if value.shape == tuple(shape):
        return value
    return View(value, shape, "reshape") if isinstance(value, Resident) else value.reshape(shape)


def with_rank(value: Operand, rank: int) -> Any:
    """Adds leading axes of size 1."""
    return reshape(value, (*[1] * (rank - value.ndim), *value.shape))


def expand(value: Operand, shape: Sequence[int]) -> Any:
    value = with_rank(value, len(shape))
    if value.shape == tuple(shape):
        return value
    return require_tensor(value, f"broadcast to {list(shape)}").expand(shape)


def unexpanded(tensor: Tensor) -> Tensor:
    """An expanded tensor would be copied whole on its way to the server."""
    if 0 not in (strides := tensor.stride()):
        return tensor
    return tensor[tuple(slice(None) if stride else slice(1) for stride in strides)]


def require_tensor(value: Operand, need: str) -> Tensor:
    if not isinstance(value, Tensor):
        raise InvalidArgument(f"a resident tensor of {list(value.shape)} cannot be {need}")
    return value


def halves(value: Operand) -> Sequence[Operand]:
    """Along the first axis."""
    rows = value.shape[0] if value.ndim else 0
    if not rows or rows % 2:
        raise InvalidArgument(f"a fused weight is {list(value.shape)}; expected two equal halves")
    if not isinstance(value, Resident):
        return value[: rows // 2], value[rows // 2 :]
    return [
        View(value, (end - start, *value.shape[1:]), "slice", start=start, end=end)
        for start, end in ((0, rows // 2), (rows // 2, rows))
    ]


def expand_mask(mask: Operand, shape: tuple[int, ...]) -> Any:
    checked(mask, "mask")
    if mask.shape == shape:
        return mask
    if broadcast([mask.shape, shape], "x and mask") != tuple(shape):
        raise InvalidArgument(f"mask is {list(mask.shape)}; expected {list(shape)}")
    return expand(mask, shape)


def flatten_batch(value: Operand, batch: tuple[int, ...], rank: int) -> Any:
    """Broadcasts all but the last `rank` axes to `batch`, and merges them into one."""
    if len(batch) == 1 and value.ndim == rank + 1 and value.shape[0] == batch[0]:
        return value
    inner = (1,) * (rank - value.ndim) + tuple(value.shape[-rank:])
    return reshape(expand(value, (*batch, *inner)), (math.prod(batch), *inner))


def result_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype == torch.float64 else dtype


def new_output(beside: object, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """On the device of `beside`. Given as `out`, it saves a second call where memory is shared."""
    if isinstance(beside, Tensor) and beside.is_cuda:
        return regions.new_output(shape, result_dtype(dtype), beside.device)
    return torch.empty(shape, dtype=result_dtype(dtype), device="cpu")
