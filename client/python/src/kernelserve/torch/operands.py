"""Prepares tensors for an operator as PyTorch's own functions would: autocast and broadcasting."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from kernelserve import _arrays
from kernelserve._errors import InvalidArgument
from kernelserve.sharing.regions import new_output


def autocast_dtype(tensor: Tensor) -> torch.dtype:
    kind = "cuda" if tensor.is_cuda else tensor.device.type  # Making a device object is slow.
    is_cast = torch.is_autocast_enabled(kind) and tensor.is_floating_point()
    if is_cast and tensor.dtype != torch.float64:
        return torch.get_autocast_dtype(kind)
    return tensor.dtype


def autocast(tensor: Tensor, name: str) -> Tensor:
    """Also refuses a tensor that the server cannot take, before anything reshapes it."""
    _arrays.require_plain(tensor, name)
    dtype = autocast_dtype(tensor)
    return tensor if dtype == tensor.dtype else tensor.to(dtype)


def broadcast(shapes: Iterable[tuple[int, ...]], what: str) -> tuple[int, ...]:
    try:
        return np.broadcast_shapes(*shapes)  # PyTorch's is much slower.
    except ValueError as error:
        raise InvalidArgument(f"{what} do not broadcast: {error}") from None


def expand_mask(mask: Tensor, shape: tuple[int, ...]) -> Tensor:
    _arrays.require_plain(mask, "mask")
    if mask.shape == shape:
        return mask
    if broadcast([mask.shape, shape], "x and mask") != shape:
        raise InvalidArgument(f"mask is {list(mask.shape)}; expected {list(shape)}")
    return mask.expand(shape)


def flatten_batch(tensor: Tensor, batch: tuple[int, ...], rank: int) -> Tensor:
    """Broadcasts all but the last `rank` axes to `batch`, and merges them into one."""
    if len(batch) == 1 and tensor.ndim == rank + 1 and tensor.shape[0] == batch[0]:
        return tensor
    inner = (1,) * (rank - tensor.ndim) + tuple(tensor.shape[-rank:])
    return tensor.expand(*batch, *inner).reshape(math.prod(batch), *inner)


def output_like(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """Given as `out`, it saves a second call where memory is shared."""
    dtype = torch.float32 if tensor.dtype == torch.float64 else tensor.dtype
    if tensor.is_cuda:
        return new_output(shape, dtype, tensor.device)
    return tensor.new_empty(tuple(shape), dtype=dtype)
