"""Arrays as users bring them. PyTorch is imported only once a caller has asked for its tensors."""

import sys
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from kernelserve import _dlpack, _dtypes
from kernelserve._dtypes import Array, DType
from kernelserve._errors import InvalidArgument

_STAND_INS = {"float64": "f32", "int8": "i32", "int16": "i32", "uint16": "i32", "uint32": "i64"}
_NUMBERS = frozenset((bool, int, float))


def is_torch(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def _special_tensor(tensor: Any) -> str | None:
    torch, kind = sys.modules["torch"], type(tensor)
    if kind is not torch.Tensor and kind is not torch.nn.Parameter:
        # These two hooks are how a subclass changes what PyTorch's functions do with it.
        hooks = {"__torch_function__", "__torch_dispatch__"}
        own = [base for base in kind.__mro__ if base not in torch.nn.Parameter.__mro__]
        inert = (None, torch.nn.Parameter.__torch_function__)
        if any(vars(base).get(hook) not in inert for base in own for hook in hooks):
            return f"a {kind.__name__}, a tensor subclass with rules of its own"
    if tensor.is_nested:
        return "a nested tensor"
    if tensor.layout is not torch.strided:
        return f"a tensor of layout {tensor.layout}"
    if tensor.is_quantized:
        return "a quantized tensor"
    if tensor.is_meta:
        return "a tensor on the meta device"
    forward_ad = torch.autograd.forward_ad
    if forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None:
        return "a dual tensor of forward-mode differentiation"
    return None


def _special_array(value: Any) -> str | None:
    if is_torch(value):
        return _special_tensor(value)
    if isinstance(value, list | tuple) and not _NUMBERS.issuperset(map(type, value)):
        return next(
            (f"a list that holds {kind}" for kind in map(_special_array, value) if kind), None
        )
    if isinstance(value, np.ndarray) and (kind := type(value)) is not np.ndarray:
        if np.ma.is_masked(value):
            return "a masked array"
        if kind.__array_ufunc__ is not np.ndarray.__array_ufunc__:
            return f"a {kind.__name__}, an array subclass with rules of its own"
    return None


def require_plain(value: object, what: str) -> None:
    """Refuses an array whose meaning is more than its elements, since only those travel."""
    if type(value) is not np.ndarray and (kind := _special_array(value)):
        raise InvalidArgument(f"{what} is {kind}; convert it to a plain dense array or tensor")


def floating_dtype(value: object) -> DType:
    """The dtype in which an array or a resident tensor of floating values travels."""
    try:
        dtype = _dtypes.parse(getattr(value, "dtype", "f32"))
    except InvalidArgument:
        return _dtypes.FLOATING[0]
    return dtype if dtype in _dtypes.FLOATING else _dtypes.FLOATING[0]


def torch_device(values: Iterable[Any]) -> Any:
    """Where the results of these inputs belong, or None if they should be NumPy arrays."""
    return next((value.device for value in values if is_torch(value)), None)


def to_torch(array: Array, device: Any = "cpu") -> Any:
    """On the CPU the tensor shares the array's memory."""
    import torch

    name = array.dtype.name
    tensor = torch.from_numpy(array.view(_dtypes.CARRIERS.get(name, array.dtype)))
    # An older PyTorch has no e8m0. Operators take its bytes as u8 too.
    return tensor.view(getattr(torch, name, tensor.dtype)).to(device)


def _from_torch(tensor: Any) -> Array:
    tensor = tensor.detach().cpu().resolve_neg()
    name = str(tensor.dtype).removeprefix("torch.")
    if name in _dtypes.CARRIERS:
        carrier = getattr(sys.modules["torch"], _dtypes.CARRIERS[name].name)
        return np.asarray(tensor.view(carrier).numpy()).view(_dtypes.parse(name))
    return np.asarray(tensor.numpy())


def to_numpy(value: Any, what: str) -> Array:
    """Copies only what is not in the host's memory."""
    require_plain(value, what)
    try:
        if is_torch(value):
            return _from_torch(value)
        if hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray):
            return _dlpack.to_array(value)
        return np.asarray(value)
    except (TypeError, ValueError, RuntimeError, BufferError) as error:
        raise InvalidArgument(f"{what} cannot be read as an array: {error}") from error


@cache
def say_float64_once() -> None:
    warnings.warn("kernelserve computes float64 inputs as float32", stacklevel=1)


def _wire_dtype(given: DType, wanted: object, what: str) -> DType:
    if wanted is None and given in _dtypes.NAMES:
        return given
    native = given.newbyteorder("<") if given.byteorder == ">" else given
    if native not in _dtypes.NAMES and given.name not in _STAND_INS:
        raise InvalidArgument(
            f"{what} has dtype {given}; the server takes {', '.join(_dtypes.NAMES.values())}"
        )
    dtype = _dtypes.parse(_STAND_INS.get(given.name, given.name))
    if wanted is None:
        if given.name == "float64":
            say_float64_once()
        return dtype
    target = _dtypes.parse(wanted)
    if target != dtype and target not in _dtypes.FLOATING:
        raise InvalidArgument(
            f"{what} has dtype {given}, and can be converted only to f32, f16 or bf16"
        )
    return target


def _split(array: Array, limit: int) -> Iterator[Array]:
    if array.size <= limit:
        yield array
    elif (row := array.size // len(array)) > limit:
        for part in array:
            yield from _split(part, limit)
    else:
        for start in range(0, len(array), limit // row):
            yield array[start : start + limit // row]


@dataclass(frozen=True)
class Source:
    """An array to send, and the dtype that it travels in. It is tidied a block at a time."""

    array: Array
    dtype: DType

    @staticmethod
    def of(value: object, what: str, dtype: object = None) -> "Source":
        array = to_numpy(value, what)
        return Source(array, _wire_dtype(array.dtype, dtype, what))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    @property
    def nbytes(self) -> int:
        return self.array.size * self.dtype.itemsize

    @property
    def is_dense(self) -> bool:
        """Whether its memory holds just the bytes that travel."""
        return self.array.dtype == self.dtype and self.array.flags.c_contiguous

    def on_host(self) -> "Source":
        return self

    def overlaps(self, other: object) -> bool:
        return isinstance(other, Source) and np.may_share_memory(self.array, other.array)

    def blocks(self, limit_bytes: int) -> Iterator[tuple[int, "Source"]]:
        """Consecutive pieces, each with the offset of its bytes."""
        whole = self.array.reshape(-1) if self.array.flags.c_contiguous else self.array
        offset = 0
        for part in _split(whole, limit_bytes // self.dtype.itemsize):
            yield offset, Source(part, self.dtype)
            offset += part.size * self.dtype.itemsize

    def dense_bytes(self) -> Array:
        return np.ascontiguousarray(self.array, self.dtype).reshape(-1).view(np.uint8)


def fill(out: Any, values: Any) -> None:
    """Each is a NumPy array or a PyTorch tensor."""
    if is_torch(out):
        out.copy_(values if is_torch(values) else to_torch(values))
    else:
        out[...] = to_numpy(values, "the result")


def spec(dtype: DType, shape: Iterable[int]) -> dict[str, Any]:
    """The fields of a TensorSpec."""
    return {"dtype": _dtypes.NUMBERS[dtype], "shape": list(shape)}


def set_spec(target: Any, dtype: DType, shape: Iterable[int]) -> None:
    target.dtype, target.shape[:] = _dtypes.NUMBERS[dtype], shape
