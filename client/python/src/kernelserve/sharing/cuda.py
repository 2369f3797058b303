"""PyTorch's CUDA tensors, and what the driver knows of their memory.

The driver is loaded only once a caller has brought such a tensor.
"""

import ctypes
import sys
import uuid
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any, NamedTuple

from kernelserve import _arrays, _dtypes
from kernelserve._arrays import Source
from kernelserve._dtypes import DType

# Of CUpointer_attribute, in the order of Allocation's fields.
ATTRIBUTES = {
    "BUFFER_ID": 7,
    "RANGE_START_ADDR": 11,
    "RANGE_SIZE": 12,
    "DEVICE_ORDINAL": 9,
    "CONTEXT": 1,
    "IS_LEGACY_CUDA_IPC_CAPABLE": 10,
}
_Names, _Values, _Pointers = (
    kind * len(ATTRIBUTES) for kind in (ctypes.c_int, ctypes.c_uint64, ctypes.c_void_p)
)
_NAMES = _Names(*ATTRIBUTES.values())
_IPC_HANDLE_BYTES = 64


class Allocation(NamedTuple):
    """One cudaMalloc, which PyTorch cuts into many tensors."""

    id: int  # Unlike an address, never used again. 0 for memory that the driver does not know.
    start: int
    size: int
    device: int
    context: int
    # Not so for expandable segments, cudaMallocAsync's pools, and managed memory.
    is_exportable: int

    def holds(self, address: int) -> bool:
        return 0 <= address - self.start < self.size


class Driver:
    def __init__(self, library: Any) -> None:
        self._library = library
        self._uuids: dict[int, str] = {}

    def allocation(self, address: int) -> Allocation | None:
        """The one that holds the address now, if another process could map it."""
        values = _Values()  # Zeroed, since some attributes are narrower.
        first = ctypes.addressof(values)
        pointers = _Pointers(*range(first, first + ctypes.sizeof(values), 8))
        query = self._library.cuPointerGetAttributes
        failed = query(len(ATTRIBUTES), _NAMES, pointers, ctypes.c_uint64(address))
        found = Allocation(*values)
        return found if not failed and found.id and found.is_exportable else None

    def still_has(self, allocation: Allocation) -> bool:
        found = ctypes.c_uint64()
        failed = self._library.cuPointerGetAttribute(
            ctypes.byref(found), ATTRIBUTES["BUFFER_ID"], ctypes.c_uint64(allocation.start)
        )
        return not failed and found.value == allocation.id

    def export(self, allocation: Allocation) -> bytes:
        """Its IPC handle. Any failure is an OSError."""
        handle = ctypes.create_string_buffer(_IPC_HANDLE_BYTES)
        self._call("cuCtxPushCurrent_v2", ctypes.c_void_p(allocation.context))
        try:
            self._call("cuIpcGetMemHandle", handle, ctypes.c_uint64(allocation.start))
        finally:
            self._library.cuCtxPopCurrent_v2(ctypes.pointer(ctypes.c_void_p()))
        return handle.raw

    def uuid(self, ordinal: int) -> str:
        """As the server gives its own. Ordinals differ between processes."""
        if ordinal not in self._uuids:
            device, data = ctypes.c_int(), ctypes.create_string_buffer(16)
            failed = self._library.cuDeviceGet(ctypes.pointer(device), ordinal)
            failed = failed or self._library.cuDeviceGetUuid_v2(data, device)
            self._uuids[ordinal] = "unknown" if failed else f"GPU-{uuid.UUID(bytes=data.raw)}"
        return self._uuids[ordinal]

    def _call(self, name: str, *arguments: object) -> None:
        if result := getattr(self._library, name)(*arguments):
            raise OSError(f"{name} failed with CUDA error {result}")


@cache
def driver() -> Driver | None:
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    return Driver(library) if hasattr(library, "cuDeviceGetUuid_v2") else None


def is_on_gpu(value: Any) -> bool:
    return _arrays.is_torch(value) and bool(value.is_cuda)


def is_gpu(device: object) -> bool:
    return str(device).startswith("cuda")


def synchronize(device: Any) -> None:
    """Waits for the caller's stream, which wrote the inputs and last used the outputs' blocks."""
    sys.modules["torch"].cuda.current_stream(device.index).synchronize()


def allocate(shape: Sequence[int], element: object, device: Any) -> Any:
    return sys.modules["torch"].empty(shape, dtype=element, device=device)


def resolve(device: Any) -> object:
    """With its index, which "cuda" lacks."""
    return sys.modules["torch"].empty(0, device=device).device


def is_dropped(storage: Any) -> bool:
    """Whether every tensor on the storage is gone, so that only this reference keeps it."""
    return bool(sys.modules["torch"]._C._storage_Use_Count(storage._cdata) <= 1)


def copy(target: Any, source: Any) -> None:
    """Autograd records nothing, as it would not if the server had made the copy."""
    with sys.modules["torch"].inference_mode():
        target.copy_(source)


def current_stream() -> Callable[[], AbstractContextManager[object]]:
    """What makes this thread's stream current on another."""
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    if cuda is None or not cuda.is_initialized():
        return nullcontext
    stream = cuda.current_stream()
    return lambda: cuda.stream(stream)


@cache
def wire_dtype(element: object) -> DType | None:
    name = str(element).removeprefix("torch.")
    return next((dtype for dtype in _dtypes.NAMES if dtype.name == name), None)


def torch_dtype(dtype: DType) -> object:
    import torch

    return getattr(torch, dtype.name, torch.uint8)  # An older PyTorch has no e8m0.


class OnGpu:
    """A dense CUDA tensor, with the members of a `Source`."""

    def __init__(self, tensor: Any, dtype: DType) -> None:
        self.tensor, self.dtype = tensor, dtype
        self.shape: tuple[int, ...] = tuple(tensor.shape)
        self.nbytes: int = tensor.numel() * dtype.itemsize
        self.address: int = tensor.data_ptr()

    def on_host(self) -> Source:
        return Source.of(self.tensor, "a tensor")

    def overlaps(self, other: object) -> bool:
        return (
            isinstance(other, OnGpu)
            and self.address < other.address + other.nbytes
            and other.address < self.address + self.nbytes
        )


Buffer = Source | OnGpu


def buffer_of(value: Any, what: str, dtype: object = None) -> Buffer:
    """Leaves a tensor on its GPU, unless it needs converting."""
    if is_on_gpu(value):
        _arrays.require_plain(value, what)
        own = wire_dtype(value.dtype) if value.numel() else None
        if own is not None and (dtype is None or _dtypes.parse(dtype) == own):
            return OnGpu(value.resolve_neg().contiguous(), own)
    return Source.of(value, what, dtype)
