"""Stand-ins for PyTorch's matrix products."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kernelserve import _arrays
from kernelserve._client import Client
from kernelserve._errors import InvalidArgument
from kernelserve.sharing.segments import shared_array
from kernelserve.torch import library, operands
from kernelserve.torch.operands import Operand, checked


def shared_tensor(shape: int | Sequence[int], dtype: object = torch.float32) -> Tensor:
    """`kernelserve.shared_array`, as a tensor on the CPU."""
    return _arrays.to_torch(shared_array(shape, dtype))


def gemm(
    a: Operand,
    b: Operand,
    c: Operand | None = None,
    *,
    trans_a: bool = False,
    trans_b: bool = False,
    alpha: float = 1,
    beta: float = 1,
    activation: str = "none",
    precision: str | None = None,
    client: Client | None = None,
) -> Tensor:
    """`activation(alpha * (a @ b) + beta * c)`, where `c` and the batch axes broadcast."""
    autocast = operands.autocast_of(a, b)
    inputs = {"a": a if autocast is None else operands.activation(a, "a", autocast), "b": b, "c": c}
    out = library.call(
        "gemm",
        client,
        inputs,
        trans_a=trans_a,
        trans_b=trans_b,
        alpha=alpha,
        beta=beta,
        activation=activation,
        precision=precision,
        autocast=autocast,
    )
    return operands.widened(out, a)


def linear(input: Operand, weight: Operand, bias: Operand | None = None, **options: Any) -> Tensor:
    """`torch.nn.functional.linear`, with the keywords of `gemm`."""
    # Kernels take a batch as one matrix by themselves, but the weight's gradient needs to be told.
    is_ready = input.ndim == 2 or (input.ndim == 3 and not torch.is_grad_enabled())
    if is_ready and weight.ndim == 2 and getattr(bias, "ndim", 0) < 2:
        return gemm(input, weight, bias, trans_b=True, **options)
    checked(input, "input")
    checked(weight, "weight")
    if input.ndim < 1 or weight.ndim not in (1, 2):
        shapes = f"{list(input.shape)} and {list(weight.shape)}"
        raise InvalidArgument(f"input and weight are {shapes}; expected [...,K], and [N,K] or [K]")
    # As one matrix, so that the weight's gradient is one product.
    batch = tuple(input.shape[:-1])
    rows = operands.reshape(input, (math.prod(batch), input.shape[-1]))
    if bias is not None and getattr(bias, "ndim", 0) > 1:
        bias = operands.flatten_batch(checked(bias, "bias"), batch, 1)
    out = gemm(rows, operands.with_rank(weight, 2), bias, trans_b=True, **options)
    return out.view((*batch, *weight.shape[:-1]))


def grouped_gemm(
    x: Operand,
    w: Operand,
    split_sizes: Operand | Sequence[int],
    *,
    num_sms: int | None = None,
    client: Client | None = None,
) -> Tensor:
    """Each expert's rows of `x [T,K]` times the transpose of its `w [G,N,K]`."""
    autocast = operands.autocast_of(x, w)
    x = operands.activation(x, "x", autocast)
    if isinstance(split_sizes, Sequence):
        split_sizes = torch.tensor(split_sizes, device="cpu")
    inputs = {"x": x, "w": checked(w, "w"), "split_sizes": checked(split_sizes, "split_sizes")}
    out = library.call("grouped_gemm", client, inputs, num_sms=num_sms, autocast=autocast)
    return operands.widened(out, x)
