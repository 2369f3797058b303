"""Where a call's arrays lie, and what their library does for it. embedded/launches.cc reads it."""

import os
import sys
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from types import FrameType
from typing import Any

import numpy as np

from kernelserve import _arrays, _dtypes
from kernelserve._arrays import Source
from kernelserve._errors import InvalidArgument
from kernelserve.local.identities import Contents, Identities
from kernelserve.sharing import cuda

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_GPU_ALIGNMENT = 256  # Bytes.


def _readable_array(value: object, what: str, dtype: object = None) -> _dtypes.Array:
    source = Source.of(value, what, dtype)
    return np.require(source.array, source.dtype, ("A", "E"))


def dense_array(value: object, what: str, dtype: object = None) -> _dtypes.Array:
    """It is the caller's own memory, if that needs no tidying."""
    return np.asarray(_readable_array(value, what, dtype), order="C")


class Place:
    """NumPy's arrays, for kernels on the CPU."""

    numpy_type, numpy_dtypes = np.ndarray, _dtypes.NUMBERS
    device: Any = None  # PyTorch's.
    types: tuple[type, ...] = ()  # Of PyTorch's plain tensors.

    def __init__(self) -> None:
        self.dtypes: dict[object, int] = {}  # PyTorch's, with the protocol's numbers.
        # By a dtype's number: what makes an array of a shape.
        self.makers: tuple[Any, ...] = (
            None,
            *(partial(np.empty, dtype=dtype) for dtype in _dtypes.BY_NUMBER.values()),
        )

    def readable(self, value: Any, what: str) -> Any:
        """Gives an input where kernels can address it. A view stays one."""
        return _readable_array(value, what)

    def dense(self, readable: Any) -> Any:
        """Copies a view, for a kernel that cannot follow its strides."""
        is_numpy = type(readable) is np.ndarray
        return np.asarray(readable, order="C") if is_numpy else readable.contiguous()

    def selected(self) -> AbstractContextManager[object]:
        """Makes this the current device."""
        return nullcontext()

    def is_ordinary(self, requires_grad: bool) -> bool:
        """Whether a call can skip autograd's guards, and `selected`."""
        return True

    def stream(self) -> int:
        return 0

    def is_capturing(self) -> bool:
        return False

    def synchronize(self) -> None:
        pass

    def contents_of(self, value: Any) -> Contents | None:
        """What stands for an input while its packed form is kept."""
        return None

    def name_call(self) -> str:
        """The line that called into this package, or into PyTorch."""
        torch = sys.modules.get("torch")
        libraries = (_PACKAGE, torch.__path__[0] + os.sep if torch else _PACKAGE)
        frame: FrameType = sys._getframe()
        while frame.f_back and frame.f_code.co_filename.startswith(libraries):
            frame = frame.f_back
        return f"{frame.f_code.co_filename}:{frame.f_lineno}"


class TorchPlace(Place):
    """PyTorch's tensors on the CPU."""

    def __init__(self, device: Any, identities: Identities) -> None:
        self._torch = torch = sys.modules["torch"]
        self._forward_ad = torch.autograd.forward_ad
        self.device, self.types = device, (torch.Tensor, torch.nn.Parameter)
        elements = {number: cuda.torch_dtype(dtype) for number, dtype in _dtypes.BY_NUMBER.items()}
        self.dtypes = {element: number for number, element in elements.items()}
        self.makers = (
            None,
            *(partial(torch.empty, dtype=element, device=device) for element in elements.values()),
        )
        self._identities = identities

    def readable(self, value: Any, what: str) -> Any:
        if not (_arrays.is_torch(value) and value.dtype in self.dtypes):
            return _readable_array(value, what)
        _arrays.require_plain(value, what)
        if type(value) not in self.types:
            value = value.as_subclass(self._torch.Tensor)
        # The detached tensor shares its version with the original.
        return value.detach().to(self.device).resolve_neg()

    def is_ordinary(self, requires_grad: bool) -> bool:
        is_tracked = requires_grad and self._torch.is_grad_enabled()
        return not is_tracked and bool(self._forward_ad._current_level < 0)

    def contents_of(self, value: Any) -> Contents | None:
        return None if type(value) is np.ndarray else self._identities.contents_of(value, True)


class GpuPlace(TorchPlace):
    """PyTorch's tensors on one GPU. Its public ways to the stream take microseconds each."""

    def readable(self, value: Any, what: str) -> Any:
        if _arrays.is_torch(value) and value.dtype == self._torch.float64:
            _arrays.require_plain(value, what)
            _arrays.say_float64_once()
            value = value.detach().float()
        if _arrays.is_torch(value) and value.device.type == self.device.type:
            value = super().readable(value, what)
        if not (_arrays.is_torch(value) and value.device == self.device):
            return self._upload(dense_array(value, what), what)
        if value.data_ptr() % _GPU_ALIGNMENT:
            return self._copy(value)
        return value

    def dense(self, readable: Any) -> Any:
        return readable if readable.is_contiguous() else self._copy(readable)

    def _copy(self, tensor: Any) -> Any:
        return self.makers[self.dtypes[tensor.dtype]](tensor.shape).copy_(tensor.detach())

    def _upload(self, array: _dtypes.Array, what: str) -> Any:
        if array.size == 1:  # The value travels with a launch, so a graph can hold it.
            return self.makers[_dtypes.NUMBERS[array.dtype]](array.shape).fill_(array.item())
        if self.is_capturing():
            raise InvalidArgument(f"{what} is on the host, and a CUDA graph cannot read it there")
        pinned = _arrays.to_torch(np.require(array, requirements="W")).pin_memory()
        return pinned.to(self.device, non_blocking=True)

    def selected(self) -> AbstractContextManager[object]:
        guard: AbstractContextManager[object] = self._torch.cuda.device(self.device)
        return guard

    def is_ordinary(self, requires_grad: bool) -> bool:
        is_current: bool = self._torch._C._cuda_getDevice() == self.device.index
        return is_current and TorchPlace.is_ordinary(self, requires_grad)

    def contents_of(self, value: Any) -> Contents | None:
        """A comparison would have to be waited for, and reads as much as packing does."""
        return self._identities.contents_of(value, False)

    def stream(self) -> int:
        handle: int = self._torch._C._cuda_getCurrentRawStream(self.device.index)
        return handle

    def is_capturing(self) -> bool:
        return bool(self._torch.cuda.is_current_stream_capturing())

    def synchronize(self) -> None:
        self._torch.cuda.synchronize(self.device)


def torch_place(device: Any, ours: str, identities: Identities) -> Place | None:
    """For tensors on `device`, if the kernels of the device `ours` can use them where they lie."""
    if device.type == "cpu" == ours:
        return TorchPlace(device, identities)
    if device.type == "cuda" and ours in (f"cuda:{device.index}", f"hip:{device.index}"):
        return GpuPlace(device, identities)
    return None
