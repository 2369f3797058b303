"""Resident copies of local parameters, which follow their changes."""

import ctypes
import weakref
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kernelserve._arrays import Source
from kernelserve._client import Client
from kernelserve._tensor import ReplicatedTensor
from kernelserve.torch.watch import checksum

# A weight that has changed is likely being trained, and is then read three times before its next
# change: forward, again under checkpointing, and backward. A small one costs less in each of those
# requests than in an upload, which is three calls.
_READS_PER_STEP = 3
_SMALL_BYTES = 512 << 10

_memcmp = ctypes.CDLL(None).memcmp  # Several times as fast as NumPy's or PyTorch's comparison.
_memcmp.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t


@dataclass
class _Copy:
    resident: ReplicatedTensor
    checksum: int | None  # Of a tensor on a GPU, which would be slow to fetch and compare.
    reads_before_upload: int

    def is_of(self, tensor: Tensor) -> bool:
        """PyTorch's version counter misses writes through `.data`, and some tensors have none."""
        if self.checksum is not None:
            return self.checksum == _checksum_on_gpu(tensor)
        kept: Any = self.resident._source
        now = Source.of(tensor, "a weight").dense_bytes()
        return not _memcmp(now.ctypes.data, kept.array.ctypes.data, now.nbytes)


@dataclass
class _Views:
    """The copies of one storage's views, oldest first. They go when the storage does."""

    storage: weakref.ref[Any]
    copies: dict[Hashable, _Copy] = field(default_factory=dict)


def _checksum_on_gpu(tensor: Tensor) -> int | None:
    is_summed = tensor.is_cuda and tensor.numel() and tensor.itemsize > 1
    return int(checksum([tensor.detach()])) if is_summed else None


def _forget(owner: weakref.ref[Client], key: int, _storage: object) -> None:
    if client := owner():
        client._weight_copies.pop(key, None)


def _is_parameter(*tensors: Tensor) -> bool:
    return any(isinstance(tensor, torch.nn.Parameter) for tensor in tensors)


def _new_copy(client: Client, tensor: Tensor, has_changed: bool) -> _Copy:
    # The client holds it, so it must not keep the client alive once its user has dropped it.
    resident = ReplicatedTensor(weakref.proxy(client), Source.of(tensor, "a weight"))
    waits = has_changed and resident.nbytes <= _SMALL_BYTES
    return _Copy(resident, _checksum_on_gpu(tensor), _READS_PER_STEP if waits else 0)


def as_input(client: Client, tensor: Tensor, is_weight: bool) -> Any:
    """What a step that does not change it should read: a resident copy, or else the tensor.

    Parameters get a copy, as does anything with `is_weight`. None is needed in the client's own
    process or on a GPU that the server shares, where the tensor is read as it lies.
    """
    if client.is_local:
        return tensor
    storage = tensor.untyped_storage()
    views: _Views | None = client._weight_copies.get(id(storage))
    if not views:
        base = tensor if tensor._base is None else tensor._base
        if not (is_weight or _is_parameter(tensor, base)) or client._shares_gpu_with(base):
            return tensor
        views = _Views(weakref.ref(storage, partial(_forget, weakref.ref(client), id(storage))))
        client._weight_copies[id(storage)] = views
    key = (tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype)
    copy = views.copies.get(key)
    if not (copy and copy.is_of(tensor)):
        copy = _new_copy(client, tensor, has_changed=views.copies.pop(key, None) is not None)
        # Ever new slices of one parameter must not fill the server.
        room = 2 * storage.nbytes() - copy.resident.nbytes
        newest_first = reversed(list(views.copies.items()))
        kept = [(k, old) for k, old in newest_first if (room := room - old.resident.nbytes) >= 0]
        views.copies = dict([*reversed(kept), (key, copy)])
    if copy.reads_before_upload > 0:
        copy.reads_before_upload -= 1
        return tensor
    return copy.resident
